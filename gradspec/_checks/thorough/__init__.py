"""Checks that a correct module may fail, or that are slow."""
