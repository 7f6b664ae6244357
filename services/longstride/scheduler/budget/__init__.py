"""Chooses the size of each round's draft trees."""
