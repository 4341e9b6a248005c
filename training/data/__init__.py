"""Chat rows in and out: warm-start examples and preference pairs."""
