"""Finite differences and their error bounds. Knows functions, not modules."""
