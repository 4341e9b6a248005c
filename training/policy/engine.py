"""A sampler and a scorer for one model: the tree where it is exact, else plain."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from envs.core import key_of
from envs.errors import GymdeckError
from envs.tokens import Choice, Tokens
from training.policy.decoding import Cursor, Decoding
from training.policy.loading import DTYPES, Policy
from training.policy.plain.sampler import PlainSampler
from training.policy.plain.scorer import PlainScorer
from training.policy.samplers import Sampler
from training.policy.scorers import Scorer, Scores
from training.policy.tree.decoder import Decoder, Unsupported
from training.policy.tree.lanes import Step, capture_graph
from training.policy.tree.memory import Memory
from training.policy.tree.products import HAS_FAST_BFLOAT16, rounded_operands
from training.policy.tree.sampler import TreeSampler
from training.policy.tree.scorer import TreeScorer

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_SMALLEST_BUDGET = 16
_MOST_IMPORTANCE = 2.0
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which recent cards prefer. It builds a graph for each shape, and prompts come in every length."""


class Review(NamedTuple):
    """What an update needs to know about a sampled episode."""

    scores: Scores
    """The model's own, so that ratios and the KL term compare like with like."""
    importance: Tensor
    """For each choice, a factor for its gradient: the model's probability over the sampler's, truncated."""


class Engine:
    """Whoever changes the model's weights, or which adapter is active, calls `weights_changed`."""

    def __init__(
        self,
        policy: Policy,
        name: str = "tree",
        budget: int = 1024,
        drafts: bool = True,
        checkpointing: bool = False,
        merge: bool = True,
        accelerated: bool | None = None,
    ) -> None:
        """`accelerated` takes a GPU's branches or a CPU's whatever the device is, for tests and benchmarks."""
        self.policy, self.budget = policy, budget
        self.name = "plain"
        self.fallback: str | None = None
        """Why the tree was asked for and not used."""
        self.sampler: Sampler = PlainSampler(policy.model)
        self.scorer: Scorer = PlainScorer(policy.model)
        self.samples_exactly = True
        """False where the sampler's copy of the adapter is rounded, so that its probabilities are not the model's."""
        self.checkpointing = False
        self.may_checkpoint = True
        """Whether an update that runs out of memory may turn activation checkpointing on."""
        self._decoder: Decoder | None = None
        self._keeping = False
        accelerated = policy.device.type != "cpu" if accelerated is None else accelerated
        if name == "tree":
            try:
                decoder = Decoder(policy.model, DTYPES[policy.precision], accelerated, merge, checkpointing)
                self._check(decoder)
            except Unsupported as cause:
                self.fallback = f"The tree engine cannot serve this model exactly: {cause}. Using the plain engine."
                _log.warning(self.fallback)
            else:
                self.name, self._decoder = "tree", decoder
                memory = Memory(decoder)
                self.sampler, self.scorer = TreeSampler(decoder, memory, drafts), TreeScorer(decoder, memory)
                self.samples_exactly = policy.precision == "float32" or policy.autocasts or not decoder.copies
        if checkpointing:
            self._start_checkpointing()

    def weights_changed(self) -> None:
        self.sampler.forget()
        if self._decoder:
            self._decoder.weights_changed()

    def state(self) -> dict[str, Any]:
        """What an exact resume needs beside the weights."""
        return self.sampler.state()

    def restore(self, state: dict[str, Any] | None) -> None:
        """With None, as if nothing had been sampled yet."""
        self.sampler.restore(state)

    def sample(self, cursors: Sequence[Cursor]) -> None:
        """Write every cursor's reply to its end."""
        if cursors:
            self._within_memory(lambda: self.sampler.sample(cursors, self.budget, self._keeping))

    @contextmanager
    def sampling_for_update(self) -> Iterator[None]:
        """What is sampled inside this block goes to `backward` next, which may then skip its forward pass."""
        self.sampler.forget()  # Nodes that an evaluation left have no activations, and a resumed run would lack them.
        self._keeping = True
        try:
            yield
        finally:
            self._keeping = False

    @contextmanager
    def rounding(self) -> Iterator[None]:
        """Inside this block, the layers multiply in bfloat16 on a processor that is faster at that."""
        self._round_products(HAS_FAST_BFLOAT16)
        try:
            yield
        finally:
            self._round_products(False)

    def _round_products(self, rounds: bool) -> None:
        self.sampler.forget()
        if self._decoder:
            self._decoder.round_products(rounds)

    def score(self, rows: Sequence[Tokens], temperature: float = 1.0) -> list[Scores]:
        return self._within_memory(lambda: self.scorer.score(rows, self.budget, temperature))

    def review(self, rows: Sequence[Tokens], temperature: float = 1.0) -> list[Review]:
        """For rows just sampled. They are scored again only if the sampler's copy of the adapter is rounded."""
        sampled = [
            Scores(*torch.tensor([(choice.logprob, choice.entropy) for choice in row.choices]).view(-1, 2).unbind(1))
            for row in rows
        ]
        exact = sampled if self.samples_exactly else self.score(rows, temperature)
        return [
            Review(model, (model.logprobs - copy.logprobs).exp().clamp(max=_MOST_IMPORTANCE))
            for model, copy in zip(exact, sampled, strict=True)
        ]

    def top_states(self, rows: Sequence[Tokens]) -> tuple[Tensor, Tensor] | None:
        """The residual stream entering the last layer's MLP, and the input of that MLP's `down_proj`.

        Each has a row for every choice of every episode, in order, and no gradient. None under the plain engine.
        """
        return self._within_memory(lambda: self.scorer.top_states(rows, self.budget))

    def backward(self, rows: Sequence[Tokens], weights: Sequence[Tensor], temperature: float = 1.0) -> list[Scores]:
        """Set the gradients to those of the weighted sum of the choices' log-probabilities."""

        def attempt() -> list[Scores]:
            for parameter in self.policy.trainable:
                parameter.grad = None
            return self.scorer.score(rows, self.budget, temperature, weights)

        try:
            scores = self._within_memory(attempt, is_update=True)
        finally:
            self.sampler.forget()
        for parameter in self.policy.trainable:
            if parameter.grad is None:  # Adam skips an absent gradient, but decays its averages on a zero one.
                parameter.grad = torch.zeros_like(parameter)
        return scores

    def _start_checkpointing(self) -> None:
        self.checkpointing = True
        if self._decoder:
            self._decoder.checkpointing = True
        else:
            self.policy.model.activation_checkpointing_enable()

    def _within_memory(self, work: Callable[[], _Result], is_update: bool = False) -> _Result:
        rounds = bool(self._decoder and self._decoder.rounds)
        while True:
            try:
                with self.policy.autocast(), sdpa_kernel(_ATTENTION_KERNELS), rounded_operands(rounds):
                    return work()
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
                    raise
            # Out here the exception no longer holds on to the failed attempt's tensors.
            # An episode is never split, so for a long one only checkpointing helps.
            if is_update and self.may_checkpoint and not self.checkpointing:
                self._start_checkpointing()
                _log.warning("Out of memory. Trying again with activation checkpointing.")
            elif self.budget > _SMALLEST_BUDGET:
                self.budget //= 2
                _log.warning("Out of memory. Trying again with a token budget of %d.", self.budget)
            else:
                state = "on" if self.checkpointing else "off"
                raise GymdeckError(
                    f"The GPU ran out of memory on a single episode, with activation_checkpointing {state}. "
                    "Lower max_context, turn on load_in_4bit, or choose a smaller model."
                )
            self.sampler.forget()
            if torch.cuda.is_available():
                torch.cuda.empty_cache()

    def _check(self, decoder: Decoder) -> None:
        """Score a small forked tree both ways. Anything our forward pass does not know about shows as a difference."""
        ids = tuple(key_of("self-check", position) % self.policy.vocab_size for position in range(24))
        choices = tuple(map(Choice, range(1, 16)))
        rows = [Tokens(ids[:16], choices), Tokens(ids[:8] + ids[16:], choices)]
        expected = torch.cat([scores.logprobs for scores in self.score(rows)])
        try:
            with self.policy.autocast(), sdpa_kernel(_ATTENTION_KERNELS):
                found = torch.cat(
                    [scores.logprobs for scores in TreeScorer(decoder, Memory(decoder)).score(rows, 64, 1.0)]
                )
        except (AttributeError, RuntimeError, TypeError):
            raise Unsupported("it is not built like Llama") from None
        # Half precision leaves too much noise to see a small difference, so there only known families are trusted.
        exact = self.policy.precision == "float32" and not self.policy.quantized
        if not exact and self.policy.model.config.model_type not in ("llama", "qwen2", "qwen3", "mistral"):
            raise Unsupported("its architecture cannot be verified in half precision")
        error = (found - expected).abs().mean().item()
        if not error < (2e-4 if exact else 0.5):
            raise Unsupported(f"its log-probabilities differ by {error:.2g}")


