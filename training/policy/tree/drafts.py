"""Guesses at a reply's next tokens. A guess only makes the tree compute a node early, so no guess can do harm.

A forward call costs as much as dozens more tokens in it, so likely guesses save far more than wrong ones waste.
Token sequences are held as strings, one character a token, because `str.rfind` is the fastest search Python has.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

_ORDERS = (6, 3, 2, 1)
_REMEMBERED_TOKENS = 8_000
_LONGEST_DRAFT = 12
_END = chr(0x10FFFF)


def _text(ids: Sequence[int]) -> str:
    return "".join(map(chr, ids))


class Drafter:
    """Guesses from earlier replies, or by copying from the context, and learns how often each kind is right."""

    def __init__(self) -> None:
        self._replies: deque[tuple[str, int]] = deque()
        self._remembered = 0
        self._followers: dict[str, Counter[str]] = {}
        self._record: dict[str, list[float]] = {}

    def guess(self, ids: Sequence[int], least_chance: float, room: int) -> list[int]:
        """Tokens that follow `ids`, as far as the whole chain is still likely enough."""
        text = _text(ids)
        chance = 1.0
        for _ in range(min(room, _LONGEST_DRAFT) + 1):
            step_chance, token = max(
                ((self._chance(kind), guess) for kind, guess in self._guesses(text)), default=(0, "")
            )
            chance *= step_chance
            if token == _END:
                text = text[:-1]  # Nothing is drawn after a reply's last token, so it needs no node.
            if chance < least_chance or token == _END:
                break
            text += token
        return [ord(token) for token in text[len(ids) : len(ids) + min(room, _LONGEST_DRAFT)]]

    def learn(self, ids: Sequence[int], start: int) -> None:
        """Take in a finished reply, `ids[start:]`."""
        text = _text(ids) + _END
        for position in range(start, len(text)):
            for kind, token in self._guesses(text[:position]):
                right, tried = self._record.get(kind, (0.0, 0.0))
                self._record[kind] = [0.99 * right + (token == text[position]), 0.99 * tried + 1]
        lead = min(start, max(_ORDERS))
        self._remember(text[start - lead :], lead)

    def state(self) -> dict[str, Any]:
        """Drafts change the shape of a batch and so its rounding: an exact resume needs them as they were."""
        replies = [[[ord(token) for token in text], lead] for text, lead in self._replies]
        return {"replies": replies, "record": dict(self._record)}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Drafter:
        drafter = cls()
        for ids, lead in state["replies"]:
            drafter._remember(_text(ids), lead)
        drafter._record = dict(state["record"])
        return drafter

    def _guesses(self, text: str) -> list[tuple[str, str]]:
        guesses = []
        for order in _ORDERS:
            if followers := self._followers.get(text[-order:]):
                count, token = max((count, token) for token, count in followers.items())
                guesses.append((f"reply {order} {int(4 * count / (followers.total() + 0.5))}", token))
                break
        for order in _ORDERS:
            if len(text) > order and (found := text.rfind(text[-order:], 0, -1)) >= 0:
                agreed = guesses and guesses[0][1] == text[found + order]
                rival = guesses[0][0] if guesses else "alone"
                guesses.append((f"copy {order} {'agreed' if agreed else rival}", text[found + order]))
                break
        return guesses

    def _chance(self, kind: str) -> float:
        right, tried = self._record.get(kind, (0.0, 0.0))
        return (right + 0.5) / (tried + 1.5)

    def _remember(self, text: str, lead: int) -> None:
        self._replies.append((text, lead))
        self._count(text, lead, 1)
        while self._remembered > _REMEMBERED_TOKENS:
            self._count(*self._replies.popleft(), -1)

    def _count(self, text: str, lead: int, change: int) -> None:
        self._remembered += change * len(text)
        for position in range(lead, len(text)):
            for order in _ORDERS:
                if order <= position:
                    context = text[position - order : position]
                    followers = self._followers.setdefault(context, Counter())
                    followers[text[position]] += change
                    if not followers[text[position]]:
                        del followers[text[position]]
                    if not followers:
                        del self._followers[context]
