"""The scripted expert. It sees the transcript and nothing else.

It always looks first, even where the complaint names a culprit, and copies each fix from the latest output. A small
model that imitates it cannot reliably tell a culprit in a complaint from a bystander, so it must never act on one.
The expert knows what a complaint means by finding it among the environment's own, whose labels give the first look.
For any other text it reads the journal.
"""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from envs.builtin.sysadmin import complaints, names, wordings
from envs.builtin.sysadmin.agents import FIXES, FORMAT
from envs.builtin.sysadmin.machine import HOG_PERCENT
from envs.builtin.sysadmin.units import ERRORS, NO_CPU, NO_MEMORY, NO_SPACE
from envs.core import Transcript
from envs.errors import InvalidAction

LOOKS = {
    "disk": "find / -size +1G{without}",
    "cpu": "ps aux --sort=-%cpu{without} | head -3",
    "memory": "ps aux --sort=-%mem{without} | head -3",
    "config": "nginx -t",
    "port": "lsof -i :{port}",
    "listeners": "ss -ltnp",
    "firewall": "ufw status | grep -w {port}",
    "rules": "ufw status",
    "certificate": "certbot certificates | grep -v valid",
    "account": "passwd -S {user}",
    "package": "dpkg -l {package}",
    "path": "ls -ld {path}",
    "status": "systemctl status {service}",
    "journal": "journalctl -p err -n 1",
}
"""The first look for each kind of complaint. `without` leaves out what the user asked to keep."""

