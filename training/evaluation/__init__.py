"""Scoring agents on held-out problems."""
