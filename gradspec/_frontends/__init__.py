"""unittest classes, the command line and the direct calls. All use the one plan and runner."""
