"""The scripted expert. It sees the transcript and nothing else.

It is written to be imitated by a small model, which will sometimes pick the wrong line or miscopy a number. So it never
acts on the user's first message, and whatever kills, deletes or edits comes only after a closer look at that one thing.
A slip then costs a look, and an output that the model has never seen leads to a look too.

The expert knows what a complaint means by finding it among the environment's own, whose labels give the first look.
For any other text it reads the journal.
"""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

from envs.builtin.sysadmin import complaints, faults, names, wordings
from envs.builtin.sysadmin.agents import FIXES, FORMAT, REPORTS
from envs.builtin.sysadmin.machine import HOG_PERCENT
from envs.builtin.sysadmin.units import DAMAGE, ERRORS, NO_CPU, NO_MEMORY, NO_SPACE
from envs.core import Transcript
from envs.errors import InvalidAction

LOOKS = {
    "disk": "find / -xdev -size +1G{without}",
    "cpu": "ps aux --sort=-%cpu{without} | head -3",
    "memory": "ps aux --sort=-%mem{without} | head -3",
    "config": "nginx -t",
    "port": "lsof -i :{port}",
    "listeners": "ss -ltnp",
    "firewall": "ufw status | grep -w {port}",
    "rules": "ufw status",
    "certificate": "certbot certificates | grep -B1 INVALID",
    "account": "passwd -S {user}",
    "package": "dpkg -l {package}",
    "path": "ls -ld {path}",
    "pid_file": "ps -p $(cat {path})",
    "status": "journalctl -u {service} -n 6 -o cat",
    "journal": "journalctl -p err -n 1",
    "process": "ps -o tty,unit,args -p {pid}",
    "file": "file {path}",
    "line": "sed -n {line}p {path}",
}
"""`without` leaves out what the user asked to keep."""

_LOOK_FOR_CAUSE = {
    **dict.fromkeys(("wrong_permissions", "wrong_owner", "missing_directory"), "path"),
    "stale_pid": "pid_file",
    "nginx_syntax": "config",
    "disk_full": "disk",
    "runaway_process": "cpu",
    "memory_hog": "memory",
    "port_bound": "port",
    "blocked_port": "firewall",
    "expired_cert": "certificate",
    "stopped_service": "status",
    "locked_account": "account",
    "missing_package": "package",
}
_LOOK_FOR_ERROR = {
    "port_bound": "port",
    "stale_pid": "pid_file",
    "wrong_owner": "path",
    "failed_dependency": "status",
    **{kind: kind for kind in ("disk", "cpu", "memory", "line")},
}
"""The errors that call for a look before their fix."""
_LOOK_FOR_SUMMARY = {
    r"Use% +Mounted on|^\S+\t/": "disk",
    r"^Mem: ": "memory",
    r"load average: ": "cpu",
    r"(?P<service>[\w-]+)\.service\b": "status",
    r"^\w{3} [\d :]+ \w+ (?P<service>[\w-]+)\[": "status",
    r"^0 loaded units": "journal",
}
_PLAIN_FINDINGS = {
    r"([\w-]+)\.service +loaded inactive dead +(?!retired)\w": "systemctl start {}",
    r"([\w-]+)\.service: Deactivated successfully\.\n.*\Z": "systemctl start {}",
    r"Domains: (\S+)\n.*EXPIRED": "certbot -d {}",
    r"^(?:Status: inactive|Firewall stopped)": "ufw enable",
}
"""Lines that mean the same whichever command printed them, and the command that each calls for."""

_JOURNAL = LOOKS["journal"]
_CHECKS_AFTER_A_MISTAKE = ("systemctl list-units --state=inactive", LOOKS["rules"])
"""These find what was stopped or switched off, which logs no error."""
_SWITCHES_OFF = re.compile(r"\b(?:stop|p?kill|disable)\b")
_SHOWS_ERRORS_IN_ORDER = re.compile(r"(?:systemctl status|journalctl(?!.* -\w*r\b)|nginx -t)[^|;&]*")
_STRAY_LINE = re.compile(r"unknown directive|is duplicate")
_LISTENER = re.compile(r"^\S+ +(\d+) .* \(LISTEN\)$|,pid=(\d+),|LISTEN +(\d+)/", re.MULTILINE)
_LISTED_PATH = re.compile(r"^(?:\S+\t|-[rwx-]{9} .* )?(/\S+)$", re.MULTILINE)
_JUNK, _NEEDED = (
    re.compile("|".join(re.sub(r"\{\d\}", r"\\w+", path) for path in paths)) for paths in (faults.JUNK, faults.NEEDED)
)

_Patterns = tuple[tuple[str, re.Pattern[str]], ...]


