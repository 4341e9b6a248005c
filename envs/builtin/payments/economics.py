"""What a decision earns. Money is counted in margins: an honest sale is worth 1, whatever its size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

MARGIN = 0.4
"""The share of an order's price that is profit."""
DISPUTE_DOLLARS = 2.0
WAITS = {True: 0.95, False: 0.25}
"""The chance that a customer sits through a retry, by patience. The others leave for good."""
CUSTOMER_WORTH = {True: 1.0, False: 0.75}
"""The future sales that go with a lost customer, by loyalty."""


class Screen(NamedTuple):
    """One `fraud_decision`."""

    name: str
    passes_honest: float
    passes_fraud: float
    dollars: float


SCREENS = (
    Screen("allow", 1.0, 1.0, 0.0),
    Screen("block", 0.0, 0.0, 0.0),
    Screen("challenge", 0.6, 0.15, 0.0),
    Screen("review", 0.8, 0.1, 2.0),
)
OFFENDED = 0.15
"""The chance that an honest customer who is turned away never comes back."""


class Decision(NamedTuple):
    gateway: int
    fraud_decision: int
    retry_strategy: int


DECISIONS = tuple(Decision(*choice) for choice in product(range(3), range(len(SCREENS)), range(2)))


@dataclass(frozen=True)
class Payment:
    """All that bears on one decision. An observation tells exactly this."""

    goods: str
    dollars: int
    risk: int
    """The chance of fraud, in percent, as are `approvals` and `fees`."""
    patient: bool
    loyal: bool
    approvals: tuple[int, ...]
    fees: tuple[int, ...]

    @property
    def chargeback(self) -> float:
        """A disputed payment is refunded in full, with a fee on top."""
        return (self.dollars + DISPUTE_DOLLARS) / (MARGIN * self.dollars)


class Outcome(NamedTuple):
    """For each event, 0 or 1 when outcomes are drawn, and its probability when they are expected."""

    screened_in: float
    paid: float
    fraud_paid: float
    lost: float


Chance = Callable[[str, float], float]
"""Takes an event's name and probability, and returns a draw of 0 or 1, or the probability itself."""


def on_average(event: str, probability: float) -> float:
    return probability


def outcome(payment: Payment, decision: Decision, chance: Chance = on_average) -> Outcome:
    """The events are independent and none multiplies itself, so one formula gives both a draw and the exact mean."""
    screen, approval = SCREENS[decision.fraud_decision], payment.approvals[decision.gateway] / 100
    fraud = chance("fraud", payment.risk / 100)
    honest_in = (1 - fraud) * chance("screen", screen.passes_honest)
    fraud_in = fraud * chance("screen", screen.passes_fraud)
    first, second = chance("first try", approval), chance("second try", approval)
    retried = (1 - first) * decision.retry_strategy
    waits = chance("waits", WAITS[payment.patient])
    fraud_paid = fraud_in * (first + retried * second)
    return Outcome(
        screened_in=honest_in + fraud_in,
        paid=honest_in * (first + retried * waits * second) + fraud_paid,
        fraud_paid=fraud_paid,
        lost=(1 - fraud - honest_in) * chance("offended", OFFENDED) + honest_in * retried * (1 - waits),
    )


def takings(payment: Payment, decision: Decision, result: Outcome) -> dict[str, float]:
    """The reward parts that are known at once. A fraud looks like a sale until its chargeback."""
    return {
        "sales": result.paid,
        "fees": -result.paid * payment.fees[decision.gateway] / 100 / MARGIN,
        "screening": -SCREENS[decision.fraud_decision].dollars / (MARGIN * payment.dollars),
        "lost_customers": -result.lost * CUSTOMER_WORTH[payment.loyal],
    }


def expected_profit(payment: Payment, decision: Decision) -> float:
    mean = outcome(payment, decision)
    return sum(takings(payment, decision, mean).values()) - mean.fraud_paid * payment.chargeback


def best_decision(payment: Payment) -> Decision:
    """Ties, as among blocks, go to the gateway and retry that suit the payment, so that demonstrations agree."""

    def merit(decision: Decision) -> tuple[float, int, bool]:
        profit = round(expected_profit(payment, decision), 9)
        return profit, payment.approvals[decision.gateway], decision.retry_strategy == payment.patient

    return max(DECISIONS, key=merit)
