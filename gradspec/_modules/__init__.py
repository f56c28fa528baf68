"""Tools for any nn.Module: what it holds, and how to copy, cast and restore it."""