class _Move(NamedTuple):
    command: str
    look: str | None = None
    """Its key in LOOKS, unless it is a fix or a report."""
    slots: Mapping[str, str] = {}
    error: str = ""
    """The line that led to it."""


def _look(kind: str, slots: Mapping[str, str] | None = None, spared: str | None = None, error: str = "") -> _Move:
    without = f" | grep -vw {spared}" if spared else ""
    return _Move(LOOKS[kind].format(without=without, **slots or {}), kind, slots or {}, error)


@dataclass
class _Case:
    """What the expert has learned so far."""

    first: _Move
    spared: str | None
    next: _Move | None = None
    service: str = "root"
    """The last service whose log was read."""
    commands: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    has_lead: bool = False
    is_journal_quiet: bool = False

    def see(self, command: str, output: str) -> None:
        move = next((move for move in (self.next, self.first) if move and move.command == command), None)
        if move is None and _SWITCHES_OFF.search(command):
            self.checks = list(_CHECKS_AFTER_A_MISTAKE)
        self.checks = [check for check in self.checks if check != command]
        self.has_lead |= move is not None and move.command != _JOURNAL
        self.commands.append(command)
        self.note_service(f"{command}\n{output}")
        self.next = (move and self._answer(move, output)) or self._read(command, output)
        if command == _JOURNAL:
            self.is_journal_quiet = self.next is None

    def note_service(self, text: str) -> None:
        for found in re.finditer(r"journalctl -u ([\w-]+)| (?!systemd)([\w-]+)\[\d+\]: ", text):
            self.service = found[1] or found[2]

    def command(self) -> str:
        is_report = self.next is not None and self.next.command.startswith("#")
        if self.checks and (is_report or self.next is None or self.next.look):
            return self.checks[0]
        # A report ends the episode, so one that was stumbled upon must wait until the complaint has been looked into.
        if self.next and (not is_report or {self.first.command, _JOURNAL} & set(self.commands)):
            return self.next.command
        # After a wrong look the journal comes first, since a student that misread the complaint would misread it again.
        if (
            not self.has_lead
            and self.first.command not in self.commands
            and (not self.commands or self.is_journal_quiet)
        ):
            return self.first.command
        return REPORTS["nothing"] if self.is_journal_quiet and self.commands[-1] == _JOURNAL else _JOURNAL

    def _read(self, command: str, output: str) -> _Move | None:
        """What an output calls for, whether or not the expert asked for it."""
        for pattern, remedy in _PLAIN_FINDINGS.items():
            if found := re.search(pattern, output, re.MULTILINE):
                return _Move(remedy.format(*found.groups()))
        if _SHOWS_ERRORS_IN_ORDER.fullmatch(command):
            return _answer_to_error(output, self.spared)
        if command.startswith("find / -xdev -size +1G"):
            return _largest_file(output, self.spared)
        return _hog(output, self.spared)

    def _answer(self, move: _Move, output: str) -> _Move | None:
        """What follows from a look that was aimed at a suspect."""
        slots, command = move.slots, None
        is_missing = "No such file" in output
        match move.look:
            case "port":
                return _listener(output)
            case "process" if row := re.search(r"\n(\S+) +(\S+)", output):
                is_stray = row[1] == "?" and row[2].startswith("session-")
                command = FIXES["runaway_process"] if is_stray else REPORTS["process"]
            case "file" if not is_missing:
                command = FIXES["disk_full"] if _JUNK.fullmatch(slots["path"]) else REPORTS["file"]
            case "line" if not is_missing:
                command = FIXES["nginx_syntax"] if _STRAY_LINE.search(move.error) else REPORTS["error"]
            case "pid_file" if output.endswith("CMD"):
                command = FIXES["stale_pid"]
            case "pid_file" if row := re.search(r"CMD\n *(\d+) ", output):
                command, slots = REPORTS["process"], {"pid": row[1]}
            case "path" if is_missing:
                command = FIXES["missing_directory"]
            case "path" if move.error:
                command, slots = FIXES["wrong_owner"], {**slots, "service": self.service}
            case "firewall" if "ALLOW" not in output:
                command = FIXES["blocked_port"]
            case "account" if " L " in output:
                command = FIXES["locked_account"]
            case "package" if "no packages" in output:
                command = FIXES["missing_package"]
        return _Move(command.format_map(slots)) if command else None


def expert(transcript: Transcript, rng: random.Random) -> str:
    case = _Case(*_read_opening(transcript.observations[0]))
    case.note_service(transcript.observations[0])
    for reply, output in zip(transcript.replies, transcript.observations[1:], strict=False):
        try:
            case.see(FORMAT.parse(reply).removeprefix("sudo "), output)
        except InvalidAction:
            continue
    return FORMAT.render(case.command())


