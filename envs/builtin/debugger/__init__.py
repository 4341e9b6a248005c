"""Mend a buggy Python program. The fix is run in a sandbox, on inputs the agent never sees."""

from envs.builtin.debugger.environment import Debugger

__all__ = ["Debugger"]
