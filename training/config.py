"""RunConfig: the one model behind the form, the flags, config files and the saved run.

The defaults here are those of no preset in particular. `training.presets` lays a preset over them.
"""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from envs import registry
from envs.attempt import MAX_OBSERVATION_CHARS

Precision = Literal["auto", "float32", "bf16", "fp16"]
WarmStartSource = Literal["auto", "expert", "explore", "borrow", "adapter", "sft", "dpo"]


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class RunConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    env: str = _setting(registry.DEFAULT, "A built-in environment's name, a server's URL, or file.py:Class")
    env_options: dict[str, Any] = _setting({}, "The environment's own options")
    model: str = _setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A Hub id or a folder")
    preset: Literal["quick", "gpu"] = _setting("quick", "Fills every setting that is not given")
    seed: int = _setting(0, "Keys every random draw", ge=0, lt=2**32)

    steps: int = _setting(100, "GRPO steps", ge=0, le=1_000_000)
    groups: int = _setting(2, "Problems a step", ge=1, le=4096)
    group_size: int = _setting(8, "Episodes a problem. GRPO compares them, so it needs at least 2", ge=2, le=1024)
    learning_rate: float = _setting(1e-4, "GRPO's peak learning rate", gt=0, le=1)
    lr_schedule: Literal["constant", "linear", "cosine"] = _setting("linear", "How that rate decays")
    beta: float = _setting(0.0, "Weight of the KL term, measured from the warm-started model", ge=0)
    epsilon: float = _setting(0.2, "Clipping range of the probability ratio", gt=0)
    iterations: int = _setting(1, "Updates from each batch of episodes. Clipping acts from the second", ge=1, le=16)
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo"] = _setting("dapo", "TRL's loss type")
    scale_rewards: Literal["group", "batch", "none"] = _setting("group", "Which spread divides the advantages")
    max_grad_norm: float = _setting(1.0, "Gradients are clipped to this norm", gt=0)

    task: str | None = _setting(None, "One task only. Default: all")
    levels: tuple[int, ...] | None = _setting(None, "Levels to train and test on. Default: the preset's choice")
    curriculum: Literal["adaptive", "fixed", "schedule"] = _setting("adaptive", "How each group's level is drawn")
    curriculum_mix: tuple[float, float, float] = _setting(
        (0.20, 0.65, 0.15), "adaptive: chances of the level below, the current one and the one above"
    )
    curriculum_alpha: float = _setting(0.1, "adaptive: weight of a group in the success average", gt=0, le=1)
    curriculum_wait: int = _setting(50, "adaptive: groups between changes of level", ge=1)
    promote_at: float = _setting(0.70, "adaptive: success average that moves up a level", ge=0, le=1)
    demote_at: float = _setting(0.35, "adaptive: success average that moves down a level", ge=0, le=1)
    unlock_steps: tuple[int, ...] = _setting((), "schedule: the step at which each level after the first unlocks")
    flat_retries: int = _setting(0, "Groups with equal rewards to replace with fresh ones, at most, a step", ge=0)

    temperature: float = _setting(1.0, "Sampling temperature, in training and evaluation", gt=0, le=10)
    max_turns: int | None = _setting(None, "Turns an episode. Default: the environment's", ge=1, le=10_000)
    max_new_tokens: int | None = _setting(None, "Tokens a reply. Default: the environment's", ge=1, le=131_072)
    max_context: int = _setting(4096, "Tokens an episode; it ends when another reply would not fit", ge=64)
    max_observation_chars: int = _setting(MAX_OBSERVATION_CHARS, "Longer observations lose their middle", ge=40)
    thinking: bool = _setting(False, "Let a model that has a thinking mode use it")
    grammar: bool = _setting(True, "Decode under the action's JSON schema, where there is one")

    warm_start: WarmStartSource = _setting("auto", "Where the warm start's examples come from")
    warm_start_from: str | None = _setting(None, "borrow: a built-in's name. adapter: a run. sft, dpo: a JSONL file")
    warm_start_steps: int = _setting(40, "Supervised steps before GRPO. 0: no warm start", ge=0, le=1_000_000)
    warm_start_batch: int = _setting(8, "Examples a supervised step", ge=1, le=4096)
    warm_start_learning_rate: float = _setting(1e-3, "The warm start's peak learning rate", gt=0, le=1)

    eval_episodes: int = _setting(64, "Test problems an agent. 0: no evaluation", ge=0, le=100_000)
    eval_greedy: bool = _setting(False, "Evaluate with greedy decoding, not at the training temperature")
    save_every: int = _setting(10, "Steps between checkpoints", ge=1)
    keep_checkpoints: int = _setting(2, "Older checkpoints are deleted", ge=1)

    lora_rank: int = _setting(16, "LoRA rank", ge=1, le=1024)
    lora_alpha: int = _setting(32, "LoRA alpha", ge=1)
    lora_targets: tuple[str, ...] = _setting(("all-linear",), "Names of the layers that get an adapter", min_length=1)
    full_finetune: bool = _setting(False, "Train every weight, with no adapter")
    precision: Precision = _setting("auto", "auto: float32 on a CPU, bf16 from compute capability 8, else fp16")
    load_in_4bit: bool = _setting(False, "Keep the base weights in 4 bits")
    activation_checkpointing: bool | None = _setting(None, "Trade time for memory. Default: when memory is tight")
    engine: Literal["tree", "plain"] = _setting("tree", "tree computes shared tokens once; plain is the reference")
    drafts: bool = _setting(True, "tree: compute guessed tokens early. The distribution is unchanged")
    token_budget: int = _setting(1024, "Tokens in one forward pass, which sets the memory used", ge=16)
    processes: int = _setting(1, "Processes to train with, one a device", ge=1, le=64)

    report_to: tuple[str, ...] = _setting((), "Trackers, such as wandb or tensorboard")
    wandb_project: str | None = _setting(None, "Weights & Biases project")
    wandb_run_name: str | None = _setting(None, "Weights & Biases run name")
    push_to: str | None = _setting(None, "Hub repository to push to when the run finishes")
    push_public: bool = _setting(False, "Make that repository public")
