"""Bytes to and from a server: addresses, trust, and requests with limits."""
