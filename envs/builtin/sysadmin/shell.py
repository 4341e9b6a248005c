"""bashkit's sandboxed bash, with our commands in place of those that would not see the machine's state."""

from __future__ import annotations

import re
import shlex
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from bashkit import Bash, BuiltinContext, BuiltinResult, FileSystem

from envs.attempt import clip
from envs.builtin.sysadmin.commands import COMMANDS, NOT_INSTALLED
from envs.builtin.sysadmin.commands.call import Call
from envs.builtin.sysadmin.files import PROGRAM_FOLDERS, Files
from envs.builtin.sysadmin.machine import Machine
from envs.errors import InvalidAction

MAX_COMMAND_CHARS = 2000
MAX_OUTPUT_CHARS = 1500
_MAX_OUTPUT_LINES = 40
_MAX_COMMANDS = 300
_MAX_BYTES = 2_000_000
_SECONDS = 5
"""A backstop. The counted limits above end nearly everything long before it, and the same way every time."""

_ENVIRONMENT = {"HOME": "/root", "PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SHELL": "/bin/bash"}
# The interpreter's own ways to the host's clock and entropy, which cannot be replaced.
_UNREPEATABLE = re.compile(
    r"\b(?:SRANDOM|SECONDS|EPOCHSECONDS|EPOCHREALTIME|TIMEFORMAT|systime|strftime|srand)\b"
    r"|/u?random\b|%\([^)]*\)T|@P\}|\bsort\b[^|;&]* (?:-[a-zA-Z]*R|--random)"
)
_TIMING = re.compile(r"(?m)^real\s+[\dm.s]+$")
_SUGGESTION = re.compile(r"(?<=command not found)\. .*")


class Result(NamedTuple):
    output: str
    meaningless: bool
    """The shell could not parse it, or has no such command."""
    diagnostics: frozenset[str]


def program_folder() -> FileSystem:
    """What /bin and its kin hold. bashkit's own entries would lead `/bin/kill` past our `kill`."""
    folder = FileSystem()
    for child in folder.read_dir("/"):
        folder.remove("/" + child["name"], recursive=True)
    for name in sorted({*Bash().ls("/bin"), *COMMANDS} - set(NOT_INSTALLED)):
        folder.write_file(f"/{name}", f'#!/bin/sh\n{name} "$@"\n'.encode())
        folder.chmod(f"/{name}", 0o755)
    return folder


def _shortened(output: str) -> str:
    lines, half = output.split("\n"), _MAX_OUTPUT_LINES // 2
    if len(lines) > _MAX_OUTPUT_LINES:
        lines[half:-half] = [f"[... {len(lines) - _MAX_OUTPUT_LINES} lines cut ...]"]
    return clip("\n".join(lines), MAX_OUTPUT_CHARS)


class Shell:
    """Holds three file descriptors until the last reference to it goes."""

    machine: Machine

    def __init__(self, programs: FileSystem, seed: int) -> None:
        self._diagnostics: set[str] = set()
        self._calls_left = 0
        self._deadline = 0.0
        self._nested = False
        self._bash = self._interpreter("/root")
        # An empty root hides bashkit's own /etc and /proc, which describe another machine and read the host's clock.
        root = FileSystem()
        for path in ("/home/user", "/dev/random", "/dev/urandom"):
            root.remove(path)
        for folder in ("/root", *PROGRAM_FOLDERS):
            root.mkdir(folder, recursive=True)
        self._bash.mount("/", root)
        for folder in PROGRAM_FOLDERS:
            self._bash.mount(folder, programs, read_only=True)
        self._bash.execute_sync(f"RANDOM={seed}")
        self.files = Files(self._bash.fs())

    def run(self, command: str) -> Result:
        if len(command) > MAX_COMMAND_CHARS:
            raise InvalidAction(f"The command is too long. Keep it under {MAX_COMMAND_CHARS} characters.")
        if found := _UNREPEATABLE.search(command):
            raise InvalidAction(f"{found[0]} is not available on this machine. Use date or $RANDOM.")
        self._diagnostics, self._calls_left, self._deadline = set(), _MAX_COMMANDS, time.monotonic() + _SECONDS
        done = self._bash.execute_sync(command.encode(errors="replace").decode())
        errors = _TIMING.sub("real 0m0.000s", _SUGGESTION.sub("", done.stderr)).replace("bash: line 1: ", "bash: ")
        output = "\n".join(filter(None, (done.stdout.strip("\n"), errors.strip("\n"))))
        if done.exit_code and not output:
            output = f"(exit status {done.exit_code})"
        meaningless = done.exit_code == 127 or (done.error or "").startswith("parse error")
        return Result(_shortened(output), meaningless, frozenset(self._diagnostics))

    def _interpreter(self, cwd: str) -> Bash:
        # The collector cannot see through bashkit, so a strong reference back to us would never be freed.
        answer = weakref.WeakMethod(self._answer)

        def callback(context: BuiltinContext) -> BuiltinResult:
            method = answer()
            assert method is not None
            return method(context)

        return Bash(
            username="root",
            cwd=cwd,
            env=_ENVIRONMENT,
            max_commands=_MAX_COMMANDS,
            max_loop_iterations=_MAX_COMMANDS,
            max_memory=_MAX_BYTES,
            timeout_seconds=_SECONDS,
            custom_builtins=dict.fromkeys((*COMMANDS, *NOT_INSTALLED), callback),
        )

    def _answer(self, context: BuiltinContext) -> BuiltinResult:
        if context.name in NOT_INSTALLED:
            return BuiltinResult(stderr=f"bash: {context.name}: command not found\n", exit_code=127)
        if not self._spend():
            return BuiltinResult(stderr="resource limit exceeded\n", exit_code=1)
        call = Call(context.name, context.argv, context.stdin or "", context.cwd, self.machine, self._run_nested)
        # While the interpreter runs, only the handle that it lends to a command works.
        own, self.files.fs = self.files.fs, context.fs
        try:
            # On the interpreter's thread, bashkit starts a thread for every file operation. One for all is faster.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(call.run, COMMANDS[context.name]).result()
        finally:
            self.files.fs = own
        if call.diagnostic:
            self._diagnostics.add(call.name)
        return BuiltinResult("".join(call.stdout), "".join(call.stderr), call.status)

    def _spend(self) -> bool:
        self._calls_left -= 1
        return self._calls_left >= 0 and time.monotonic() < self._deadline

    def _run_nested(self, words: list[str], cwd: str) -> tuple[str, str, int]:
        """For `find -exec`. A busy interpreter cannot be entered again, so a second one shares its files."""
        if self._nested or not self._spend():
            return "", "resource limit exceeded\n", 1
        self._nested = True
        try:
            bash = self._interpreter(cwd)
            bash.mount("/", self.files.fs)
            done = bash.execute_sync(f"RANDOM={self._calls_left}; {shlex.join(words)}")
            return done.stdout, done.stderr, done.exit_code
        finally:
            self._nested = False
