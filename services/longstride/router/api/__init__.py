"""The public APIs, one file for each protocol."""
