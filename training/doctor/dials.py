"""The doctor's environment, written as a user would write one."""

from __future__ import annotations

import random
from typing import Any, ClassVar

_DIALS = ("heat", "speed", "light")


class Dials:
    """The target is hidden and the expert only guesses, so rewards in a group differ and GRPO has a gradient."""

    instructions = "Set a dial."
    max_turns = 2
    reply_tokens = 40
    action_schema: ClassVar[dict[str, Any]] = {
        "type": "object",
        "properties": {"dial": {"enum": list(_DIALS)}, "to": {"type": "integer", "minimum": 0, "maximum": 9}},
        "required": ["dial", "to"],
        "additionalProperties": False,
    }

    def reset(self, seed: int) -> str:
        self._rng = random.Random(seed)
        self._dial, self._target, self._turn = self._rng.choice(_DIALS), 9 * self._rng.random(), 0
        return f"Machine {seed % 1000} needs its {self._dial} set."

    def step(self, action: dict[str, Any]) -> dict[str, Any]:
        self._turn += 1
        reward = 0.5 * (action["dial"] == self._dial) + 1 - abs(action["to"] - self._target) / 9
        hint = "Higher." if action["to"] < self._target else "Lower."
        return {"observation": hint, "reward": reward, "done": self._turn == self.max_turns}

    def expert(self) -> dict[str, Any]:
        return {"dial": self._dial, "to": self._rng.randrange(10)}
