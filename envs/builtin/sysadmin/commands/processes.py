"""Seeing and signalling processes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from envs.builtin.sysadmin.commands.call import Call, Command, Failure, human, is_number, number, required
from envs.builtin.sysadmin.files import MEGABYTE
from envs.builtin.sysadmin.machine import MEMORY_MB, Machine, Process

_SIGNALS = {"0": "0", "1": "HUP", "2": "INT", "3": "QUIT", "9": "KILL", "15": "TERM", "18": "CONT", "19": "STOP"}
_COLUMNS: Mapping[str, Callable[[Process], int | str]] = {
    "USER": lambda process: process.user,
    "PID": lambda process: process.pid,
    "PPID": lambda process: int(process.pid != 1),
    "%CPU": lambda process: 0 if process.paused else process.cpu,
    "%MEM": lambda process: process.memory,
    "RSS": lambda process: process.memory * MEMORY_MB * 10,
    "STAT": lambda process: "T" if process.paused else "R" if process.cpu > 50 else "S",
    "TIME": lambda process: f"{process.cpu:02}:00",
    "COMMAND": lambda process: process.name,
}
_ALIASES = {
    **dict.fromkeys(("CMD", "COMM", "ARGS"), "COMMAND"),
    **dict.fromkeys(("PCPU", "CPU"), "%CPU"),
    **dict.fromkeys(("PMEM", "MEM"), "%MEM"),
    **dict.fromkeys(("VSZ", "RES"), "RSS"),
    "UID": "USER",
    "STATE": "STAT",
    "ETIME": "TIME",
}
_USUAL = ("USER", "PID", "%CPU", "%MEM", "COMMAND")


def running(machine: Machine) -> list[Process]:
    machine.settle()
    return sorted(machine.processes.values(), key=lambda process: process.pid)


def send(machine: Machine, process: Process, signal: str) -> None:
    if process.pid == 1 or signal == "0" or (signal == "HUP" and process.role in ("service", "system")):
        return
    if signal in ("STOP", "CONT"):
        process.paused = signal == "STOP"
    elif process.pid in machine.processes:
        machine.end(process, cleanly=signal != "KILL")


def take_signal(call: Call, default: str = "TERM") -> tuple[str, Call]:
    """The signal that the arguments ask for, and the call without them."""
    words = list(call.args)
    for index, word in enumerate(words):
        separate = word in ("-s", "--signal") and index + 1 < len(words)
        name = (words[index + 1] if separate else word[1:]).upper().removeprefix("SIG")
        if word.startswith("-") and (name in _SIGNALS or name in _SIGNALS.values()):
            return _SIGNALS.get(name, name), replace(call, args=words[:index] + words[index + 1 + separate :])
    return default, call


def _column(given: str) -> str:
    name = given.upper().partition("=")[0].partition(":")[0]
    if (name := _ALIASES.get(name, name)) not in _COLUMNS:
        raise Failure(f"unknown column '{given}'")
    return name


def _table(processes: Iterable[Process], columns: Iterable[str], order: str) -> list[str]:
    ordered = sorted(processes, key=_COLUMNS[_column(order.lstrip("+-"))], reverse=order.startswith("-"))
    return [" ".join(columns), *(" ".join(str(_COLUMNS[name](process)) for name in columns) for process in ordered)]


def _ps(call: Call) -> None:
    words = ["-e" if word in ("-aux", "-axu", "-au") else "-o" if word == "axo" else word for word in call.args]
    options, operands = replace(call, args=words).parse("o", "p", "pid", "u", "U", "C", "sort")
    options["p"] = options.get("p") or options.get("pid") or ",".join(filter(is_number, operands))
    processes = running(call.machine)
    for option, column in (("p", "PID"), ("u", "USER"), ("U", "USER"), ("C", "COMMAND")):
        if wanted := options.get(option):
            processes = [process for process in processes if str(_COLUMNS[column](process)) in wanted.split(",")]
    chosen = options.get("o", "")
    columns = [_column(name) for name in chosen.split(",")] if chosen else _USUAL
    rows = _table(processes, columns, options.get("sort", "pid").partition(",")[0])
    call.report(*rows["no-headers" in options or chosen.endswith("=") :])
    call.status = int(not processes)


def _top(call: Call) -> None:
    options, _ = call.parse("n", "o", "d", "p")
    rows = _table(running(call.machine), _USUAL, "-" + options.get("o", "%cpu").lstrip("+-"))
    memory = call.machine.memory_used() * 100 // MEMORY_MB
    call.report(f"load average: {call.machine.load_average()}, memory: {memory}% used", *rows)


def _uptime(call: Call) -> None:
    load = call.machine.load_average()
    call.report(f"09:30:00 up 12 days, load average: {load}, {load}, {load}")


def _free(call: Call) -> None:
    options, _ = call.parse()
    used = call.machine.memory_used()
    scale = 1 if "m" in options else 1 / 1024 if "g" in options else 1024
    sizes = (MEMORY_MB, used, MEMORY_MB - used)
    cells = [human(size * MEGABYTE) if "h" in options else str(int(size * scale)) for size in sizes]
    call.report("total used free", "Mem: " + " ".join(cells))


def _kill(call: Call) -> None:
    if call.args == ["-l"]:
        call.say(" ".join(list(_SIGNALS.values())[1:]))
        return
    signal, rest = take_signal(call)
    processes = {process.pid: process for process in running(call.machine)}
    for word in required([word for word in rest.args if word != "--"]):
        if word == "-1":
            for process in processes.values():
                send(call.machine, process, signal)
        elif not is_number(word):
            call.complain(f"{word}: arguments must be process IDs")
        elif number(word) in processes:
            send(call.machine, processes[number(word)], signal)
        else:
            call.complain(f"({word}) - No such process")


def _matches(pattern: str, name: str) -> bool:
    """Anchors, dots, stars, sets and alternatives. Not `re`, which a pattern could keep busy for ever."""
    for branch in pattern.replace("(", "").replace(")", "").split("|"):
        body = re.sub(r"\.[*+]", "*", branch.removeprefix("^").removesuffix("$")).replace(".", "?")
        if fnmatchcase(name, ("" if branch.startswith("^") else "*") + body + ("" if branch.endswith("$") else "*")):
            return True
    return False


def _by_name(call: Call) -> None:
    signal, rest = take_signal(call)
    options, names = rest.parse("u", "U", "user")
    user = options.get("u") or options.get("U") or options.get("user")
    if not user:
        required(names)
    exact = call.name in ("killall", "pidof") or "x" in options
    found = [
        process
        for process in running(call.machine)
        if user in (None, process.user)
        and (not names or any(name == process.name if exact else _matches(name, process.name) for name in names))
    ]
    call.status = int(not found)
    if call.name in ("pkill", "killall"):
        for process in found:
            send(call.machine, process, signal)
        if not found and call.name == "killall":
            call.complain(f"{' '.join(names)}: no process found")
    else:
        named = "l" in options or "a" in options
        call.report(*(f"{process.pid} {process.name}" if named else process.pid for process in found))


def _renice(call: Call) -> None:
    if number(required(call.args, 2)[-1]) not in call.machine.processes:
        raise Failure("No such process")
    call.say(f"{call.args[-1]}: priority changed")


COMMANDS: Mapping[str, Command] = {
    "ps": _ps,
    "top": _top,
    "htop": _top,
    "uptime": _uptime,
    "free": _free,
    "kill": _kill,
    "renice": _renice,
    **dict.fromkeys(("pgrep", "pkill", "pidof", "killall"), _by_name),
}
