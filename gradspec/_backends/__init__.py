"""Devices, compilers and autograd internals. Private torch APIs live here, and nn.Module's in `_modules`."""