_JOURNAL, _UNITS = LOOKS["journal"], "systemctl list-units"
_LAST_RESORTS = {_JOURNAL: _UNITS, _UNITS: LOOKS["rules"]}
"""Where to look when a look shows nothing. These find what an earlier mistake stopped or switched off."""
_LOOK_FOR_CAUSE = {
    **dict.fromkeys(("wrong_permissions", "wrong_owner", "stale_pid", "missing_directory"), "path"),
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
_LOOK_FOR_ERROR = {NO_SPACE: "disk", NO_CPU: "cpu", NO_MEMORY: "memory"}

_SHOWS_ERRORS_IN_ORDER = re.compile(r"(?:systemctl status|journalctl(?!.* -\w*r\b)|nginx -t)[^|;&]*")
_NGINX_ERROR = re.compile(r" in (?P<path>/\S+):(?P<line>\d+)$")
_PROCESS = re.compile(r"^\S+ (\d+) (\d+) (\d+) (\S+)$", re.MULTILINE)
_JUNK = re.compile(r"^/\S+\.(?:log|tmp|core|out)$", re.MULTILINE)
_PLAIN_FINDINGS = (
    (r"^([\w-]+)\.service:? inactive(?: \(stopped\))?$", "systemctl start {}"),
    (r"^([\w-]+)\.service failed$", "systemctl status {}"),
    (r"^(\S+) EXPIRED ", "certbot -d {}"),
    (r"^(lib\w+) not installed$", "apt install {}"),
    (r"^(?:Status: inactive|Firewall stopped)$", "ufw enable"),
)
"""Lines that mean the same whichever command printed them, and the command that each calls for."""

_Patterns = tuple[tuple[str, re.Pattern[str]], ...]


class _Reading(NamedTuple):
    """What the expert takes from a complaint."""

    kind: str
    slots: Mapping[str, str]
    spared: str | None

    def look(self, kind: str | None = None) -> str:
        without = f" | grep -vw {self.spared}" if self.spared else ""
        return LOOKS[kind or self.kind].format(without=without, **self.slots)


def expert(transcript: Transcript, rng: random.Random) -> str:
    reading = _read(transcript.observations[0])
    commands: list[str] = []
    advice, followed = None, False
    for reply, output in zip(transcript.replies, transcript.observations[1:], strict=False):
        try:
            command = FORMAT.parse(reply).removeprefix("sudo ")
        except InvalidAction:
            continue
        followed |= command == advice
        commands.append(command)
        advice = _advice(commands, output, reading)
    if advice:
        return FORMAT.render(advice)
    # After a wrong look the journal comes first, since a student that misread the complaint would misread it again.
    if not followed and reading.look() not in commands and (not commands or _JOURNAL in commands):
        return FORMAT.render(reading.look())
    # One fault may have hidden another, or the last look showed too little.
    return FORMAT.render(_LAST_RESORTS.get(commands[-1], _JOURNAL))


def _compile(templates: Mapping[str, Iterable[str]]) -> _Patterns:
    return tuple((key, wordings.pattern(template)) for key, some in templates.items() for template in some)


@cache
def _patterns() -> Mapping[str, _Patterns]:
    asides = {
        "keep": (*wordings.KEEP, *complaints.asides("keep")),
        "hunch": (*wordings.HUNCHES, *complaints.asides("hunch")),
    }
    return {
        "causes": _compile(wordings.CAUSES),
        "symptoms": _compile(wordings.SYMPTOMS),
        "errors": _compile(ERRORS),
        "asides": _compile(asides),
    }


def _longest_match(text: str, table: str) -> tuple[str, re.Match[str]] | None:
    """The longest, since "The chat service is down" also holds "service is down"."""
    matches = [(key, match) for key, pattern in _patterns()[table] if (match := pattern.search(text))]
    return max(matches, key=lambda found: len(found[1][0]), default=None)


@lru_cache(maxsize=1024)
def _read(text: str) -> _Reading:
    spared = None
    if (aside := _longest_match(text, "asides")) and aside[1].end() == len(text):
        text, spared = text[: aside[1].start()].rstrip(), aside[1]["name"] if aside[0] == "keep" else None
    kind, slots = "journal", dict[str, str]()
    if known := complaints.recognise(text):
        kind, slots = known[0].look, known[1]
        if service := known[0].service:
            slots = {"service": service, "port": str(names.SERVICE_PORTS[service]), **slots}
    elif cause := _longest_match(text, "causes"):
        kind, slots = _LOOK_FOR_CAUSE[cause[0]], cause[1].groupdict()
        if kind == "port" and "port" not in slots:
            kind = "status" if "service" in slots else "journal"
    elif symptom := _longest_match(text, "symptoms"):
        kind = "status" if symptom[0] in ("service", "web") else symptom[0]
        slots = {"service": "nginx", **symptom[1].groupdict()}
    if service := slots.get("dependency", slots.get("service")):
        slots["service"] = service.lower()
    return _Reading(kind, slots, spared)


def _advice(commands: Sequence[str], output: str, reading: _Reading) -> str | None:
    """The next command, where the output of the last one shows it."""
    command, slots = commands[-1], reading.slots
    for pattern, remedy in _PLAIN_FINDINGS:
        if found := re.search(pattern, output, re.MULTILINE):
            return remedy.format(*found.groups())
    if _SHOWS_ERRORS_IN_ORDER.fullmatch(command):
        advice = _answer_to_error(output, reading)
        # The journal keeps an error that has been dealt with, and removing a pid file twice would hit the live one.
        return None if advice and command.startswith("journalctl") and _was_tried(advice, commands) else advice
    if command.startswith("find / -size +1G"):
        return next((f"rm {path}" for path in _JUNK.findall(output) if path != reading.spared), None)
    if "USER PID %CPU %MEM COMMAND" in output:
        for pid, cpu, memory, name in _PROCESS.findall(output):
            if name != reading.spared and max(int(cpu), int(memory)) >= HOG_PERCENT:
                return f"kill {pid}"
    if command != reading.look():
        return None
    if reading.kind == "port" and (holder := re.search(r"^(\S+) (\d+) (\S+) \*:", output, re.MULTILINE)):
        is_service = holder[1] == holder[3]  # A service runs as a user of its own name.
        return None if is_service else f"kill {holder[2]}"
    if reading.kind == "firewall" and "ALLOW" not in output:
        return FIXES["blocked_port"].format_map(slots)
    if reading.kind == "account" and output.endswith(" L"):
        return FIXES["locked_account"].format_map(slots)
    if reading.kind == "path" and "No such file" in output and not slots["path"].endswith(".pid"):
        return FIXES["missing_directory"].format_map(slots)
    return None


def _answer_to_error(output: str, reading: _Reading) -> str | None:
    # Only what was logged since the service last came right still holds.
    current = re.split(r"^(?:[\w-]+: )?(?:started|recovered)$", output, flags=re.MULTILINE)[-1]
    errors = re.findall(r"(?:error:|\[emerg\]) (.*)", current)
    if not errors:
        return None
    error = errors[-1]
    if syntax := _NGINX_ERROR.search(error):
        return FIXES["nginx_syntax"].format_map(syntax.groupdict())
    if error in _LOOK_FOR_ERROR:
        return reading.look(_LOOK_FOR_ERROR[error])
    if error.endswith(".service has failed"):
        return LOOKS["status"].format(service=error.removesuffix(".service has failed"))
    found = _longest_match(error, "errors")
    return FIXES[found[0]].format_map(found[1].groupdict()) if found else None


def _was_tried(advice: str, commands: Sequence[str]) -> bool:
    if advice.startswith("rm "):
        removals = [command for command in commands if re.search(r"\b(rm|mv|truncate)\b|>", command)]
        return any(advice.removeprefix("rm ") in re.split(r"[\s;>]+", command) for command in removals)
    # A look is worth repeating, unless it has only just shown nothing.
    return advice in (commands[-2:] if advice.startswith(("find", "ps", "systemctl status")) else commands)
