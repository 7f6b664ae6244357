"""Compiles the formats and tools of a request to an llguidance grammar, outside the router."""
