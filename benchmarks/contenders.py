"""The trainers that `benchmarks.speed` times. Each runs here, in a process of its own, and prints one line of JSON."""

from __future__ import annotations

import json
import random
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import training.policy  # noqa: F401 - it keeps TRL and PEFT from fetching kernels, so it comes before them

# isort: split
import psutil
import torch
from datasets import Dataset
from transformers import PrinterCallback, StoppingCriteria, StoppingCriteriaList, TrainerCallback
from trl import GRPOTrainer

import envs
from envs import registry
from envs.actions import Action, ActionFormat
from envs.core import Environment, Episode, Problem, Reply, Session, Step, key_of
from envs.tokens import Choice, Tokens
from training import pipeline, rollout
from training.arena import Arena, Learner
from training.config import RunConfig
from training.config.presets import make_config
from training.config.resolve import resolve
from training.policy import loading
from training.policy.agent import ModelAgent
from training.policy.engine import Engine
from training.policy.tree import products
from training.policy.tree.decoder import Decoder
from training.rl import trainer
from training.rl.trl_bridge import Rollout, trl_rows
from training.rollout.curriculum import Curriculum
from training.rollout.groups import comparable_rewards
from training.runs import Run, RunWriter, create

_MICRO_BATCHES = (1, 2, 4, 8, 16)


class _Prose(ActionFormat):
    def describe(self) -> str:
        return ""

    def parse(self, reply: str) -> Action:
        return reply

    def render(self, action: Action) -> str:
        return str(action)

    def complete(self, reply: str) -> bool:
        return False


class _Stories(Environment):
    """The worst case for a tree: next to no prompt, and long replies that all differ. No group is flat."""

    name, instructions, action_format = "stories", "Write at length.", _Prose()

    def open(self, problem: Problem) -> Session:
        return _Story(problem)


class _Story(Session):
    def __init__(self, problem: Problem) -> None:
        self.start = Step(f"Tell a long story about {problem.seed % 100} animals.")

    def step(self, action: Action) -> Step:
        return Step("", random.Random(key_of(action)).random(), True)


@dataclass
class _Meter:
    """Counts the tokens that go forward and backward through the model, and those that the episodes hold."""

    forward: int = 0
    backward: int = 0
    held: int = 0
    unique: int = 0
    memory: list[int] = field(default_factory=list)

    def count_pass(self, module: Any, inputs: Any) -> None:
        self.forward += inputs[0].numel()
        self.backward += inputs[0].numel() * torch.is_grad_enabled()

    def count_episodes(self, episodes: Sequence[Episode]) -> None:
        nodes: dict[tuple[int, int], int] = {}
        for episode in episodes:
            node = -1
            for token in _tokens(episode).ids:
                node = nodes.setdefault((node, token), len(nodes))
                self.held += 1
        self.unique += len(nodes)
        self.memory.append(psutil.Process().memory_info().rss)


def _tokens(episode: Episode) -> Tokens:
    tokens = episode.turns[-1].reply.tokens
    assert tokens is not None
    return tokens


class _Generate:
    """One batched `generate` a turn, over the episodes that are still going, with the tree's stop rule."""

    def __init__(self, policy: loading.Policy, env: Environment, max_new_tokens: int | None) -> None:
        self._model, self._chat, self._env, self._limit = policy.model, policy.chat(), env, max_new_tokens
        self.seconds = 0.0

    def reply(self, episodes: Sequence[Episode]) -> list[Reply | None]:
        started, chat, env = time.perf_counter(), self._chat, self._env
        contexts = [
            replace(_tokens(episode), ids=chat.extend(_tokens(episode).ids, episode.last.observation))
            if episode.turns
            else Tokens(chat.opening(env.prompt, episode.start.observation))
            for episode in episodes
        ]
        width, device = max(len(context.ids) for context in contexts), self._model.device
        ends: dict[int, int] = {}

        class Complete(StoppingCriteria):
            def __call__(self, input_ids: Any, scores: Any, **more: Any) -> Any:
                for row, ids in enumerate(input_ids[:, width:].tolist()):
                    if row not in ends and (ids[-1] in chat.stop_ids or env.action_format.complete(chat.decode(ids))):
                        ends[row] = len(ids)
                return torch.tensor([row in ends for row in range(len(contexts))], device=device)

        ids = [[chat.end_of_turn] * (width - len(context.ids)) + list(context.ids) for context in contexts]
        mask = [[0] * (width - len(context.ids)) + [1] * len(context.ids) for context in contexts]
        self._model.eval()
        written = self._model.generate(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=self._limit,
            do_sample=True,
            top_k=0,
            pad_token_id=chat.end_of_turn,
            stopping_criteria=StoppingCriteriaList([Complete()]),
            use_cache=True,
        )
        self._model.train()
        replies: list[Reply | None] = []
        for row, context in enumerate(contexts):
            new = tuple(written[row, width:].tolist()[: ends.get(row)])
            chosen = tuple(Choice(len(context.ids) + offset) for offset in range(len(new)))
            replies.append(
                Reply(chat.decode(new), row not in ends, Tokens(context.ids + new, context.choices + chosen))
            )
        self.seconds += time.perf_counter() - started
        return replies


