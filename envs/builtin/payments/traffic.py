"""The payments of a Problem. They do not depend on the agent's decisions."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product
from typing import TypeVar

from envs.builtin.payments.economics import Payment
from envs.builtin.payments.wording import FLAT_FEES, HEALTH, RISK, SIZE
from envs.core import Problem, Split, key_of

_T = TypeVar("_T")

_GOODS: dict[Split, tuple[str, ...]] = {
    "train": ("books", "shoes", "toys", "tea", "tools", "games", "paint", "seeds", "coffee", "lamps", "soap", "hats"),
    "validation": ("pens", "rugs", "cheese", "maps", "socks", "plants", "clocks", "bags"),
    "test": ("cups", "bikes", "candles", "wine", "chairs", "cameras", "flowers", "coats"),
}
_SHARES: tuple[Split, ...] = ("train", "validation", "train", "test", "train")

_BOARDS = tuple(
    tuple(HEALTH[word] for word in board)
    for words in ("up slow down", "up down down", "up slow slow")
    for board in sorted(set(permutations(words.split())))
)
"""Every state of the gateways at level 0. Exactly one is up."""
_FEE_TABLES = tuple(sorted(product(range(1, 7), repeat=3), key=lambda fees: key_of("fees", fees)))

_RISK_WEIGHTS = (45, 35, 20)
_NEXT_HEALTH = {"up": (45, 30, 25), "slow": (15, 40, 45), "down": (10, 20, 70)}
"""The weights of up, slow and down at the next payment, given that some gateway is up."""
_APPROVALS = {"up": (60, 85), "slow": (15, 40), "down": (0, 5)}
_RISKS = {"low": (0, 3), "medium": (15, 45), "high": (80, 99)}
_DOLLARS = ((10, 30), (30, 400))


def payments(problem: Problem) -> Iterator[Payment]:
    """An endless stream, so an episode of any length starts the same way."""
    rng = problem.rng("traffic")
    return _snapshots(problem.split, rng) if problem.level == 0 else _day(problem, rng)


def _share(choices: Sequence[_T], split: Split, turn: int = 0) -> list[_T]:
    return [choice for index, choice in enumerate(choices) if _SHARES[(index + turn) % len(_SHARES)] == split]


def _order(split: Split, rng: random.Random, approvals: tuple[int, ...] = ()) -> tuple[Payment, str]:
    """A payment in the words of level 0, and the word for its risk."""
    risk = rng.choices(list(RISK), _RISK_WEIGHTS)[0]
    goods, dollars = rng.choice(_GOODS[split]), rng.choice(list(SIZE.values()))
    return Payment(goods, dollars, RISK[risk], rng.random() < 0.5, rng.random() < 0.5, approvals, FLAT_FEES), risk


def _snapshots(split: Split, rng: random.Random) -> Iterator[Payment]:
    """Each pairing of an order with a state of the gateways belongs to one split, whatever the goods and loyalty."""
    orders = list(product(RISK.values(), SIZE.values(), (False, True)))
    while True:
        order, _ = _order(split, rng)
        turn = orders.index((order.risk, order.dollars, order.patient))
        yield replace(order, approvals=rng.choice(_share(_BOARDS, split, turn)))


def _day(problem: Problem, rng: random.Random) -> Iterator[Payment]:
    """One shop's traffic, under a table of fees that belongs to one split, while gateways degrade and recover."""
    fees = rng.choice(_share(_FEE_TABLES, problem.split))
    health = rng.choices(list(HEALTH), k=3)
    while True:
        health = _drift(health, rng)
        order, risk = _order(problem.split, rng, tuple(HEALTH[word] for word in health))
        order = replace(order, dollars=rng.randint(*rng.choice(_DOLLARS)), fees=fees)
        if problem.level == 2:
            approvals = tuple(rng.randint(*_APPROVALS[word]) for word in health)
            order = replace(order, risk=rng.randint(*_RISKS[risk]), approvals=approvals)
        yield order


def _drift(health: list[str], rng: random.Random) -> list[str]:
    while True:
        drifted = [rng.choices(list(HEALTH), _NEXT_HEALTH[word])[0] for word in health]
        if "up" in drifted:
            return drifted
