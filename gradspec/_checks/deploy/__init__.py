"""Inference runtimes, against eager in eval mode."""
