"""Records the modules and functions that a running program uses."""
