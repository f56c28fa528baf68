"""Compiled forms of a module, against eager."""
