"""The public APIs, one file each. `base.py` has the interface of those that use HTTP."""
