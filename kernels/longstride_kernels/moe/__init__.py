"""Routing and matrix products for mixtures of experts."""
