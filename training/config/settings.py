"""RunConfig: the one model behind the form, the flags, config files and the saved run.

The defaults here are what a stored run gets for a setting that its release did not have. `training.config.presets` lays
a preset over them. A blank is filled in by the environment or by the plan, unless it stands for no limit.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Self, get_args, get_origin
from urllib.parse import parse_qsl, unquote

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from envs import registry
from envs.attempt import MAX_OBSERVATION_CHARS
from envs.errors import BadInput

FORMAT = 1
"""The version of a run folder, and of the config.json in it."""

Precision = Literal["auto", "float32", "bf16", "fp16"]
Device = Literal["auto", "cpu", "cuda", "mps"]
WarmStartSource = Literal["auto", "expert", "search", "explore", "teacher", "borrow", "adapter", "sft", "dpo"]
Source = Literal["given", "preset", "environment", "measured"]
WHOLE_HISTORY = 10_000
"""The most turns that an episode may have, and so a `history` that hides none."""

_SECRET_NAME = re.compile(r"token|secret|passw|auth|key$|sig(n|nature)?$|credential|jwt", re.I)
_NOTHING = ("", "none", "null", "default", "auto")


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class RunConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    _sources: dict[str, Source] = PrivateAttr(default_factory=dict)

    env: str = _setting(registry.DEFAULT, "A built-in, a server's URL, a table, gym:ID or file.py:Class")
    env_options: dict[str, Any] = _setting({}, "The environment's own options")
    model: str = _setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A Hub id or a folder")
    preset: Literal["quick", "gpu"] = _setting("quick", "Fills every setting that is not given")
    seed: int = _setting(0, "Keys every random draw", ge=0, lt=2**32)

    from_run: str | None = _setting(None, "Go on from this run's weights and settings, with fresh problems")

    minutes: float | None = _setting(
        None, "A limit on the whole run, from Start to the report. none: no limit", gt=0, le=1_000_000
    )
    max_requests: int | None = _setting(None, "Requests to a server beyond this machine. none: no limit", ge=100)
    steps: int | None = _setting(
        100, "A limit on GRPO's steps. Giving it lifts the preset's limit in minutes", ge=0, le=1_000_000
    )
    groups: int | None = _setting(2, "Problems a step. Default: to fit the budget", ge=1, le=4096)
    group_size: int | None = _setting(
        8, "Episodes a problem, at least 2, which GRPO compares. Default: to fit the budget", ge=2, le=1024
    )
    credit: Literal["auto", "turn", "episode"] = _setting(
        "episode", "turn, auto: each turn has its own advantage, and flat groups are replaced. episode: plain GRPO"
    )
    learning_rate: float | None = _setting(
        1e-4, "GRPO's peak learning rate. Default: by the model's width, and lower after a warm start", gt=0, le=1
    )
    lr_schedule: Literal["constant", "linear", "cosine", "late"] = _setting(
        "linear", "How that rate decays. late: to half from step 50 to 200, and to nothing over the last third"
    )
    exploration: float | None = _setting(
        0.0, "How strongly GRPO is kept from settling early. Default: 1, and 0 after a warm start", ge=0
    )
    beta: float | None = _setting(
        0.0, "Weight of the KL from where GRPO starts. Default: 0.05 for free text with no warm start, else 0", ge=0
    )
    epsilon: float = _setting(0.2, "Clipping range of the probability ratio", gt=0)
    iterations: int = _setting(1, "Updates from each batch of episodes. Clipping acts from the second", ge=1, le=16)
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo"] = _setting("dapo", "TRL's loss type")
    scale_rewards: Literal["run", "group", "batch", "none"] = _setting(
        "group", "Which spread divides the advantages. run: a running one"
    )
    max_grad_norm: float = _setting(1.0, "GRPO clips gradients to this norm, and a warm start to at most 1", gt=0)
    keep_best: bool = _setting(False, "End on earlier weights if they scored higher on validation")

    task: str | None = _setting(None, "One task only. Default: all")
    levels: tuple[int, ...] | None = _setting(None, "Levels to train and test on. Default: the preset's choice")
    curriculum: Literal["adaptive", "fixed", "schedule"] = _setting(
        "adaptive", "How levels are drawn. adaptive: by success. fixed: equally. schedule: unlocked in equal stages"
    )
    train_problems: int | None = _setting(
        None, "Distinct problems for GRPO. Default: always fresh ones", ge=1, le=100_000
    )

    temperature: float = _setting(1.0, "Sampling temperature, in training and evaluation", gt=0, le=10)
    max_turns: int | None = _setting(None, "Turns an episode. Default: the environment's", ge=1, le=10_000)
    max_new_tokens: int | None = _setting(None, "Tokens a reply. Default: the environment's", ge=1, le=131_072)
    max_context: int = _setting(4096, "Tokens that the model sees at once. Earlier turns give way", ge=64)
    history: int | None = _setting(
        None, "Earlier turns that the model sees, or all. Default: chosen from the episodes", ge=0, le=WHOLE_HISTORY
    )
    fixed_fields: dict[str, Any] | None = _setting(
        None, "Action fields that always get one value; null leaves one out. Default: those that earn nothing"
    )
    max_observation_chars: int = _setting(MAX_OBSERVATION_CHARS, "Longer observations lose their middle", ge=40)
    thinking: bool = _setting(False, "Let a model that has a thinking mode use it")
    grammar: bool = _setting(True, "Decode under the action's JSON schema, where there is one")

    warm_start: WarmStartSource = _setting("auto", "Where the warm start's examples come from")
    warm_start_from: str | None = _setting(
        None, "teacher: MODEL@BASE_URL. borrow: a built-in. adapter: a run. sft, dpo: a file"
    )
    warm_start_steps: int | None = _setting(
        40, "A limit on the supervised steps before GRPO. 0: no warm start", ge=0, le=1_000_000
    )
    warm_start_batch: int = _setting(
        8, "Examples a supervised step. Unless given, a timed run may take fewer", ge=1, le=4096
    )
    warm_start_learning_rate: float | None = _setting(
        1e-3, "The warm start's peak learning rate. Default: lower after a top fit or with a small batch", gt=0, le=1
    )
    teacher_calls: int = _setting(500, "Calls to the teacher's endpoint, at most", ge=1)

    eval_episodes: int | None = _setting(
        64, "Test problems an agent, if there are so many. Default: as many as fit. 0: no test", ge=0, le=100_000
    )
    eval_greedy: bool = _setting(False, "Evaluate with greedy decoding, not at the training temperature")
    save_every: int = _setting(10, "Steps between checkpoints", ge=1)
    keep_checkpoints: int = _setting(2, "Older checkpoints are deleted", ge=1)

    lora_rank: int = _setting(16, "LoRA rank", ge=1, le=1024)
    lora_alpha: int = _setting(32, "LoRA alpha", ge=1)
    lora_targets: tuple[str, ...] = _setting(("all-linear",), "Names of the layers that get an adapter", min_length=1)
    full_finetune: bool = _setting(False, "Train every weight, with no adapter")
    device: Device = _setting("auto", "auto: an NVIDIA GPU where there is one, else the CPU")
    precision: Precision = _setting("auto", "auto: float32 on a CPU, bf16 from compute capability 8, else fp16")
    load_in_4bit: bool = _setting(False, "Keep the base weights in 4 bits")
    activation_checkpointing: bool | None = _setting(
        None, "Trade time for memory. Default: when memory is tight or runs out"
    )
    engine: Literal["tree", "plain"] = _setting("tree", "tree computes shared tokens once; plain is the reference")
    token_budget: int = _setting(1024, "Tokens in one forward pass, which sets the memory used", ge=16)
    processes: int = _setting(1, "Processes to train with, one a device", ge=1, le=64)

    report_to: tuple[str, ...] = _setting((), "Trackers, such as wandb or tensorboard")
    wandb_project: str | None = _setting(None, "Weights & Biases project")
    wandb_run_name: str | None = _setting(None, "Weights & Biases run name")
    push_to: str | None = _setting(None, "Hub repository to push to when the run finishes")
    push_public: bool = _setting(False, "Make that repository public")
    pause_space: bool = _setting(False, "Pause the Space once the run is finished and copied to lasting storage")

    def __eq__(self, other: object) -> bool:
        """Two configs with the same values are equal, wherever those came from."""
        return isinstance(other, RunConfig) and vars(self) == vars(other)

    @property
    def sources(self) -> dict[str, Source]:
        """Where each value came from. A setting that is not listed has the preset's."""
        return dict(self._sources)

    def source(self, name: str) -> Source:
        return self._sources.get(name, "preset")

    def was_given(self, name: str) -> bool:
        return self.source(name) == "given"

    def with_sources(self, sources: Mapping[str, Source]) -> Self:
        copy = self.model_copy()
        copy._sources = {name: source for name, source in sources.items() if name in RunConfig.model_fields}
        return copy

    @property
    def evaluates(self) -> bool:
        return self.eval_episodes != 0

    @property
    def reinforces(self) -> bool:
        """Whether GRPO is to take any step."""
        return self.steps != 0

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_people_write(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        kind, optional = kind_of_setting(name)
        if isinstance(value, str):
            value = value.strip()
            words = (*_NOTHING, "all") if name == "levels" else ("",) if kind is str else _NOTHING
            if optional and value.lower() in words:
                return None
            if name == "history" and value.lower() == "all":
                return WHOLE_HISTORY
        if value is None:
            return None
        if get_origin(kind) is tuple:
            items = [_read_scalar(item, get_args(kind)[0]) for item in _read_list(value, get_args(kind)[0])]
            if name == "report_to":
                return [str(item).lower() for item in items if str(item).lower() != "none"]
            return None if optional and not items else items
        if get_origin(kind) is dict and isinstance(value, str):
            try:
                return json.loads(value or "{}")
            except (ValueError, RecursionError):
                raise ValueError('must be a table of options, such as {"name": 1}') from None
        return _read_scalar(value, kind)

    @field_validator("env", "model")
    @classmethod
    def _not_empty(cls, value: str) -> str:
        if not value:
            raise ValueError("must not be empty")
        return value

    @field_validator("env")
    @classmethod
    def _holds_no_credential(cls, value: str) -> str:
        if _holds_credential(value):
            raise ValueError(
                "the URL holds a credential, which would be saved with the run. Take it out, and give it in "
                "GYMDECK_ENV_TOKEN or the dashboard's credential box"
            )
        return value

    @field_validator("warm_start_from")
    @classmethod
    def _holds_no_key(cls, value: str | None) -> str | None:
        if value and "://" in value and _holds_credential(value):
            raise ValueError(
                "the URL holds a credential, which would be saved with the run. Take it out, and give it in "
                "GYMDECK_TEACHER_KEY or the dashboard's key box"
            )
        return value

    @field_validator("env_options", "fixed_fields")
    @classmethod
    def _can_be_stored(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            return json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            raise ValueError("may hold only text, finite numbers, true, false, lists and tables") from None

    @field_validator("levels")
    @classmethod
    def _in_order(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return value and tuple(sorted(set(value)))

    @field_validator("group_size", mode="before")
    @classmethod
    def _can_be_compared(cls, value: Any) -> Any:
        if str(value).strip() in ("0", "1", "1.0"):
            raise ValueError("the group size must be at least 2, because GRPO compares the episodes of one problem")
        return value

    @model_validator(mode="after")
    def _agree(self) -> Self:
        needs_source = self.warm_start in ("teacher", "borrow", "adapter", "sft", "dpo")
        rules = [
            (
                needs_source and self.warm_start != "borrow" and not self.warm_start_from,
                f"warm_start is {self.warm_start}, so warm_start_from must name its source",
            ),
            (
                self.warm_start_from and self.warm_start in ("expert", "search", "explore"),
                "warm_start_from needs warm_start to be auto, teacher, borrow, adapter, sft or dpo",
            ),
            (
                self.from_run and self.warm_start == "adapter",
                "from_run and the adapter warm start each give the first weights. Keep one",
            ),
            (
                not self.minutes and None in (self.steps, self.warm_start_steps, self.eval_episodes),
                "with no limit in minutes, steps, warm_start_steps and eval_episodes must be numbers",
            ),
            (
                self.full_finetune and self.load_in_4bit,
                "4-bit weights cannot be trained. Turn off full_finetune or load_in_4bit",
            ),
            (
                self.max_new_tokens and self.max_new_tokens >= self.max_context,
                "max_new_tokens must be below max_context, which also holds the prompt",
            ),
            (
                (self.groups or 0) % self.processes,
                f"groups ({self.groups}) must be a multiple of processes ({self.processes}), so that each process "
                "has whole groups",
            ),
            (
                self.push_to and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.push_to),
                "push_to must be a Hub repository, written as OWNER/NAME",
            ),
        ]
        if broken := [message for is_broken, message in rules if is_broken]:
            raise ValueError(". ".join(broken))
        return self


def kind_of_setting(name: str) -> tuple[Any, bool]:
    """A setting's type without None, and whether it may be None."""
    kind = RunConfig.model_fields[name].annotation
    if get_origin(kind) is UnionType:
        return next(part for part in get_args(kind) if part is not NoneType), True
    return kind, False


def _holds_credential(spec: str) -> bool:
    """Whether a URL has a user name or password, or a parameter that looks like a secret."""
    if "://" not in spec and re.search(r"\.py(:\w+)?$", spec):
        return False
    authority = re.split(r"[/?#]", spec.split("://", 1)[-1])[0]
    parameters = parse_qsl("&".join(re.split(r"[?#]", spec)[1:]))
    has_hub_token = re.search(r"\bhf_[A-Za-z0-9]{20}", unquote(spec))
    return "@" in authority or bool(has_hub_token) or any(_SECRET_NAME.search(name) for name, _ in parameters)


def _read_list(value: Any, kind: type) -> list[Any]:
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    items: list[Any] = []
    for word in re.findall(r"[^\s,;'\"]+", value.strip("[]()")):
        span = re.fullmatch(r"([0-9]{1,3})(?:-|\.\.)([0-9]{1,3})", word) if kind is int else None
        items += range(int(span[1]), int(span[2]) + 1) if span and int(span[1]) <= int(span[2]) else [word]
    return items


def _read_scalar(value: Any, kind: Any) -> Any:
    if kind in (int, float) and isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    if kind is str and isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        return value
    if get_origin(kind) is Literal:
        word = value.lower().replace("-", "_")
        return {"fp32": "float32", "bfloat16": "bf16", "float16": "fp16"}.get(word, word)
    if kind is int and re.fullmatch(r"[0-9.]+[eE]\+?[0-9]", value):
        return float(value)
    return value.strip()


def validate(settings: Mapping[str, Any]) -> RunConfig:
    """A RunConfig of exactly these settings, or BadInput that names each one that is wrong."""
    try:
        return RunConfig.model_validate(settings)
    except ValidationError as invalid:
        causes = []
        for error in invalid.errors()[:10]:
            message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
            name = error["loc"][0] if error["loc"] else None
            if name and error["type"] != "value_error" and name not in ("env", "env_options"):
                message += f", not {str(error['input'])[:60]!r}"
            causes.append(f"{name}: {message}." if name else f"{message}.")
        raise BadInput("Bad setting. " + " ".join(causes)) from None
