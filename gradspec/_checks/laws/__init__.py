"""Relations between two ways of calling one module."""
