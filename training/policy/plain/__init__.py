"""The plain engine, which uses the model's own `forward` and is the reference."""
