"""How a step differs from the plain one, and other values for a call."""
