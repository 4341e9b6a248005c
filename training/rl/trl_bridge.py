"""GRPOTrainer, with its tokens scored by our engine. The only file that touches TRL's private names.

The loss, the optimiser, checkpoints and logging are TRL's, and the advantages are ours. A step is one micro-batch. TRL
is handed log-probabilities as leaves (the sampler's own, which saves a forward pass), its loss gives their gradients,
and those are backpropagated pack by pack. Calling its loss once a pack instead would change some losses' normalisers,
and hang ranks that have unequal numbers of packs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from envs.tokens import Tokens
from training.policy.engine import Engine, Review
from training.policy.loading import Policy
from training.workers.ranks import Ranks

FIRST_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Rollout:
    """One episode as the trainer sees it. Those of a group come together."""

    tokens: Tokens
    reward: float | None
    advantages: Sequence[float] = ()
    """For each choice of each row."""
    earlier: tuple[Tokens, ...] = ()
    """Where the episode outgrew its window, the sequences before `tokens`."""

    @property
    def rows(self) -> tuple[Tokens, ...]:
        return *self.earlier, self.tokens

    @property
    def columns(self) -> list[int]:
        """Where each choice stands in the completion that TRL is given, which starts with the earlier rows' choices."""
        offset = sum(len(row.choices) for row in self.earlier)
        start = _prompt_length(self.tokens)
        return [*range(offset), *(offset + choice.position - start for choice in self.tokens.choices)]


def _reward(reward: list[float | None], **columns: Any) -> list[float | None]:
    return reward


def _prompt_length(tokens: Tokens) -> int:
    return tokens.choices[0].position if tokens.choices else len(tokens.ids)


def trl_rows(rollouts: list[Rollout], end_of_turn: int) -> dict[str, Any]:
    """Rollouts in the form that GRPOTrainer asks of a `rollout_func`."""
    rows: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "reward": [], "logprobs": None}
    for rollout in rollouts:
        ids, start = rollout.tokens.ids, _prompt_length(rollout.tokens)
        # A reply stopped at its closing tag has no end of turn, and TRL would count it as cut off.
        closing = [] if ids[start:][-1:] == (end_of_turn,) else [end_of_turn]
        earlier = [row.ids[choice.position] for row in rollout.earlier for choice in row.choices]
        completion, chosen = [*earlier, *ids[start:], *closing], set(rollout.columns)
        rows["prompt_ids"].append(list(ids[:start]))
        rows["completion_ids"].append(completion)
        rows["env_mask"].append([int(column in chosen) for column in range(len(completion))])
        rows["reward"].append(rollout.reward)
    return rows


