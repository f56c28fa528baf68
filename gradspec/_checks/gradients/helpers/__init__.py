"""What the gradient checks share."""
