"""Logits processors and the choice of tokens."""