class EngineTrainer(GRPOTrainer):
    def __init__(self, engine: Engine, args: GRPOConfig, collect: Callable[[int], list[Rollout]], **more: Any) -> None:
        """`collect` plays this rank's episodes for a step, counted from 1."""
        policy = engine.policy
        self._engine, self._collect, self._ranks = engine, collect, Ranks()
        self._end_of_turn = policy.chat().end_of_turn
        self._rollouts: list[Rollout] = []
        self._order: list[int] = []
        self._reviews: dict[int, Review] = {}
        """For each row of the rollouts, by its `id`."""
        self._leaves: Tensor | None = None
        self._sampled_by_these_weights = False
        self._reference: Engine | None = None
        # `rollout_func` can neither add nor drop rows, so rows are placeholders and problems are drawn inside it.
        assert args.generation_batch_size and args.num_generations
        placeholders = Dataset.from_dict({"prompt": [""] * (args.generation_batch_size // args.num_generations)})
        super().__init__(
            policy.model,
            reward_funcs=_reward,
            args=args,
            train_dataset=placeholders,
            processing_class=policy.tokenizer,
            rollout_func=self._play,
            **more,
        )
        self.aux_loss_enabled = False
        if self.accelerator.scaler is not None:
            # The usual first scale, 65,536, overflows for several steps, and each of those throws a batch away.
            self.accelerator.scaler.load_state_dict(self.accelerator.scaler.state_dict() | {"scale": FIRST_LOSS_SCALE})
        if self.ref_model is not None:  # TRL has loaded the base model again; the reference is where GRPO starts.
            self.ref_model.load_state_dict(policy.model.state_dict())
        if self.beta:
            frozen = policy if self.ref_model is None else Policy(self.ref_model, policy.tokenizer, policy.precision)
            self._reference = Engine(frozen, engine.name, engine.budget)
            self._reference.weights_changed()  # So it reads the adapter at its first score, which is of TRL's "ref".

    def save_now(self) -> None:
        """A checkpoint of the last finished step, after something has interrupted the next."""
        self._save_checkpoint(self.model, None)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write one beside the checkpoints at every save."""

    def _play(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        with self._engine.sampling_for_update():
            self._rollouts = self._collect(self.state.global_step + 1)
        rows = [row for rollout in self._rollouts for row in rollout.rows]
        self._reviews = dict(zip(map(id, rows), self._engine.review(rows, self.temperature), strict=True))
        self._order = list(range(len(self._rollouts)))
        self._sampled_by_these_weights = True
        return trl_rows(self._rollouts, self._end_of_turn)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        advantages = torch.zeros(batch["completion_ids"].shape)
        for own, rollout in zip(advantages, self._rollouts, strict=True):
            own[rollout.columns] = torch.tensor(rollout.advantages, dtype=own.dtype)
        # TRL shuffles the rows, and these numbers with them.
        return {**batch, "advantages": advantages.to(batch["advantages"].device), "row": torch.arange(len(advantages))}

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._order = inputs["row"].tolist()
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        rollouts = [self._rollouts[index] for index in self._order]
        rows = [row for rollout in rollouts for row in rollout.rows]
        if self._reference and (model is self.ref_model or getattr(self.model, "active_adapter", None) == "ref"):
            scores = self._reference.score(rows, self.temperature)
        elif self._sampled_by_these_weights:
            scores = [self._reviews[id(row)].scores for row in rows]
        else:
            scores = self._engine.score(rows, self.temperature)
        table, remaining = torch.zeros(2, len(rollouts), logits_to_keep), iter(scores)
        for index, rollout in enumerate(rollouts):
            own = [torch.stack([score.logprobs, score.entropies]) for score in islice(remaining, len(rollout.rows))]
            table[:, index, rollout.columns] = torch.cat(own, 1)
        logprobs, entropies = table.to(input_ids.device).unbind()
        self._leaves = logprobs.clone().requires_grad_(torch.is_grad_enabled())
        return self._leaves, entropies, None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        assert self._leaves is not None and self._leaves.grad is not None
        gradients = dict(zip(self._order, self._leaves.grad.cpu(), strict=True))
        rows, weights = list[Tokens](), list[Tensor]()
        for index, rollout in enumerate(self._rollouts):
            # An episode with no advantage and no KL term has no gradient, and costs nothing.
            if (own := gradients[index][rollout.columns]).any():
                rows += rollout.rows
                weights += own.split([len(row.choices) for row in rollout.rows])
        weights = [weight * self._reviews[id(row)].importance for row, weight in zip(rows, weights, strict=True)]
        self._ranks.each(lambda: self._engine.backward(*_merged(rows, weights), self.temperature))
        self._ranks.average_gradients(self._engine.policy.trainable)
        # The optimiser steps next, and nothing is sampled or scored before it does.
        self._engine.weights_changed()
        self._sampled_by_these_weights = False
        return loss


def _merged(rows: Sequence[Tokens], weights: Sequence[Tensor]) -> tuple[list[Tokens], list[Tensor]]:
    """Each distinct row once, with the sum of its weights. With no history, thousands of turns can be a few rows."""
    merged: dict[object, tuple[Tokens, Tensor]] = {}
    for row, weight in zip(rows, weights, strict=True):
        key = row.ids, tuple((choice.position, choice.allowed) for choice in row.choices)
        merged[key] = (merged[key][0], merged[key][1] + weight) if key in merged else (row, weight)
    return [row for row, _ in merged.values()], [weight for _, weight in merged.values()]
