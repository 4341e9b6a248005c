"""plan.json: what the probe measured, and what the run is to do."""

from __future__ import annotations

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from envs.core import Environment
from training.config import RunConfig

Taught = Literal["nothing", "grpo", "explore", "imitation", "top_fit"]
"""What a model has learned from. Each leaves it more sensitive to an update than the one before."""
TAUGHT = "taught"
"""The decision that records it for the weights that a warm start ended on."""

_SHORT_TURN_TOKENS, _SHARED_TOKENS = 50, 200
TRIAL_SIZE = 4


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Cost(_Record):
    """Of one episode."""

    seconds: float
    requests: float


class CallLimit(_Record):
    """A limit on calls, beside that on time. Everywhere else in a plan they are called requests."""

    setting: Literal["max_requests", "judge_calls"]
    most: int
    most_requests: int | None = None
    """`max_requests`, where a judged run also calls a server."""

    @classmethod
    def of(cls, config: RunConfig, env: Environment) -> CallLimit | None:
        requests = config.max_requests if env.metered else None
        if env.max_judge_calls:
            return cls(setting="judge_calls", most=env.max_judge_calls, most_requests=requests)
        return cls(setting="max_requests", most=requests) if requests else None

    @property
    def names(self) -> str:
        return f"{self.setting} or max_requests" if self.most_requests else self.setting

    def used(self, env: Environment) -> int:
        """Of `most`, by this process. Of two limits, the one that is nearer to its end counts."""
        if self.setting == "max_requests":
            return env.requests
        return max(env.judge_calls, math.ceil(self.most * env.requests / (self.most_requests or math.inf)))


class GroupShape(_Record):
    """What a model reads and writes in a group of episodes, beyond the prompt."""

    first_tokens: float
    further_tokens: float
    """What each episode after the first adds. It is little where episodes meet the same observations."""
    calls: float
    """The choices in the longest episode. Each takes a forward pass, however many episodes share it."""
    few_actions: bool = False

    def tokens(self, group_size: int) -> float:
        """Among a few actions, further episodes mostly repeat earlier ones, and more so as the policy settles."""
        others = (TRIAL_SIZE - 1) * math.log(group_size, TRIAL_SIZE) if self.few_actions else group_size - 1
        return self.first_tokens + others * self.further_tokens


class Measurements(_Record):
    spent: float = 0.0
    """The share of the run's time, or of its requests if that is more, that was gone when the probe ended."""
    completed: tuple[str, ...] = ()
    has_checkpoint: bool = False
    """These two say how far a run had come that is resumed from a release that made no plan."""

    on_cpu: bool = True
    token_seconds: float = 0.0
    """What the model takes to read a token. It is 0 in a run with no limit on its time."""
    width: int
    taught: Taught = "nothing"
    can_fit_top: bool = False

    meter: CallLimit | None = None
    random: Cost
    """The environment's own part of an episode of random play, which `turns` and `tokens` describe too."""
    turns: float
    tokens: float
    one_turn: bool = False
    few_actions: bool = False
    free_text: bool = False
    history: int
    fixed_fields: dict[str, Any] = {}
    held: tuple[str, ...] = ()
    """Those of `fixed_fields` that may earn a reward, but that the run could not learn to write."""
    constant: str | None = None
    """The best constant reply."""
    further_test_sets: int = 0

    teacher: str = "auto"
    """The warm start's source, if one was given or the environment has one."""
    cheap_openings: bool = False
    """Whether a first turn is a small part of the expert's episodes."""
    group: GroupShape | None = None
    has_signal: bool = False
    """Whether the model's trial groups held episodes to compare."""

    def model_episode(self, written_tokens: float = 0.0) -> Cost:
        """About what a model's episode costs, if it writes this many more tokens a turn than random play."""
        # Short observations with no history come again and again, and the model reads each only once.
        is_shared = self.history == 0 and self.tokens / self.turns < _SHORT_TURN_TOKENS
        tokens = (min(self.tokens, _SHARED_TOKENS) if is_shared else self.tokens) + written_tokens * self.turns
        return Cost(seconds=self.random.seconds + tokens * self.token_seconds, requests=self.random.requests)


class WarmStart(_Record):
    source: str
    top_fit: bool = False
    whitens: bool = False
    rounds: bool = False
    """Whether imitation may multiply in bfloat16."""
    branches: bool = False
    """Whether an expert also shows further first turns, and the way back from a wrong one."""
    step_tokens: float | None = None
    """The most that a step takes of its examples."""
    cheap_episodes: bool = False

    @property
    def teaches(self) -> Taught:
        return "top_fit" if self.top_fit else "explore" if self.source == "explore" else "imitation"


class Plan(_Record):
    measured: Measurements
    settings: dict[str, Any]
    """The values that the plan chose. It never chooses one that was given."""
    warm_start: WarmStart | None
    grpo_after: dict[Taught, dict[str, float]]
    """GRPO's rate, exploration and beta, should the warm start end on weights of another kind than was planned."""
    expected_steps: int
    """About how many of GRPO's steps fit, by the costs that the probe saw."""
    validates: bool
    base_batch: int
    """Above 0, the untrained model plays this many test and validation problems in a single batch."""
    test_shares: dict[str, float]
    ends: dict[str, float]
    """For each phase, the share of the budget that is gone when it ends."""
    seconds: dict[str, float]
    """For each phase, under a limit in minutes."""
    notices: dict[str, str]
