"""Today's results against those of a git revision, or against stored ones."""
