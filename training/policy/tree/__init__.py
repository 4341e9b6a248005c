"""The tree engine, which computes the tokens that episodes share only once."""
