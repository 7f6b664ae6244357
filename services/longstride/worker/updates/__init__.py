"""Stages and commits new weights."""
