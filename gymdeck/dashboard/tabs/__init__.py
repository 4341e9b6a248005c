"""The page's four tabs."""
