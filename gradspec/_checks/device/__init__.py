"""Other devices, against the CPU."""
