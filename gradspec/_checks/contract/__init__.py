"""What PyTorch's users expect of every module: state, modes, layouts and placement."""
