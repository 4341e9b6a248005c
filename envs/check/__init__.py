"""The check: is an environment worth training on?"""

from envs.check.conclusions import CheckReport, check

__all__ = ["CheckReport", "check"]
