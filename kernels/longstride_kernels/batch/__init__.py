"""Lays out a batch and advances its requests, on the device."""
