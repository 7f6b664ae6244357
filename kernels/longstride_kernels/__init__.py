"""Longstride's Triton kernels. Start with `tables.py`, which describes the tensors they share.

An operation's module holds a plain torch `_reference`, the Triton kernels, a `_launch` with the
same signature as the reference, and the `Operation` that picks between the two.
"""
