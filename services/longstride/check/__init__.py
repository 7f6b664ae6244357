"""Tells whether a drafter works with a target."""
