"""Procedures that checks of several groups use. Nothing here registers a check."""
