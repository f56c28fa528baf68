"""The device `simulated`: a PrivateUse1 backend that computes with CPU kernels and enforces CUDA's rules."""
