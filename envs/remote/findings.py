"""What detection learned about a server."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from envs.actions import Legal
from envs.remote.dialects.schema import branches

if TYPE_CHECKING:
    from envs.remote.detect.actions import Actions
    from envs.remote.detect.returns import Returns
    from envs.remote.detect.turns import Turns
    from envs.remote.dialects.link import Dialect, Start
    from envs.remote.dialects.paths import Path
    from envs.remote.net.transport import Transport
    from envs.remote.starts import Starts
    from envs.remote.view import View


@dataclass
class Findings:
    url: str
    transport: Transport
    dialect: Dialect
    starts: Starts
    view: View
    actions: Actions
    returns: Returns
    turns: Turns
    notes: list[str]
    card: dict[str, Any]
    """The exact account of itself that `gymdeck serve` gives. Empty for other servers."""
    sessions: int = 1
    shared_state: bool = False
    simulates: bool = False
    steady_ids: bool = True
    notices_restarts: bool = False
    """Whether the server itself refuses an episode from before a restart."""
    counter: tuple[Path, int] | None = None
    """A field of the replies that moves by one at every step, and in which direction."""
    counts_back: bool = False
    """Whether the server's step count was seen to go back within an episode, so that this is no sign of a restart."""
    steps_repeat: bool | None = None
    """Whether the same moves on the same problem bring the same replies."""
    one_a_task: bool = False
    """Whether a task was seen to be the same problem under any seed, in its rewards as well as its start."""
    crashes_on_bad_actions: bool = False
    crashes_are_played: bool | None = None
    """Whether an action that brings a bare 500 has been played all the same. None where that was not seen."""
    control: tuple[Start, dict[str, Any]] | None = None
    """A first action that the server is known to take."""
    success_path: str | None = None
    hidden: list[str] = field(default_factory=list)
    """The fields that probed replies had and the agent is not shown, each with the reason."""
    shown: list[str] = field(default_factory=list)
    """The fields from beside the observation that the agent is shown."""

    def is_listed(self, action: dict[str, Any], legal: Legal | None = None) -> bool:
        """Whether the server itself has named every value in `action` as allowed."""

        def listed(name: str, field: dict[str, Any]) -> bool:
            if legal and name in legal:
                return action[name] in legal[name]
            bounded = {"minimum", "maximum"} <= field.keys() or field.get("type") == "boolean"
            return bounded or action[name] in field.get("enum", ())

        return bool(action) and any(
            all(listed(name, branch.get("properties", {}).get(name, {})) for name in action)
            for branch in branches(self.actions.schema or {})
        )
