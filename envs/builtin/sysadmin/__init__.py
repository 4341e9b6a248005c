"""Fix a broken Linux machine from a user's complaint, one shell command a turn."""

from envs.builtin.sysadmin.environment import Sysadmin

__all__ = ["Sysadmin"]
