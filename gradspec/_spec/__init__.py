"""What a user declares: entries, samples, tensor specs and rules."""
