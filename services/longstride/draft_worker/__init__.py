"""Proposes trees."""
