"""Norms, activations and sums."""
