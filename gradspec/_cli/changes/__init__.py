"""`--changed`: remembers what each entry's cases ran, and reuses their results until an edit can affect them."""
