"""What a check works with: one sample of one entry, to build, observe and compare."""
