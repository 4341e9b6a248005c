"""Test a task-manager API against its contract, and trigger the bugs planted in it."""

from envs.builtin.api_testing.environment import ApiTesting

__all__ = ["ApiTesting"]
