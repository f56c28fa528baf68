"""What only suites that come from PyTorch's own test tools need."""
