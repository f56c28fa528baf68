"""Runs forward and backward."""
