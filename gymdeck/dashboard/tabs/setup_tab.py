from gymdeck.dashboard.tabs.setup.tab import SetupTab

__all__ = ["SetupTab"]
