"""Starts and runs the other tensor-parallel ranks."""
