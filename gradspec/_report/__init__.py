"""Results, and the forms that a report takes."""
