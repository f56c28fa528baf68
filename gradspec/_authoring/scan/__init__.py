"""Guesses entries for the modules of a package."""
