"""Builds the module of a case, and puts it back."""
