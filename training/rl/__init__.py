"""The GRPO phase."""
