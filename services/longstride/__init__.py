"""Speculative decoding server."""
