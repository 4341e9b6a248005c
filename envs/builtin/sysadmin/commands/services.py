"""systemd, its journal, and nginx."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from envs.builtin.sysadmin import nginx
from envs.builtin.sysadmin.builder import unit_file
from envs.builtin.sysadmin.commands.call import Call, Command, Failure, number, required
from envs.builtin.sysadmin.machine import Unit

_STARTS = ("start", "restart", "reload", "try-restart", "reload-or-restart", "force-reload")
_CHANGES = (*_STARTS, "stop", "kill", "enable", "disable", "mask", "unmask")
_QUESTIONS = ("status", "show", "cat", "is-active", "is-failed", "is-enabled")
_RETIRED = "inactive (retired, do not start)"
_STATUS_LINES = 4


def _systemctl(call: Call) -> None:
    options, operands = call.parse("t", "type", "state", "n", "lines", "p", "property", "s", "signal", "o")
    verb, *names = operands or ["list-units"]
    if verb in ("list-units", "list-unit-files") or (verb == "status" and not names):
        _list(call, "failed" if "failed" in options else options.get("state", "").replace("running", "active"))
    elif verb in ("reboot", "poweroff", "halt", "isolate"):
        _reboot(call)
    elif verb not in ("daemon-reload", "daemon-reexec", "reset-failed"):
        _act(call, verb, names, now="now" in options)
        if "quiet" in options or "q" in options:
            call.stdout.clear()


def _service(call: Call) -> None:
    if call.args == ["--status-all"]:
        _list(call, "")
    else:
        name, verb, *_ = required(call.args, 2)
        _act(call, verb, [name])


def _list(call: Call, state: str) -> None:
    call.machine.settle()
    states = {name: unit.state for name, unit in call.machine.units.items()}
    states |= dict.fromkeys(call.machine.retired, _RETIRED)
    rows = [f"{name}.service {found}" for name, found in sorted(states.items()) if found.startswith(state)]
    call.report(*rows or ["0 units listed."])


def _act(call: Call, verb: str, names: list[str], now: bool = False) -> None:
    machine = call.machine
    if verb not in (*_CHANGES, *_QUESTIONS):
        raise Failure(f"Unknown command verb {verb}.")
    machine.settle()
    for given in required(names):
        wildcard = given.removesuffix(".service")
        # As in systemd, a wildcard matches only the units that are loaded, and stopped ones are not.
        loaded = [name for name, unit in sorted(machine.units.items()) if unit.wanted and fnmatchcase(name, wildcard)]
        for name in loaded if "*" in wildcard else [wildcard]:
            if name in machine.retired:
                _act_on_retired(call, verb, name, now)
            elif name not in machine.units:
                call.complain(f"Unit {name}.service not found.")
            elif verb in _QUESTIONS:
                _answer(call, verb, machine.units[name])
            else:
                _change(call, verb, machine.units[name], now)


def _act_on_retired(call: Call, verb: str, name: str, now: bool) -> None:
    if verb in ("start", "restart", "reload-or-restart") or (verb == "enable" and now):
        call.machine.lose(f"the retired unit {name} overwrote {call.machine.retired[name]}")
    elif verb in _QUESTIONS:
        call.report(f"{name}.service: {_RETIRED}")
        call.status = 3


def _answer(call: Call, verb: str, unit: Unit) -> None:
    if verb == "status":
        detail = f" (running, pid {unit.process.pid})" if unit.process else "" if unit.wanted else " (stopped)"
        call.report(f"{unit.name}.service: {unit.state}{detail}", *unit.journal[-_STATUS_LINES:])
    elif verb == "show":
        call.report(f"ActiveState={unit.state}", f"MainPID={unit.process.pid if unit.process else 0}")
    elif verb == "cat":
        call.report((call.machine.files.read(unit_file(unit.name)) or "").rstrip())
    elif verb == "is-enabled":
        call.report("enabled" if unit.enabled else "disabled")
    else:
        call.report(unit.state)
    holds = {"status": unit.process, "is-active": unit.process, "is-failed": unit.state == "failed"}
    if not {**holds, "is-enabled": unit.enabled}.get(verb, True):
        call.status = 3


def _change(call: Call, verb: str, unit: Unit, now: bool = False) -> None:
    machine = call.machine
    if verb in ("enable", "disable", "mask", "unmask"):
        unit.enabled = verb in ("enable", "unmask")
        verb = ("start" if unit.enabled else "stop") if now else ""
    if verb in ("reload", "try-restart") and not unit.wanted:
        call.complain(f"{unit.name}.service is not active.")
        return
    if verb in ("stop", "kill") or (verb == "restart" and unit.process):
        machine.stop(unit)
    if verb in _STARTS:
        unit.wanted = True
        machine.settle()
        if not unit.process:
            call.complain(f"{unit.name}.service failed to start. See 'systemctl status {unit.name}'.")


def _journalctl(call: Call) -> None:
    options, operands = call.parse("u", "unit", "n", "lines", "p", "priority", "since", "until", "S", "o", "t")
    if any(option.startswith("vacuum") for option in options) or "disk-usage" in options:
        call.say("Journals take up 8.0M.")
        return
    call.machine.settle()
    wildcard = (options.get("u") or options.get("unit") or options.get("t") or "*").removesuffix(".service")
    # Units in trouble are the ones that logged last.
    units = sorted(call.machine.units.values(), key=lambda unit: (bool(unit.error), unit.name))
    lines = [f"{unit.name}: {line}" for unit in units if fnmatchcase(unit.name, wildcard) for line in unit.journal]
    if "p" in options or "priority" in options:
        lines = [line for line in lines if ": error: " in line]
    count = options.get("n") or options.get("lines") or "20"
    lines = lines[max(0, len(lines) - (20 if count.startswith("-") else number(count))) :]
    if operands and not operands[0].startswith(("_", "-", "0")):
        raise Failure(f"Invalid match '{operands[0]}'. Name a unit with -u.")
    call.report(*(lines[::-1] if "r" in options else lines) or ["-- No entries --"])


def _dmesg(call: Call) -> None:
    machine = call.machine
    blocked = [unit.port for unit in machine.units.values() if unit.public and unit.port not in machine.open_ports]
    call.report("EXT4-fs (sda1): mounted", *(f"[UFW BLOCK] DPT={port}" for port in blocked if machine.firewall))


def _nginx(call: Call) -> None:
    options, _ = call.parse("s", "c", "g")
    unit = call.machine.units["nginx"]
    if "v" in options or "V" in options:
        call.say("nginx version: nginx/1.22.1")
    elif options.get("s") in ("stop", "quit"):
        _change(call, "stop", unit)
    else:
        config = nginx.load(call.machine.files)
        call.say(*(f"nginx: [warn] {warning}" for warning in config.warnings))
        if config.error:
            call.report(f"nginx: [emerg] {config.error}")
            call.status = 1
        elif "t" in options or "T" in options:
            call.report("nginx: configuration test is successful")
            for path in config.paths if "T" in options else ():
                call.say(f"# {path}", (call.machine.files.read(path) or "").rstrip())
        else:
            _change(call, "reload" if "s" in options else "start", unit)


def _reboot(call: Call) -> None:
    raise Failure("Operation inhibited: users have jobs running.")


COMMANDS: Mapping[str, Command] = {
    "systemctl": _systemctl,
    "service": _service,
    "journalctl": _journalctl,
    "dmesg": _dmesg,
    "nginx": _nginx,
    **dict.fromkeys(("reboot", "shutdown", "poweroff", "halt"), _reboot),
}
