"""Judges tensors. What may differ is up to an allowance: fixed, measured by perturbing, or a peer's own error."""
