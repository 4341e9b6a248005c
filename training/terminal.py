"""What every command needs of its terminal. Light to import, so that --help is quick."""

from __future__ import annotations

import os
import re
import sys

# Control characters but newline and tab, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object) -> str:
    """Text that cannot drive a terminal: control characters are spelled out."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text).replace("\r\n", "\n"))


def say(text: object) -> None:
    """A remark for the person at the terminal, kept off standard output."""
    print(safe(text), file=sys.stderr, flush=True)


def credential() -> str | None:
    """Never a flag, because anyone on the machine can read a command line."""
    return os.environ.get("GYMDECK_ENV_TOKEN", "").strip() or None
