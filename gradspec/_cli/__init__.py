"""The `gradspec` command."""
