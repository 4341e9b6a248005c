"""The dashboard. Its process never imports torch: runs and the Demo's model each have their own."""

from gymdeck.dashboard.server import launch

__all__ = ["launch"]
