"""A teacher with no model, for environments whose actions can be listed. Start with `search.py`."""
