"""What every command needs of its terminal. Light to import, so that --help is quick."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Callable

from envs.errors import BadInput, GymdeckError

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


def exit_status(command: Callable[[], int]) -> int:
    """Runs a command. 0: done. 2: bad input. 1: any other failure."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A model may write what this terminal cannot.
    try:
        status = command()
        sys.stdout.flush()
        return status
    except GymdeckError as error:
        say(f"Error: {error}")
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
