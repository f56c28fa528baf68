"""What forward returns, and what it refuses."""
