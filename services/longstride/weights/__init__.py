"""Reads checkpoints, and quantizes and shards their tensors."""
