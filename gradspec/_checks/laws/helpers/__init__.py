"""What the checks of laws share."""
