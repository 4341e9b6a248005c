"""Environments that the user brings."""
