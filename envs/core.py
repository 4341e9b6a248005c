"""The vocabulary that the rest of Gymdeck is written in.

An Environment starts a Problem and gives a Session. Each action sent to the Session brings a Step.
The Turns of one attempt make an Episode. Episodes of one Problem make a group, within which GRPO compares rewards.
"""

from __future__ import annotations

import hashlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, get_args

from pydantic import BaseModel, ConfigDict

from envs.actions import Action, ActionFormat, Legal
from envs.errors import BadInput, GymdeckError, unknown
from envs.tokens import Tokens

if TYPE_CHECKING:
    from envs.rewards import Rewards

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


def key_of(*parts: object) -> int:
    """A 63-bit number that depends on `parts` alone, in any process at any time. Every random draw is keyed by one."""
    digest = hashlib.blake2b("\x1f".join(map(str, parts)).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@dataclass(frozen=True)
class Problem:
    """The same Problem always starts the same way."""

    task: str
    level: int
    split: Split
    seed: int

    def rng(self, *purpose: object) -> random.Random:
        return random.Random(key_of(self.task, self.level, self.split, self.seed, *purpose))


@dataclass(frozen=True)
class Step:
    """What an action brings."""

    observation: str
    reward: float = 0.0
    done: bool = False
    fixed: bool | None = None
    """The environment's own check of success, never `reward > 0`. None when it has no such check."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Named parts of `reward`."""
    measures: Mapping[str, float] = field(default_factory=dict)
    """The environment's own figures for the episode so far, such as `bugs_found`."""
    reason: str | None = None
    """With `done`, the environment's word for why, such as `fixed` or `destroyed`."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The observation as JSON fields, for clients of a served environment. No more than `observation` tells."""
    legal: Legal = field(default_factory=dict)
    """By field of the action, the values that are allowed on the next turn. Empty when the schema says it all."""
    uncounted: bool = False
    """Whether the environment still has a turn to give, because it did not count this move or an earlier one."""
    unscored: str | None = None
    """Why no reward can be given, as when every reward function returns None. The episode then ends unscored."""
    session: Session | None = field(default=None, compare=False, repr=False)
    """On the first Step, the session itself, for its expert or `unstated_fixed`. None once the Step is pickled."""


class End(StrEnum):
    """Why an episode ended."""

    DONE = "done"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_CONTEXT = "out_of_context"
    UNSCORED = "unscored"
    """It was lost to an outage or a crash, or could not be judged. It has no reward, and counts in no average."""


@dataclass(frozen=True)
class Reply:
    """What an agent wrote on one turn."""

    text: str
    cut_off: bool = False
    tokens: Tokens | None = None
    """A model's own record of the tokens it sampled. Opaque to environments, and never stored."""


@dataclass(frozen=True)
class Turn:
    reply: Reply
    step: Step
    valid: bool = True
    """False when the reply did not parse or the action was refused."""
    merit: float | None = None
    """What a cut-off reply's text would have earned whole. It is never paid, and only ranks such replies."""


@dataclass(frozen=True)
class Transcript:
    """All that an agent sees. `observations[0]` is the start; `observations[i + 1]` answers `replies[i]`."""

    observations: tuple[str, ...]
    replies: tuple[str, ...] = ()
    legal: Legal = field(default_factory=dict, compare=False)
    """The moves that the latest observation allows, as `Step.legal` gives them."""
    session: Session | None = field(default=None, compare=False, repr=False)
    """As `Step.session`, for an expert that reads the episode's own state. No other agent may use it."""

    def messages(self, prompt: str) -> list[dict[str, str]]:
        """As a chat, under the environment's prompt, ending with the latest observation."""
        chat = [{"role": "system", "content": prompt}, {"role": "user", "content": self.observations[0]}]
        for reply, observation in zip(self.replies, self.observations[1:], strict=True):
            chat += [{"role": "assistant", "content": reply}, {"role": "user", "content": observation}]
        return chat


Script = Callable[[Transcript, random.Random], str]
"""A scripted agent. It keeps no state and writes its reply as a model would, so its episodes can be imitated."""


@dataclass
class Episode:
    """One attempt at a Problem."""

    problem: Problem
    key: int
    """Keys the agent's random draws."""
    start: Step
    turns: list[Turn] = field(default_factory=list)
    end: End | None = None
    reward: float | None = None
    """The return. None until the episode ends, and for an unscored one."""
    error: str | None = None
    returns: Literal["sum", "last"] = "sum"
    """As `Environment.returns`."""

    @property
    def turn_rewards(self) -> list[float]:
        """Each turn's own share of the return. A charge for how the episode ended falls on the last turn."""
        shares, score = [], 0.0
        for turn in self.turns:
            if turn.valid and self.returns == "last":
                shares.append(turn.step.reward - score)
                score = turn.step.reward
            else:
                shares.append(turn.step.reward)
        if shares and self.reward is not None:
            shares[-1] = round(self.reward - math.fsum(shares[:-1]), 10)
        return shares

    @property
    def forfeited(self) -> bool:
        """Whether it ended on an invalid reply, so that the environment never gave its own ending."""
        return self.reward is not None and bool(self.turns) and not self.turns[-1].valid

    @property
    def last(self) -> Step:
        return self.turns[-1].step if self.turns else self.start

    @property
    def fixed(self) -> bool | None:
        if self.end is End.UNSCORED:
            return None
        return (
            self.start.session.unstated_fixed() if self.last.fixed is None and self.start.session else self.last.fixed
        )

    @property
    def parts(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for turn in self.turns:
            for name, value in turn.step.parts.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    @property
    def transcript(self) -> Transcript:
        observations = (self.start.observation, *(turn.step.observation for turn in self.turns))
        replies = tuple(turn.reply.text for turn in self.turns)
        return Transcript(observations, replies, self.last.legal, self.start.session)

    def record(self) -> dict[str, Any]:
        """The episode as JSON, as run folders store it."""
        turns = [
            {
                "reply": turn.reply.text,
                "observation": turn.step.observation,
                "reward": turn.step.reward,
                "parts": dict(turn.step.parts),
                "valid": turn.valid,
                "cut_off": turn.reply.cut_off,
            }
            for turn in self.turns
        ]
        return {
            "problem": asdict(self.problem),
            "start": self.start.observation,
            "turns": turns,
            "reward": self.reward,
            "fixed": self.fixed,
            "end": self.end,
            "reason": self.error or self.last.reason,
            "measures": dict(self.last.measures),
        }


class Agent(Protocol):
    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        """The next reply in each episode, which depends on its key and turns alone. None when its context is full."""


class Session(ABC):
    """One Problem being played. It lives for one episode, and is used by one thread at a time."""

    start: Step
    """The first observation, with `fixed` (False, or None when unknown) and `measures` before any action."""

    @abstractmethod
    def step(self, action: Action) -> Step:
        """Act. Raises InvalidAction to refuse the action and leave the state as it was."""

    def keep_within(self, turns_left: int, observation_chars: int) -> None:  # noqa: B027 - most need not know
        """Is told the run's limits before each step, so that it may score its last turn, or share out the room."""

    def simulate(self, action: Action) -> float:
        """The reward that `step` would give, without advancing. Only where the Environment says `simulates`."""
        raise NotImplementedError

    def unstated_fixed(self) -> bool | None:
        """What it means that no Step has said whether the episode succeeded."""
        return None

    def close(self) -> None:  # noqa: B027 - most sessions hold nothing
        """Free what the session holds. Never raises, and may be called twice."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Episodes are sent to other processes. The session, which holds other people's objects, stays behind.
        return type(None), ()


class AdvisingSession(Session):
    """A session whose expert reads its state. It puts itself in `start.session`, where `session_expert` finds it."""

    @abstractmethod
    def advice(self) -> str:
        """The expert's reply now."""


def session_expert(transcript: Transcript, rng: random.Random) -> str:
    """The `expert` script of an environment whose sessions are AdvisingSessions."""
    if not isinstance(transcript.session, AdvisingSession):
        raise GymdeckError("This expert reads an episode's own state, so it needs an episode that is open here.")
    return transcript.session.advice()


@dataclass(frozen=True)
class Understood:
    """One row of the check's table: something that Gymdeck takes to be true of an environment."""

    topic: Literal["tasks", "held_out", "turn_limit", "return", "success", "hidden", "actions", "tokens"]
    value: str
    source: Literal["stated", "probed", "assumed", "given"]
    """`given` means that the user set it with an override."""
    override: str | None = None
    """The environment option, or the run's setting, that changes it."""
    label: str | None = None
    """In place of the topic's usual label, which might promise another override than this one."""


@dataclass(frozen=True)
class Question:
    """A doubt that would change what is learned. The check shows it first, and one option settles it."""

    text: str
    evidence: str
    """What was seen, and what is assumed until the user answers."""
    option: str | None = None
    """The option that takes an answer of the user's own."""
    answers: Mapping[str, str] = field(default_factory=dict)
    """The likely answers, each with the option that gives it, as `NAME=VALUE`."""

    def __str__(self) -> str:
        options = " or ".join(f"`{option}`" for option in self.answers.values() or [self.option])
        return f"{self.text} {self.evidence} Answer with {options}."


class Options(BaseModel):
    """An environment's own settings: `env_options` in a config."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Environment(ABC):
    """Instructions, an action format, tasks, levels, and a way to start a Problem."""

    options_model: ClassVar[type[Options]] = Options

    name: str
    summary: str = ""
    """One line for people choosing an environment."""
    instructions: str
    """What the job is. How to write a reply is the action format's to say."""
    action_format: ActionFormat
    tasks: tuple[str, ...] = ("default",)
    levels: tuple[int, ...] = (0,)
    max_turns: int = 8
    uncut_turns: int | None = None
    """The turns that the environment itself allows, where `max_turns` cuts its episodes shorter."""
    reply_tokens: int = 64
    """Room enough for a good reply: the default for `max_new_tokens`."""
    scripts: Mapping[str, Script] = {}
    """Scripted baselines by name. `expert`, where there is one, also gives the warm start its demonstrations."""
    invalid_reward: float = -0.1
    """What an unparseable, refused or cut-off reply earns: less than any action that the episode goes on from."""
    forfeit_reward: float = 0.0
    """Added to an episode that the agent leaves unfinished: no more than the worst ending pays."""
    free_text: bool = False
    """Whether an episode is one reply, judged as text, so that even a cut-off one has a merit."""
    returns: Literal["sum", "last"] = "sum"
    simulates: bool = False
    remote: bool = False
    """Whether calls wait on a network, and so are worth overlapping."""
    sessions: int | None = None
    """How many episodes may be open at once. None for no limit."""
    repeatable: bool = True
    """False where a Problem cannot be made to start the same way twice. Episodes are then grouped by their start."""
    caveats: tuple[str, ...] = ()
    """What a reader of the results must know, such as that no problems are held out."""
    questions: tuple[Question, ...] = ()
    dialect: str = "in-process"
    seeding: str | None = None
    """How a server chooses its problem: `seeded`, `fixed`, `sequence` or `random`. None where nobody has found out."""
    shared_state: bool = False
    """Whether all clients play in one state, so that a reset ends whichever episode was under way."""
    has_schema: bool = True
    """False where nothing says what a valid action is."""
    has_instructions: bool = True
    """False where nothing tells the agent what the job is, so that it gets only a generic prompt."""
    answer_fields: tuple[str, ...] = ()
    """Observation fields that hold the answer, by dotted path. They are hidden from the agent."""
    tasks_are_answers: bool = False
    """Whether a problem's task is its right answer, as with a table's classes.

    Then nothing may show the task to an agent, or draw problems evenly by task: that would change the class balance.
    """
    test_sets: Mapping[str, int] = {}
    """Further held-out sets, scored beside the test problems. Adding a set's number to a test seed draws from it."""
    source_hash: str | None = None
    """Changes when the user's file or the server does, so that a resume can refuse to mix two environments."""
    quick_lengths: Mapping[int, tuple[int | None, int | None]] = {}
    """The levels that a small model can learn, each with the turns and the tokens a reply that are enough there."""
    quick_minutes: float | None = None
    """How long a small model needs for those levels, where a built-in has more to learn than most."""
    metered: bool = False
    """Whether the server is beyond this machine, so that its requests count against the run's budget."""
    requests: int = 0
    """Requests and WebSocket messages sent to the server so far."""
    rewards: Rewards | None = None
    """The weighted list that scores its finished episodes, where it has one."""

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or self.options_model()

    @abstractmethod
    def open(self, problem: Problem) -> Session:
        """Start `problem`."""

    def prepare(self, moves: Sequence[tuple[Session, Reply]]) -> None:  # noqa: B027 - most judge one reply at a time
        """Is told which replies are about to be played, so that it may score them as one batch. It plays none."""

    def is_batched(self, reply: Reply) -> bool:
        """Whether this reply ends its episode, and is better scored together with those that end later."""
        return False

    def close(self) -> None:  # noqa: B027 - most environments hold nothing
        """Free what outlives a session."""

    @property
    def prompt(self) -> str:
        """The system prompt, the same in training, evaluation, the Demo and exports."""
        return f"{self.instructions}\n{self.action_format.describe()}".strip()

    @property
    def overlaps(self) -> bool:
        """Whether the steps of different episodes wait, and may safely do so together."""
        return self.remote

    @property
    def judge_calls_an_episode(self) -> int:
        """At most, since equal episodes are judged once."""
        return int(bool(self.rewards and self.rewards.judge))

    @property
    def judge_calls(self) -> int:
        """Made so far."""
        return self.rewards.judge.client.calls if self.rewards and self.rewards.judge else 0

    @property
    def max_judge_calls(self) -> int | None:
        return self.rewards.judge.client.max_calls if self.rewards and self.rewards.judge else None

    def keep_judge_calls(self, calls: int) -> None:
        """Keeps the last `calls` for test episodes. Any other episode that would need one raises OutOfBudget."""
        if self.rewards and self.rewards.judge:
            self.rewards.judge.kept = calls

    def at_step(self, step: int, max_steps: int) -> None:
        """Is told how far training has come, for reward functions that ask."""
        if self.rewards:
            self.rewards.progress = step, max_steps

    def tasks_in(self, split: Split, level: int) -> tuple[str, ...]:
        """The tasks that have problems in this split at this level."""
        return self.tasks

    def problem_count(self, split: Split, level: int, task: str | None = None) -> int | None:
        """How many different problems there are, which seeds from 0 give once each. None if endless or unknown."""
        return None

    def turn_limit(self, problem: Problem) -> int:
        """The turns that this problem allows, which are never more than `max_turns`."""
        return self.max_turns

    def understood(self) -> list[Understood]:
        """What was read or probed about this environment. The check fills in the topics that are left out."""
        return []

    def notes(self) -> list[str]:
        """What the check should say of how other people's code is called, once episodes have been played."""
        return self.rewards.notes() if self.rewards else []

    def problem(self, seed: int, split: Split = "train", level: int | None = None, task: str | None = None) -> Problem:
        """A valid Problem, or BadInput. Consecutive seeds walk through the tasks, unless one is named."""
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        if task is not None and task not in self.tasks:
            raise unknown("task", task, self.tasks)
        if level is None:
            level = next((level for level in self.levels if task in self.tasks_in(split, level)), self.levels[0])
        if level not in self.levels:
            raise unknown("level", level, self.levels)
        tasks = self.tasks_in(split, level)
        if not tasks or (task is not None and task not in tasks):
            what = f"The task {task!r}" if task else self.name
            raise BadInput(f"{what} has no {split} problems at level {level}. Choose another task, level or split.")
        return Problem(task or tasks[seed % len(tasks)], level, split, seed)

    def examples(self, count: int = 4) -> list[str]:
        """First observations of test problems, to offer as prompts in the Demo."""
        starts = []
        for seed in range(count):
            session = self.open(self.problem(seed, "test"))
            starts.append(session.start.observation)
            session.close()
        return list(dict.fromkeys(starts))