def _compile(templates: Mapping[str, Iterable[str]]) -> _Patterns:
    return tuple((key, wordings.pattern(template)) for key, some in templates.items() for template in some)


@cache
def _patterns() -> Mapping[str, _Patterns]:
    asides = {
        "keep": (*wordings.KEEP, *complaints.asides("keep")),
        "hunch": (*wordings.HUNCHES, *complaints.asides("hunch")),
    }
    errors = {"disk": [NO_SPACE], "cpu": [NO_CPU], "memory": [NO_MEMORY], "damage": list(DAMAGE)}
    errors["failed_dependency"] = ["{service}.service has failed"]
    return {
        "causes": _compile(wordings.CAUSES),
        "symptoms": _compile(wordings.SYMPTOMS),
        "errors": (
            *_compile({**ERRORS, **errors}),
            ("line", re.compile(r"\[emerg\] .* in (?P<path>/\S+):(?P<line>\d+)$")),
        ),
        "asides": _compile(asides),
    }


def _longest_match(text: str, table: str) -> tuple[str, re.Match[str]] | None:
    """The longest, since "The chat service is down" also holds "service is down"."""
    matches = [(key, match) for key, pattern in _patterns()[table] if (match := pattern.search(text))]
    return max(matches, key=lambda found: len(found[1][0]), default=None)


@lru_cache(maxsize=1024)
def _read_opening(text: str) -> tuple[_Move, str | None]:
    """The first look, and what the user asked to keep."""
    spared = None
    if (aside := _longest_match(text, "asides")) and aside[1].end() == len(text):
        text, spared = text[: aside[1].start()].rstrip(), aside[1]["name"] if aside[0] == "keep" else None
    kind, slots = "journal", dict[str, str]()
    if known := complaints.recognise(text):
        kind, slots = known[0].look, known[1]
        if service := known[0].service:
            slots = {"service": service, "port": str(names.SERVICE_PORTS[service]), **slots}
    elif lead := _lead_in_a_paste(text):
        return lead, spared
    elif cause := _longest_match(text, "causes"):
        kind, slots = _LOOK_FOR_CAUSE[cause[0]], cause[1].groupdict()
        if kind == "port" and "port" not in slots:
            kind = "status" if "service" in slots else "journal"
    elif symptom := _longest_match(text, "symptoms"):
        kind = "status" if symptom[0] in ("service", "web") else symptom[0]
        slots = {"service": "nginx", **symptom[1].groupdict()}
    if service := slots.get("dependency", slots.get("service")):
        slots["service"] = service.lower()
    return _look(kind, slots, spared), spared


def _lead_in_a_paste(text: str) -> _Move | None:
    if re.search(r"PID .*%CPU", text):
        return _hog(text, None) or _look("journal")
    if lead := _largest_file(text, None) or _listener(text):
        return lead
    if "\n" in text and (move := _answer_to_error(text, None)) and move.look:
        return move
    for pattern, kind in _LOOK_FOR_SUMMARY.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return _look(kind, found.groupdict())
    return None


def _hog(output: str, spared: str | None) -> _Move | None:
    heads: list[str] = []
    for line in output.splitlines():
        row = dict(zip(heads, line.split(), strict=False))
        shares = [float(share) for name in ("%CPU", "%MEM") if re.fullmatch(r"\d+(\.\d)?", share := row.get(name, ""))]
        if max(shares, default=0) >= HOG_PERCENT and "PID" in row and spared not in re.findall(r"\w+", line):
            return _look("process", {"pid": row["PID"]})
        heads = line.split() if "%CPU" in line else heads
    return None


def _listener(output: str) -> _Move | None:
    found = _LISTENER.search(output)
    return _look("process", {"pid": "".join(found.groups(""))}) if found else None


def _largest_file(output: str, spared: str | None) -> _Move | None:
    """The one that looks like junk, or else the first."""
    paths = [path for path in _LISTED_PATH.findall(output) if path != spared]
    suspects = [*filter(_JUNK.fullmatch, paths), *filter(_NEEDED.fullmatch, paths)]
    return _look("file", {"path": suspects[0]}) if suspects else None


def _answer_to_error(output: str, spared: str | None) -> _Move | None:
    for line in reversed(output.splitlines()):
        if re.search(r"(?:^|: )(?:Started .*|recovered)$", line):
            break  # Only what was logged since the service last came right still holds.
        if found := _longest_match(line, "errors"):
            fault, slots = found[0], found[1].groupdict()
            if fault in _LOOK_FOR_ERROR:
                return _look(_LOOK_FOR_ERROR[fault], slots, spared, line)
            return _Move((REPORTS["error"] if fault == "damage" else FIXES[fault]).format_map(slots))
    return None
