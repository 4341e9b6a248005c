"""Scripted agents. They see what a model sees, and nothing else."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Mapping
from functools import cache

from envs.actions import TaggedText
from envs.builtin.sysadmin import wordings
from envs.builtin.sysadmin.units import ERRORS
from envs.core import Transcript
from envs.errors import InvalidAction

FORMAT = TaggedText("bash", "command")

_FIXES = {
    "nginx_syntax": "sed -i {line}d {path}",
    "disk_full": "rm {path}",
    "port_bound": "kill {pid}",
    "stopped_service": "systemctl start {dependency}",
    "wrong_permissions": "chmod {mode} {path}",
    "wrong_owner": "chown {service} {path}",
    "runaway_process": "kill {pid}",
    "stale_pid": "rm {path}",
    "expired_cert": "certbot -d {domain}",
    "memory_hog": "kill {pid}",
    "missing_directory": "mkdir {path}",
    "blocked_port": "ufw allow {port}",
    "locked_account": "passwd -u {user}",
    "missing_package": "apt install {package}",
}
_WEB, _DISK = "nginx -t", "find / -size +1G"
_CPU, _MEMORY = "ps aux --sort=-%cpu | head -3", "ps aux --sort=-%mem | head -3"
_FAILED, _STATUS = "systemctl --failed", "systemctl status "
_LOOKS = (
    (r"\b(nginx|web ?site|web server)\b", _WEB),
    (r"\b(disk|space)\b", _DISK),
    (r"\b(memory|ram)\b", _MEMORY),
    (r"\b(cpu|load)\b", _CPU),
)
_NGINX_ERROR = re.compile(r"(?:\[emerg\]|^error:).* in (?P<path>/\S+):(?P<line>\d+)$", re.MULTILINE)
_PROCESS = re.compile(r"^\S+ (\d+) (\d+) (\d+) (\S+)$", re.MULTILINE)
_JUNK = re.compile(r"^/\S+\.(?:log|tmp|core|out)$", re.MULTILINE)
_HOG_PERCENT = 30


def expert(transcript: Transcript, rng: random.Random) -> str:
    """Fixes a culprit as soon as one is named, and otherwise looks where the symptom points."""
    complaint, latest = transcript.observations[0], transcript.observations[-1]
    commands = [_command(reply) for reply in transcript.replies]
    named = _fix(complaint, _causes())
    if named and named not in commands:
        return FORMAT.render(named)
    if commands and (lead := _follow(commands[-1], latest, complaint)):
        return FORMAT.render(lead)
    first = _first_look(complaint)
    if first not in commands:
        return FORMAT.render(first)
    # One fault may have hidden another: see how the service is now, and failing that what else is down.
    status = next((command for command in reversed(commands) if command.startswith(_STATUS)), None)
    if commands[-1] == _FAILED:
        return FORMAT.render(first if first != _FAILED else "journalctl -n 5")
    return FORMAT.render(status if status and status != commands[-1] else _FAILED)


def random_agent(transcript: Transcript, rng: random.Random) -> str:
    """A look, or a remedy aimed at any word, number or path that it has seen."""
    seen = " ".join(transcript.observations)
    word, number, path = (
        rng.choice(re.findall(shape, seen) or [fallback])
        for shape, fallback in ((r"[a-z]{3,}", "nginx"), (r"\d+", "80"), (r"/[\w/.-]*\w", "/tmp"))
    )
    if rng.random() < 0.5:
        return FORMAT.render(rng.choice((_WEB, _DISK, _CPU, _FAILED, _STATUS + word, "df -h", "ss -ltnp", "ls")))
    slots = dict.fromkeys(("dependency", "service", "domain", "user", "package"), word)
    slots |= {"pid": number, "port": number, "line": number, "mode": rng.choice(("600", "644", "755")), "path": path}
    return FORMAT.render(rng.choice(list(_FIXES.values())).format_map(slots))


def _command(reply: str) -> str:
    try:
        return FORMAT.parse(reply)
    except InvalidAction:
        return ""


_Patterns = tuple[tuple[str, re.Pattern[str]], ...]


def _compile(templates: Mapping[str, Iterable[str]]) -> _Patterns:
    return tuple((key, wordings.pattern(template)) for key, some in templates.items() for template in some)


@cache
def _causes() -> _Patterns:
    return _compile(wordings.CAUSES)


@cache
def _errors() -> _Patterns:
    return _compile(ERRORS)


@cache
def _service_symptoms() -> _Patterns:
    return _compile({"service": wordings.SYMPTOMS["service"]})


def _best(text: str, patterns: _Patterns) -> tuple[str, dict[str, str]] | None:
    """The longest match, since "The chat service is down" also holds "service is down"."""
    matches = [(key, match) for key, pattern in patterns if (match := pattern.search(text))]
    if not matches:
        return None
    key, match = max(matches, key=lambda found: len(found[1][0]))
    return key, match.groupdict()


def _fix(text: str, patterns: _Patterns) -> str | None:
    found = _best(text, patterns)
    return _FIXES[found[0]].format_map(found[1]) if found else None


def _first_look(complaint: str) -> str:
    for keywords, look in _LOOKS:
        if re.search(keywords, complaint, re.IGNORECASE):
            return look
    found = _best(complaint, _service_symptoms())
    return _STATUS + found[1]["service"] if found else _FAILED


def _follow(command: str, output: str, complaint: str) -> str | None:
    """The next command, where the output of the last one shows it."""
    spared = set(re.findall(r"[\w/.-]*\w", complaint))
    if command == _DISK:
        return next((f"rm {path}" for path in _JUNK.findall(output) if path not in spared), None)
    if command in (_CPU, _MEMORY):
        for pid, cpu, memory, name in _PROCESS.findall(output):
            if name not in spared and float(cpu if command == _CPU else memory) >= _HOG_PERCENT:
                return f"kill {pid}"
        return None
    if command == _FAILED:
        failed = re.search(r"^(\w+)\.service failed", output, re.MULTILINE)
        return _STATUS + failed[1] if failed else None
    # Only what was logged since the service last came right still holds.
    current = re.split(r"^(?:started|recovered)$", output, flags=re.MULTILINE)[-1]
    errors = [line for line in current.splitlines() if line.startswith(("error:", "nginx: [emerg]"))]
    if errors and (syntax := _NGINX_ERROR.search(errors[-1])):
        return _FIXES["nginx_syntax"].format_map(syntax.groupdict())
    return _fix(errors[-1], _errors()) if errors else None
