"""Verifies trees and decides what is emitted."""
