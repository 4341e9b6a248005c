"""Work shared between the processes of one run. With a single process, every call here is the identity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from envs.errors import GymdeckError
from training.policy.loading import pick_device
from training.runs import Stopped

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Ranks:
    def __init__(self) -> None:
        state = PartialState(cpu=pick_device().type == "cpu")
        self.index: int = state.process_index
        self.count: int = state.num_processes

    def share(self, items: Sequence[_Item]) -> Sequence[_Item]:
        """The contiguous slice of `items` that belongs to this rank."""
        return items[self.index * len(items) // self.count : (self.index + 1) * len(items) // self.count]

    def each(self, work: Callable[[], _Result]) -> list[_Result]:
        """Every rank's result. A stop or a known failure on one is raised on all, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        outcome: _Result | Exception
        try:
            outcome = work()
        except (GymdeckError, Stopped) as error:
            outcome = error
        outcomes = gather_object([outcome])
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def map(self, work: Callable[[Sequence[_Item]], Sequence[_Result]], items: Sequence[_Item]) -> list[_Result]:
        """`work` on each rank's share of `items`, joined in order."""
        return [result for results in self.each(lambda: work(self.share(items))) for result in results]

    def first(self, work: Callable[[], _Result]) -> _Result:
        """`work` on rank 0 alone, and its result on all."""
        return self.each(lambda: [work()] if self.index == 0 else [])[0][0]

    def average_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        """Call once a step on every rank. DDP's own sync expects one backward pass, and ours has one for each pack."""
        if self.count > 1:
            grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
            for pending in [torch.distributed.all_reduce(grad.div_(self.count), async_op=True) for grad in grads]:
                pending.wait()