def try_graph_capture(engine: Engine, capture: Callable[[Step], Step] | None = None) -> str:
    """Sample with and without CUDA graphs, and say what happened. Raises if they differ. Capture is off afterwards."""
    sampler, policy = engine.sampler, engine.policy
    if not isinstance(sampler, TreeSampler):
        return "Not tried: the plain engine does not use CUDA graphs."
    if capture is None and policy.device.type != "cuda":
        return "Not tried: there is no CUDA device."
    decoding = Decoding(policy.chat(), lambda text: False)
    contexts = [
        tuple(key_of("graphs", reply, depth) % policy.vocab_size for depth in range(116)) for reply in range(24)
    ]
    shapes = 0

    def counting(step: Step) -> Step:
        nonlocal shapes
        shapes += 1
        return (capture or capture_graph)(step)

    def choices(recorder: Callable[[Step], Step] | None) -> list[tuple[int, float]]:
        # The replies end one by one and outgrow the narrowest lane, so that several shapes are met.
        cursors = [Cursor(decoding, Tokens(ids), key, 2 + key) for key, ids in enumerate(contexts)]
        engine.restore(None)
        sampler.capture = recorder
        engine.sample(cursors)
        replies = [tokens for cursor in cursors if (tokens := cursor.reply().tokens)]
        return [(row.ids[choice.position], choice.logprob) for row in replies for choice in row.choices]

    state = engine.state()
    try:
        eager, replayed = choices(None), choices(counting)
    finally:
        sampler.capture = None
        engine.restore(state)
    if not shapes or [token for token, _ in eager] != [token for token, _ in replayed]:
        raise GymdeckError("Replayed CUDA graphs sampled other tokens than the same steps run directly.")
    error = max(abs(direct - graph) for (_, direct), (_, graph) in zip(eager, replayed, strict=True))
    if error > 1e-3:
        raise GymdeckError(f"Replayed CUDA graphs gave log-probabilities that are off by {error:.2g}.")
    return f"Captured {shapes} shapes, and their log-probabilities equal those of direct steps within {error:.1g}."
