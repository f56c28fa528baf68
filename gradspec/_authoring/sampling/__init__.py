"""Finds samples with which a module works, and varies them. `check`, `scan`, `record` and `explore` share it."""