@dataclass(frozen=True)
class Setup:
    config: RunConfig
    policy: loading.Policy
    env: Environment
    folder: Path


def stock(
    setup: Setup,
    micro_batch: int,
    *,
    meter: _Meter | None = None,
    rollouts: list[Rollout] | None = None,
    agent: ModelAgent | None = None,
    is_over: Callable[[list[dict[str, Any]]], bool] = lambda rows: False,
) -> list[dict[str, Any]]:
    """Unchanged GRPOTrainer, and a row for each of its steps. Given `rollouts`, it takes one step on those."""
    config, policy, env = setup.config, setup.policy, setup.env
    player, curriculum = agent or _Generate(policy, env, config.max_new_tokens), Curriculum(env, config)
    rows: list[dict[str, Any]] = []

    def play(prompts: list[str], running: GRPOTrainer) -> dict[str, Any]:
        if rollouts:
            return trl_rows(rollouts, policy.chat().end_of_turn)
        started, player.seconds = time.perf_counter(), 0.0
        with torch.no_grad():
            episodes = rollout.play(env, player, _entries(config, curriculum, len(rows)), max_turns=config.max_turns)
        waited = time.perf_counter() - started - player.seconds
        size = config.group_size
        groups = [comparable_rewards(episodes[start : start + size]) for start in range(0, len(episodes), size)]
        flat = [len(set(rewards)) < 2 for rewards in groups]
        rows[-1] |= {"sampling_seconds": player.seconds, "env_seconds": waited, "flat_groups": sum(flat) / len(flat)}
        rows[-1]["reward"] = fmean(episode.reward or 0.0 for episode in episodes)
        if meter:
            meter.count_episodes(episodes)
        ranked = map(Rollout, map(_tokens, episodes), (reward for rewards in groups for reward in rewards))
        return trl_rows(list(ranked), policy.chat().end_of_turn)

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **more: Any) -> None:
            rows.append({"began": time.perf_counter()})

        def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            rows[-1]["seconds"] = time.perf_counter() - rows[-1]["began"]
            control.should_training_stop |= is_over(rows)

    arguments = replace(
        trainer.grpo_arguments(config, policy, setup.folder / "checkpoints"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.groups * config.group_size // micro_batch,
        steps_per_generation=None,
        generation_batch_size=None,
        max_steps=1 if rollouts else config.steps,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=2,
    )
    running = GRPOTrainer(
        policy.model,
        reward_funcs=lambda reward, **columns: reward,
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": [""] * config.groups}),
        processing_class=policy.tokenizer,
        rollout_func=play,
        callbacks=[Clock()],
    )
    running.remove_callback(PrinterCallback)
    running.train()
    return rows


def _entries(config: RunConfig, curriculum: Curriculum, step: int) -> list[tuple[Problem, int]]:
    members = range(config.group_size)
    draws = [(slot, member) for slot in range(config.groups) for member in members]
    return [(curriculum.draw(step, slot), key_of(config.seed, step, slot, member)) for slot, member in draws]


def tune(setup: Setup) -> dict[int, float]:
    """Seconds for stock TRL's update on one step's episodes, at each micro-batch until it is clearly getting slower."""
    config, env = setup.config, setup.env
    agent = ModelAgent(Engine(setup.policy, merge=False), config, env.prompt, env.action_format)
    episodes = rollout.play(env, agent, _entries(config, Curriculum(env, config), 1), max_turns=config.max_turns)
    rollouts = [Rollout(_tokens(episode), episode.reward) for episode in episodes]
    seconds: dict[int, float] = {}
    for size in _MICRO_BATCHES:
        seconds[size] = stock(setup, size, rollouts=rollouts)[0]["seconds"]
        if seconds[size] > 1.15 * min(seconds.values()):
            break
    return seconds


def tree(config: RunConfig, weights: str | None, meter: _Meter, skips_flat: bool, folder: Path) -> tuple[Run, Any]:
    """A real run, of which the GRPO phase starts from `weights` and is counted. Also returns its model."""
    played: list[Episode] = []
    models = []
    real_train, real_play, real_update, real_backward = (
        pipeline.reinforce,
        Arena.play,
        Engine.backward,
        Decoder.backward,
    )

    def play(arena: Arena, *args: Any, **more: Any) -> list[Episode]:
        played[:] = real_play(arena, *args, **more)
        meter.count_episodes(played)
        return list(played)

    def update_flat_groups_too(engine: Engine, rows: Any, factors: Any, temperature: float = 1.0) -> Any:
        flat = [_tokens(episode) for episode in played if not any(_tokens(episode) is row for row in rows)]
        zeros = [torch.zeros(len(row.choices)) for row in flat]
        return real_update(engine, [*rows, *flat], [*factors, *zeros], temperature)

    def backward(decoder: Decoder, runs: Any, *args: Any) -> None:
        meter.backward += sum(map(len, runs))
        real_backward(decoder, runs, *args)

    def train(learner: Learner, *args: Any) -> Any:
        models.append(learner.engine.policy.model)
        if weights:
            learner.take_weights(Path(weights))
        models[0].get_input_embeddings().register_forward_pre_hook(meter.count_pass)
        with (
            mock.patch.object(Arena, "play", play),
            mock.patch.object(Decoder, "backward", backward),
            mock.patch.object(Engine, "backward", real_update if skips_flat else update_flat_groups_too),
        ):
            return real_train(learner, *args)

    with mock.patch.object(pipeline, "reinforce", train):
        return _run(config, folder), models[0]


def _run(config: RunConfig, folder: Path) -> Run:
    path = create(config, folder / "run").path
    pipeline.run(RunWriter(path))
    return Run(path)


def matmul_rate(device: torch.device) -> float:
    """The best of several large float32 products, by any library, in operations a second."""
    matrix, best = torch.randn(2048, 2048, device=device).half().float(), 0.0
    ways: list[products.Product] = [partial(products.linear, packed=matrix)]
    if device.type == "cpu":
        ways.append(partial(products.linear, packed=products.pack(matrix)))
        ways += [products.by_half(matrix)] if products.fits_half(matrix) else []
    for multiply in 6 * ways:
        started = time.perf_counter()
        multiply(matrix)[0, 0].item()
        best = max(best, 2 * 2048**3 / (time.perf_counter() - started))
    return best


def contend(
    name: str, settings: dict[str, Any], weights: str | None, micro_batch: int, folder: Path, release: str | None = None
) -> dict[str, Any]:
    """With `release`, the folder of an unpacked release, sysadmin is that release's, so both play alike."""
    registry.BUILT_IN[_Stories.name] = f"{__name__}:{_Stories.__name__}"
    if release:
        envs.__path__.append(str(Path(release, "envs")))
        registry.BUILT_IN["sysadmin"] = "envs.sysadmin:Sysadmin"
    if name == "warm start":
        shutil.copytree(_run(make_config(settings | {"steps": 0}), folder).path / "adapter", str(weights))
        return {}
    as_stock = {"credit": "episode", "scale_rewards": "group", "exploration": 0}
    config, meter = make_config(settings | as_stock | {"warm_start": "auto", "warm_start_steps": 0}), _Meter()
    if name in ("stock", "tune"):
        with closing(registry.load(config.env)) as env:
            policy = loading.for_training(loading.load(config.model), config)
            if weights:
                policy.take_weights(Path(weights))
            setup, model = Setup(resolve(config, env), policy, env, folder), policy.model
            if name == "tune":
                return {"seconds": tune(setup)}
            model.get_input_embeddings().register_forward_pre_hook(meter.count_pass)
            steps = stock(setup, micro_batch, meter=meter)
    else:
        run, model = tree(config, weights, meter, "flat" not in name, folder)
        steps = [row.model_dump() for row in run.steps()]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = sum(weight.numel() for key, weight in model.get_decoder().layers.named_parameters() if "lora_" not in key)
    return {
        "steps": steps,
        "peak_memory": torch.cuda.max_memory_allocated() if model.device.type == "cuda" else peak,
        "memory": meter.memory,
        "unique_share": meter.unique / meter.held,
        # Frozen weights have no gradient of their own, so a backward pass costs one more forward pass and not two.
        "operations": 2 * size * (meter.forward + meter.backward),
        "matmul_rate": matmul_rate(model.device),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(contend(**json.loads(sys.argv[1]), folder=Path(scratch))))
