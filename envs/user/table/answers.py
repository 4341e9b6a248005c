"""The built-in rewards, which compare a reply with a row's answer, and the formats that replies to a table take."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from envs.actions import Action, ActionFormat, JsonAction, after_thinking
from envs.errors import InvalidAction

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,12}(?!\d)|\d{1,40})(?:\.\d{1,40})?|\.\d{1,40}"
_NUMBER = re.compile(
    rf"(?:(?<![\w)])-)?[$€£]?(?<![\d.])(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}})?(?:/[1-9]\d{{0,39}})?(?!\d)"
)
_MARKED = re.compile(r"####[ \t]*(.+)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
DECIMAL_COMMA = re.compile(r"-?[\d. ]*\d,(?:\d{1,2}|\d{4,})")


def folded(text: str) -> str:
    """Text as it is compared, whatever its case, spacing, surrounding quotes or full stop."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.lstrip("\"'`*").rstrip("\"'`*.!") or text


def final_answer(text: str) -> str:
    """The answer at the end of a worked solution, after `####` or in `\\boxed{}`. Else all of the text."""
    marked = _MARKED.findall(text)
    return "".join(marked[-1]).strip() if marked else text


def _numeric(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))


def _value(written: str) -> Fraction:
    top, _, bottom = re.sub("[,$€£]", "", written).partition("/")
    return Fraction(Decimal(top)) / int(bottom or 1)


def number_in(answer: str) -> Fraction | None:
    """The number that the whole of an answer is, perhaps with a currency or a percent sign."""
    match = _NUMBER.fullmatch(_numeric(answer).strip("$€£% ").rstrip("."))
    return _value(match[0]) if match else None


def answer_key(answer: str) -> str:
    """Equal for two answers that are the same one, such as `Bug` and `bug`, or `3` and `3.0`."""
    text = folded(answer)
    is_decimal = re.fullmatch(r"-?(0|[1-9]\d{0,39})\.0{1,40}", text)
    return text.partition(".")[0] if is_decimal else text


def _exact(reply: str, answer: str) -> bool:
    return answer_key(final_answer(reply)) == answer_key(final_answer(answer))


def _contains(reply: str, answer: str) -> bool:
    """As whole words, so that `17` does not contain `7`. Scripts that are written without spaces have no such edges."""
    edge = r"[0-9a-z\u00c0-\u052f]"
    wanted = re.escape(folded(final_answer(answer)))
    return re.search(rf"(?<!{edge})(?<!\d[.,]){wanted}(?!{edge}|(?<=\d)[.,]\d)", folded(reply)) is not None


def _number(reply: str, answer: str) -> bool:
    """Only the last number counts, so that a list of guesses does not win."""
    written, wanted = _NUMBER.findall(_numeric(final_answer(reply))), number_in(final_answer(answer))
    if not written or wanted is None:
        return False
    return abs(_value(written[-1]) - wanted) <= (0 if wanted.denominator == 1 else abs(wanted) / 10**6)


MATCHERS: dict[str, Callable[[str, str], bool]] = {"exact": _exact, "contains": _contains, "number": _number}


class ClassChoice(JsonAction):
    """One of a table's classes. A class's name alone, or in another case, will also do."""

    def __init__(self, classes: Sequence[str]) -> None:
        schema = {
            "type": "object",
            "properties": {"answer": {"enum": list(classes)}},
            "required": ["answer"],
            "additionalProperties": False,
        }
        super().__init__(schema, '{"answer": ' + " | ".join(self.render(name) for name in classes) + "}")
        self._by_key = {answer_key(name): name for name in classes}

    def parse(self, reply: str) -> dict[str, Any]:
        bare = answer_key(re.sub(r"</?answer>", "", after_thinking(reply)))
        return {"answer": self._by_key[bare]} if bare in self._by_key else super().parse(reply)

    def validate(self, action: Any) -> dict[str, Any]:
        if isinstance(action, dict) and (name := self._by_key.get(answer_key(str(action.get("answer", ""))))):
            action = action | {"answer": name}
        return super().validate(action)

    def survives_cut(self, reply: str) -> bool:
        return self.complete(reply)


class Completion(ActionFormat):
    """The whole reply with its thinking, as a reward function for TRL expects it. The prompt gains nothing."""

    field = "completion"

    def describe(self) -> str:
        return ""

    def parse(self, reply: str) -> str:
        return reply

    def render(self, action: Action) -> str:
        return str(action)


def answer_in(action_format: ActionFormat, reply: str) -> str:
    """The answer that `action_format` finds in a reply. Empty if there is none."""
    try:
        return str(action_format.parse(reply))
    except InvalidAction:
        return ""
