"""Devices, compilers and autograd internals. Private torch APIs live here only."""
