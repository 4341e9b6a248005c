"""Route card payments: pick a gateway, screen for fraud, and decide whether to retry."""

from envs.builtin.payments.environment import Payments

__all__ = ["Payments"]
