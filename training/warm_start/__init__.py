"""Supervised steps before GRPO. An untrained small model fixes nothing, so its groups are flat and teach nothing."""
