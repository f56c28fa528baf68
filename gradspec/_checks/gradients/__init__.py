"""Derivatives of first and second order, in reverse mode, in forward mode and batched."""
