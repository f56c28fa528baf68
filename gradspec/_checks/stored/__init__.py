"""Today's results against stored ones."""
