"""GRPOTrainer, with its tokens scored by our engine. The only file that touches TRL's private names.

The loss, the advantages, the optimiser, checkpoints and logging are TRL's. A step is one micro-batch. TRL is handed
log-probabilities as leaves (the sampler's own, which saves a forward pass), its loss gives their gradients, and
those are backpropagated pack by pack. Calling its loss once a pack instead would change some losses' normalisers,
and hang ranks that have unequal numbers of packs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from envs.tokens import Tokens
from training.policy.engine import Engine
from training.policy.loading import Policy
from training.policy.scorers import Scores
from training.workers.ranks import Ranks


@dataclass(frozen=True)
class Rollout:
    """One episode as the trainer sees it. Those of a group come together."""

    tokens: Tokens
    reward: float | None
    flat: bool
    """Its group's rewards are equal. TRL's rounding would give it an advantage of up to 1e-3; it gets none."""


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
        completion = [*ids[start:], *([] if ids[start:][-1:] == (end_of_turn,) else [end_of_turn])]
        chosen = {choice.position - start for choice in rollout.tokens.choices}
        rows["prompt_ids"].append(list(ids[:start]))
        rows["completion_ids"].append(completion)
        rows["env_mask"].append([int(at in chosen) for at in range(len(completion))])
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
        if self.ref_model is not None:  # TRL has loaded the base model again; the reference is where GRPO starts.
            self.ref_model.load_state_dict(policy.model.state_dict())
        if self.beta:
            frozen = policy if self.ref_model is None else Policy(self.ref_model, policy.tokenizer, policy.precision)
            self._reference = Engine(frozen, engine.name, engine.budget, merge=False)

    def save_now(self) -> None:
        """A checkpoint of the last finished step, after something has interrupted the next."""
        self._save_checkpoint(self.model, None)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write one beside the checkpoints at every save."""

    def _play(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        self._rollouts = self._collect(self.state.global_step + 1)
        self._order = list(range(len(self._rollouts)))
        self._sampled_by_these_weights = True
        return trl_rows(self._rollouts, self._end_of_turn)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        flat = torch.tensor([rollout.flat for rollout in self._rollouts], device=batch["advantages"].device)
        # TRL shuffles the rows, and these numbers with them.
        return {**batch, "advantages": batch["advantages"].masked_fill(flat, 0), "row": torch.arange(len(flat))}

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._order = inputs["row"].tolist()
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        rows = [self._rollouts[at].tokens for at in self._order]
        if self._reference and (model is self.ref_model or getattr(self.model, "active_adapter", None) == "ref"):
            scores = self._reference.score(rows, self.temperature)
        elif self._sampled_by_these_weights:
            scores = [_as_sampled(row) for row in rows]
        else:
            scores = self._engine.score(rows, self.temperature)
        table = torch.zeros(2, len(rows), logits_to_keep)
        for at, (row, score) in enumerate(zip(rows, scores, strict=True)):
            table[:, at, _columns(row)] = torch.stack([score.logprobs, score.entropies])
        logprobs, entropies = table.to(input_ids.device).unbind()
        self._leaves = logprobs.clone().requires_grad_(torch.is_grad_enabled())
        return self._leaves, entropies, None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        assert self._leaves is not None and self._leaves.grad is not None
        rows = [self._rollouts[at].tokens for at in self._order]
        weights = [grads[_columns(row)] for row, grads in zip(rows, self._leaves.grad.cpu(), strict=True)]
        # An episode with no advantage and no KL term has no gradient, and costs nothing.
        useful = [at for _, at in sorted((self._order[at], at) for at in range(len(rows)) if weights[at].any())]
        self._ranks.each(
            lambda: self._engine.backward([rows[at] for at in useful], [weights[at] for at in useful], self.temperature)
        )
        self._ranks.average_gradients(self._engine.policy.trainable)
        # The optimiser steps next, and nothing is sampled or scored before it does.
        self._engine.weights_changed()
        self._sampled_by_these_weights = False
        return loss


def _columns(row: Tokens) -> list[int]:
    start = _prompt_length(row)
    return [choice.position - start for choice in row.choices]


def _as_sampled(row: Tokens) -> Scores:
    return Scores(torch.tensor([at.logprob for at in row.choices]), torch.tensor([at.entropy for at in row.choices]))
