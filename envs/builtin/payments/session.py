"""One episode of payments, with its rewards and pending chargebacks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import islice

from envs.actions import Action, JsonAction
from envs.builtin.payments import economics, traffic, wording
from envs.builtin.payments.economics import SCREENS, Decision, Outcome, expected_profit
from envs.core import Problem, Session, Step, key_of
from envs.errors import InvalidAction

TOLERANCE = 0.03
"""`fixed` allows this much expected profit to be given up, on average, at each decision."""
_DISPUTE_DELAYS = (2, 3, 4, 5)

ACTION = JsonAction(
    {
        "type": "object",
        "properties": {
            "gateway": {"type": "integer", "enum": [0, 1, 2]},
            "fraud_decision": {
                "type": "integer",
                "enum": list(range(len(SCREENS))),
                "description": ", ".join(f"{number} {screen.name}" for number, screen in enumerate(SCREENS)),
            },
            "retry_strategy": {"type": "integer", "enum": [0, 1], "description": "1 tries a failed payment again"},
        },
        "required": list(Decision._fields),
        "additionalProperties": False,
    },
    hint="gateway (0, 1, 2), fraud_decision (0 allow, 1 block, 2 challenge, 3 review), retry_strategy (0 no, 1 yes).",
)


@dataclass(frozen=True)
class _Exposure:
    """A payment that went through and can still be disputed."""

    due: int
    reserve: float
    chargeback: float


@dataclass(frozen=True)
class _Books:
    decided: int = 0
    regret: float = 0.0
    chargebacks: float = 0.0
    lost: float = 0.0
    exposures: tuple[_Exposure, ...] = ()

    def measures(self) -> dict[str, float]:
        return {"regret": self.regret, "chargebacks": self.chargebacks, "lost_customers": self.lost}


class PaymentsSession(Session):
    def __init__(self, problem: Problem, decisions: int, drawn: bool) -> None:
        self._level, self._drawn = problem.level, drawn
        self._luck = problem.rng("luck").getrandbits(63)
        self._payments = list(islice(traffic.payments(problem), decisions))
        self._books = _Books()
        first = self._payments[0]
        self.start = Step(
            wording.describe(first, self._level),
            fixed=False,
            measures=self._books.measures(),
            fields=wording.fields(first, self._level),
        )

    def step(self, action: Action) -> Step:
        step, self._books = self._play(action)
        return step

    def simulate(self, action: Action) -> float:
        return self._play(action)[0].reward

    def _play(self, action: Action) -> tuple[Step, _Books]:
        """Changes nothing, which is what makes `simulate` equal to `step`."""
        books = self._books
        if books.decided == len(self._payments):
            raise InvalidAction("The episode is over. Reset to start another.")
        decision = Decision(**{name: int(value) for name, value in ACTION.validate(action).items()})
        payment = self._payments[books.decided]
        best = max(expected_profit(payment, other) for other in economics.DECISIONS)
        books = replace(
            books, decided=books.decided + 1, regret=books.regret + best - expected_profit(payment, decision)
        )
        parts, news, books = (self._draw if self._drawn else self._average)(decision, books)
        parts = {name: round(value, 6) + 0.0 for name, value in parts.items()}
        step = Step(news, sum(parts.values()), fixed=False, parts=parts, measures=books.measures())
        if books.decided == len(self._payments):
            fixed = books.regret <= TOLERANCE * books.decided
            reason = "fixed" if fixed else "settled"
            return replace(step, done=True, fixed=fixed, reason=reason, fields={"result": news}), books
        following = self._payments[books.decided]
        observation = f"{news}\n{wording.describe(following, self._level)}"
        fields = {"result": news, **wording.fields(following, self._level)}
        return replace(step, observation=observation, fields=fields), books

    def _average(self, decision: Decision, books: _Books) -> tuple[dict[str, float], str, _Books]:
        payment = self._payments[self._books.decided]
        mean = economics.outcome(payment, decision)
        parts = {**economics.takings(payment, decision, mean), "chargebacks": -mean.fraud_paid * payment.chargeback}
        books = replace(books, chargebacks=books.chargebacks + mean.fraud_paid, lost=books.lost + mean.lost)
        return parts, f"Expected profit: {sum(parts.values()):+.2f}.", books

    def _draw(self, decision: Decision, books: _Books) -> tuple[dict[str, float], str, _Books]:
        index = self._books.decided
        payment = self._payments[index]
        result = economics.outcome(payment, decision, self._chance)
        exposures, reserve = books.exposures, 0.0
        if result.paid:
            # Without a reserve, letting fraud through would be the best move to anyone who scores a single step.
            mean = economics.outcome(payment, decision)
            reserve = mean.fraud_paid / mean.paid * payment.chargeback
            delay = _DISPUTE_DELAYS[key_of(self._luck, index, "delay") % len(_DISPUTE_DELAYS)]
            exposures += (_Exposure(index + delay, reserve, result.fraud_paid * payment.chargeback),)
        last = books.decided == len(self._payments)
        settled = [exposure for exposure in exposures if last or exposure.due <= index]
        disputes = sum(exposure.chargeback > 0 for exposure in settled)
        parts = {
            **economics.takings(payment, decision, result),
            "reserve": sum(exposure.reserve for exposure in settled) - reserve,
            "chargebacks": -sum(exposure.chargeback for exposure in settled),
        }
        books = replace(
            books,
            chargebacks=books.chargebacks + disputes,
            lost=books.lost + result.lost,
            exposures=tuple(exposure for exposure in exposures if exposure not in settled),
        )
        return parts, _news(result, disputes), books

    def _chance(self, event: str, probability: float) -> float:
        """Keyed by the payment and the event, never by the action: every candidate meets the same luck."""
        return float(key_of(self._luck, self._books.decided, event) / 2**63 < probability)


def _news(result: Outcome, disputes: int) -> str:
    news = "Paid." if result.paid else "Failed." if result.screened_in else "Stopped."
    if result.lost:
        news += " Customer lost."
    return f"{news} Chargebacks: {disputes}." if disputes else news
