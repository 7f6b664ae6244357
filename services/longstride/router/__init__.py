"""The router service, which serves the public APIs. Start reading at `router.py`."""
