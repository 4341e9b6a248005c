"""The process in which a Reasoning Gym checker scores answers. It imports nothing of ours, and is run by its path.

Requests are pickled. Each reply is a line of JSON, since this process evaluates what a model wrote.
"""

from __future__ import annotations

import ast
import json
import os
import pickle
import resource
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

_MEMORY_BYTES = 2 * 2**30


def _eval_without_names(text: str) -> Any:
    """Stands in for a checker's `eval`, in which an answer could name the variable that holds the right one."""
    tree = ast.parse(text.strip(), mode="eval")
    if any(isinstance(node, ast.Name | ast.Attribute | ast.Call) for node in ast.walk(tree)):
        raise NameError("An answer may hold only literal values.")
    return eval(compile(tree, "answer", "eval"), {"__builtins__": {}})


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some checkers print.
    from reasoning_gym import factory

    name, arguments, seconds = pickle.load(sys.stdin.buffer)
    dataset = factory.create_dataset(name, **arguments)
    for module_name, module in sys.modules.items():
        if module_name.startswith("reasoning_gym."):
            vars(module)["eval"] = _eval_without_names
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("{}", file=replies)
    with suppress(EOFError):
        while True:
            answer, entry = pickle.load(sys.stdin.buffer)
            # The signal has no handler, so it ends the process even within compiled code. Load does not hasten it.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                reply: dict[str, Any] = {"score": float(dataset.score_answer(answer, entry))}
            except Exception:
                reply = {"error": traceback.format_exc()}
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
