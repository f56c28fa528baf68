"""Foundations: errors, trees of tensors, random state and comparison."""
