"""A Payment as an observation, and back. Levels 0 and 1 use words where level 2 uses numbers."""

from __future__ import annotations

import re
from typing import Any

from envs.builtin.payments.economics import Payment

HEALTH = {"up": 70, "slow": 25, "down": 5}
RISK = {"low": 1, "medium": 30, "high": 95}
SIZE = {"small": 15, "large": 200}
FLAT_FEES = (2, 2, 2)
"""Level 0 shows no fees, so they are equal."""

_ORDER = re.compile(
    r"^A (small|large|\$[1-9]\d{0,5}) order of ([a-z]+) from an? (patient|impatient) (new|loyal) customer\. "
    r"Fraud risk: (low|medium|high|\d\d?%)\.\n(Gateway .*)$",
    re.MULTILINE,
)
_GATEWAY = re.compile(r"([012]) (?:is|approves) (up|slow|down|\d\d?%)(?: \(fee (\d)%\))?")


def _word(words: dict[str, int], value: int) -> str:
    return next(word for word, meant in words.items() if meant == value)


def _value(words: dict[str, int], text: str) -> int:
    return words[text] if text in words else int(text.strip("$%"))


def fields(payment: Payment, level: int) -> dict[str, Any]:
    """What `describe` says, as JSON."""
    gateways: list[dict[str, Any]] = [
        {"approval_pct": approval} if level == 2 else {"status": _word(HEALTH, approval)}
        for approval in payment.approvals
    ]
    if level > 0:
        gateways = [{**gateway, "fee_pct": fee} for gateway, fee in zip(gateways, payment.fees, strict=True)]
    return {
        "goods": payment.goods,
        **({"amount": payment.dollars} if level > 0 else {"size": _word(SIZE, payment.dollars)}),
        "patient": payment.patient,
        "loyal": payment.loyal,
        **({"fraud_risk_pct": payment.risk} if level == 2 else {"fraud_risk": _word(RISK, payment.risk)}),
        "gateways": gateways,
    }


def describe(payment: Payment, level: int) -> str:
    size = f"${payment.dollars}" if level > 0 else _word(SIZE, payment.dollars)
    customer = f"{'a patient' if payment.patient else 'an impatient'} {'loyal' if payment.loyal else 'new'}"
    risk = f"{payment.risk}%" if level == 2 else _word(RISK, payment.risk)
    # Level 0 lists the healthiest first: a very small model can copy a number long before it can count places.
    order = range(3) if level > 0 else sorted(range(3), key=lambda gateway: -payment.approvals[gateway])
    gateways = ", ".join(_gateway(payment, gateway, level) for gateway in order)
    return f"A {size} order of {payment.goods} from {customer} customer. Fraud risk: {risk}.\nGateway {gateways}."


def _gateway(payment: Payment, gateway: int, level: int) -> str:
    approval = payment.approvals[gateway]
    health = f"approves {approval}%" if level == 2 else f"is {_word(HEALTH, approval)}"
    return f"{gateway} {health}" + (f" (fee {payment.fees[gateway]}%)" if level > 0 else "")


def read(observation: str) -> Payment | None:
    """The payment that an observation asks about, if it asks about one."""
    order = _ORDER.search(observation)
    gateways = sorted(_GATEWAY.findall(order[6])) if order else []
    if order is None or [number for number, _, _ in gateways] != ["0", "1", "2"]:
        return None
    return Payment(
        goods=order[2],
        dollars=_value(SIZE, order[1]),
        risk=_value(RISK, order[5]),
        patient=order[3] == "patient",
        loyal=order[4] == "loyal",
        approvals=tuple(_value(HEALTH, health) for _, health, _ in gateways),
        fees=tuple(int(fee or flat) for (_, _, fee), flat in zip(gateways, FLAT_FEES, strict=True)),
    )
