"""The same module on two ranks."""
