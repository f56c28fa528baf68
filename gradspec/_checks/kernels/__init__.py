"""Hand-written kernels: their accuracy, their memory and their registration."""
