"""Distils a drafter from its target."""
