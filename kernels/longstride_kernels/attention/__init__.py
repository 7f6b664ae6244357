"""Paged attention, RoPE and writes to the KV pool."""
