"""Runs the services as child processes."""
