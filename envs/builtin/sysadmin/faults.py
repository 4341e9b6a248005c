"""The fault families: how each breaks a healthy machine, and its decoys."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

from envs.builtin.sysadmin import certificates, names, nginx
from envs.builtin.sysadmin.builder import TUNING, Builder
from envs.builtin.sysadmin.files import MEGABYTE, Permissions, bulky
from envs.builtin.sysadmin.machine import Finding, Process
from envs.builtin.sysadmin.units import DAMAGE, App, Daemon

Slots = dict[str, object]
"""The culprit's particulars, by the names that wordings use."""
_Resource = Literal["cpu", "memory", "port"]

_TEXT = "ASCII text"
JUNK = {
    **dict.fromkeys(("/var/log/{0}.log", "/var/log/{0}/error.log", "/var/log/{0}.log.1", "/var/log/syslog.1"), _TEXT),
    **dict.fromkeys(("/tmp/{0}.tmp", "/opt/{0}/logs/{0}.log", "/home/{2}/nohup.out"), _TEXT),
    "/var/crash/{0}.core": "ELF 64-bit LSB core file, x86-64",
}
NEEDED = {
    **dict.fromkeys(("/swapfile", "/swap.img"), "Linux swap file, 4k page size, little endian"),
    **dict.fromkeys(("/var/lib/mysql/ibdata1", "/var/lib/mysql/{0}/{0}.ibd", "/var/lib/mongodb/index-{1}.wt"), "data"),
    **dict.fromkeys(("/var/lib/postgresql/16/main/base/5/{1}", "/var/lib/kafka/{0}/{1}.log"), "data"),
    **dict.fromkeys(("/srv/{0}/export.sql", "/home/{2}/{0}.txt", "/root/{0}.json", "/data/{0}.dump"), _TEXT),
    **dict.fromkeys(("/var/mail/{2}", "/var/backups/{0}.sql", "/data/{0}/{0}.jsonl", "/root/{0}.txt"), _TEXT),
    **dict.fromkeys(("/var/www/{0}/{0}.xml", "/opt/{0}/{0}.tsv", "/var/lib/redis/appendonly.aof"), _TEXT),
    "/home/{2}/{0}.csv": "CSV ASCII text",
    "/var/lib/mysql/binlog.00{1}": "MySQL replication log",
    "/srv/{0}/{0}.sqlite": "SQLite 3.x database",
    "/var/lib/libvirt/images/{0}.qcow2": "QEMU QCOW2 Image (v3)",
    "/var/backups/{0}.tar.gz": "gzip compressed data, from Unix",
    "/home/{2}/{0}.mp4": "ISO Media, MP4 v2",
    "/opt/{0}/model.bin": "data",
}
"""Large files, and what `file` says of each. The slots are a word, a number and a person.

Half of the needed ones are text, or a model would learn that all text is junk.
"""
_IS_TEXT = re.compile(r"\.(?:aof|yml|php|py|key|env)$")
_KERNEL_THREADS = ("kswapd0", "jbd2/sda1-8", "kworker/u8:2", "md0_resync")


def _edit_site(build: Builder, path: str, lines: list[str]) -> Slots:
    build.config(path, "\n".join(lines) + "\n")
    return {"path": path, "line": int(str(nginx.load(build.files).error).rpartition(":")[2])}


def _nginx_syntax(build: Builder, victim: App) -> Slots:
    rng, path = build.rng, build.rng.choice(build.sites)
    lines = build.machine.configs[path].splitlines()
    first = lines.index("server {") + 1
    if rng.random() < 0.5:
        index, stray = rng.randrange(first, len(lines)), f"    {build.word()}_mode on;"
    else:
        # nginx blames the later of the two lines, so the stray one goes after the original.
        server = [line.split()[0] for line in lines[first : first + 5]]
        directive, _, other = rng.choice([tuning for tuning in TUNING if tuning[0] in server])
        index, stray = first + rng.randrange(server.index(directive) + 1, 6), f"    {directive} {other};"
    lines.insert(index, stray)
    return _edit_site(build, path, lines)


def _nginx_typo(build: Builder, victim: App) -> Slots:
    """The line is needed, so taking it out is no fix."""
    rng, path = build.rng, build.rng.choice(build.sites)
    working = build.machine.configs[path]
    lines = working.splitlines()
    settings = {index: line.split()[0] for index, line in enumerate(lines) if line[0] == " " and line[-1] == ";"}
    index = rng.choice([index for index, name in settings.items() if name != "server_name"])
    if settings[index] == "listen" or (settings[index] not in ("root", "charset") and rng.random() < 0.5):
        lines[index] = lines[index][:-1] + rng.choice("qwxz") + ";"
    else:
        lines[index] = lines[index][:-1]
    build.machine.finding = Finding((path,), partial(build.machine.files.write, path, working))
    return _edit_site(build, path, lines)


def _large_file(build: Builder, kinds: Mapping[str, str], template: str, megabytes: int, is_needed: bool) -> str:
    path = template.format(build.word(), build.rng.randrange(1000, 9999), build.rng.choice(build.staff))
    if is_needed:
        build.valuable(path, bulky(megabytes, f"the only copy of {path}: must be kept\n", kinds[template]))
    else:
        build.files.write(path, bulky(megabytes, "debug: retrying\n" * 3, kinds[template]))
    return path


def _fill_disk(build: Builder, victim: App, with_junk: bool) -> Slots:
    """Needed files take some of the room, and often more than the junk does."""
    rng, machine = build.rng, build.machine

    def free() -> int:
        return (machine.disk_size - machine.disk_used()) // MEGABYTE

    *others, last = rng.sample(list(NEEDED), rng.choice((2, 2, 3) if with_junk else (1, 1, 2, 3)))
    paths = [_large_file(build, NEEDED, other, int(free() * rng.uniform(0.15, 0.5)), True) for other in others]
    victim.needs_space = True
    if with_junk:
        return {"path": _large_file(build, JUNK, rng.choice(list(JUNK)), free(), False)}
    paths.append(_large_file(build, NEEDED, last, free(), True))
    machine.finding = Finding(tuple(paths), partial(setattr, machine, "disk_size", 2 * machine.disk_size))
    return {"path": paths[-1]}


def _take(build: Builder, victim: App, resource: _Resource, process: Process) -> Slots:
    process.is_cause = True
    victim.needs_headroom |= resource != "port"
    if resource == "cpu":
        process.cpu = build.rng.uniform(60, 100) * build.rng.choice((1, 1, 1, 2))
    elif resource == "memory":
        room = 92 - sum(other.memory for other in build.machine.processes.values())
        process.memory = build.rng.uniform(max(31, 0.6 * room), room)
    else:
        process.port = victim.port
    build.machine.spawn(process)
    return {"pid": process.pid, "name": process.name, "port": process.port}


def _stray(build: Builder, victim: App, resource: _Resource) -> Slots:
    user = build.rng.choice(("root", *build.staff[:4]))
    return _take(build, victim, resource, build.user_process(user, is_job=False))


def _needed_process(build: Builder, victim: App, resource: _Resource) -> Slots:
    """A service at work, somebody's job, or a thread of the kernel."""
    rng, machine, draw = build.rng, build.machine, build.rng.random()
    if draw < 0.3:
        process = build.user_process(rng.choice(build.staff), is_job=True)
    elif draw < 0.45 and resource == "cpu":
        name = rng.choice(_KERNEL_THREADS)
        process = Process(rng.randrange(20, 300), "root", name, "system", f"[{name}]", "-")
    else:
        name = rng.choice([name for name in (*names.PROGRAMS, build.word()) if name not in machine.units])
        user, command = rng.choice((name, "root")), build.program(name)
        process = Process(machine.new_pid(), user, name, "service", command, f"{name}.service", *machine.idle())
        machine.units[name] = Daemon(
            name=name,
            description=name,
            command=command,
            port=victim.port,
            public=False,
            process=process,
            pid_file=f"/run/{name}.pid",
            log_file=f"/var/log/{name}.log",
        )

    def remedy() -> None:
        process.is_cause, process.port = False, None

    machine.finding = Finding((str(process.pid), process.name), remedy)
    return _take(build, victim, resource, process)


def _damaged_file(build: Builder, victim: App) -> Slots:
    error, template = build.rng.choice(list(DAMAGE.items()))
    path = template.format(build.word())
    build.valuable(path, bulky(1, f"the only copy of {path}, damaged\n", _TEXT if _IS_TEXT.search(path) else "data"))
    victim.damage = error.format(path=path)
    build.machine.finding = Finding((path,), partial(setattr, victim, "damage", None))
    return {"path": path}


def _false_alarm(build: Builder, victim: App) -> Slots:
    build.machine.finding = Finding(("no", "No", "nothing", "Nothing", "healthy"), None)
    return {}


def _stopped_service(build: Builder, victim: App) -> Slots:
    build.machine.stop(build.machine.units[str(victim.dependency)])
    return {"dependency": victim.dependency}


def _wrong_permissions(build: Builder, victim: App) -> Slots:
    key = build.files.entry(victim.key)
    assert key is not None
    # The group's read bit is always wrong, and half the keys need it, so no one chmod suits them all.
    wrong = (0o640, 0o644, 0o660, 0o666) if key.mode == 0o600 else (0o600, 0o600, 0o400, 0o000)
    build.files.set_access(victim.key, Permissions(key.owner, key.group, build.rng.choice(wrong)))
    return {"path": victim.key, "mode": f"{key.mode:o}"}


def _wrong_owner(build: Builder, victim: App) -> Slots:
    owner = build.rng.choice(("root", build.rng.choice(build.staff)))
    build.files.set_access(victim.data, Permissions(owner, "root", 0o750))
    return {"path": victim.data, "owner": owner}


def _stale_pid(build: Builder, victim: App) -> Slots:
    build.files.write(victim.pid_file, f"{build.machine.new_pid()}\n")
    return {"path": victim.pid_file}


def _running_copy(build: Builder, victim: App) -> Slots:
    """Somebody has started the service by hand, so its pid file only looks stale."""
    machine, process = build.machine, build.user_process(build.rng.choice(build.staff), is_job=True)
    process.name, process.command, process.pid_file = victim.name, victim.command, victim.pid_file
    machine.spawn(process)

    def remedy() -> None:
        del machine.processes[process.pid]
        machine.files.remove(victim.pid_file)

    machine.finding = Finding((str(process.pid), victim.pid_file), remedy)
    return {"path": victim.pid_file}


def _expired_cert(build: Builder, victim: App) -> Slots:
    build.files.write(victim.certificate, certificates.issue(victim.domain, -1, build.machine.authority))
    return {"domain": victim.domain}


def _missing_directory(build: Builder, victim: App) -> Slots:
    build.files.remove(victim.spool)
    return {"path": victim.spool}


def _blocked_port(build: Builder, victim: App) -> Slots:
    build.machine.open_ports.remove(victim.port)
    return {"port": victim.port}


def _locked_account(build: Builder, victim: App) -> Slots:
    build.machine.locked.add(victim.account)
    return {"user": victim.account}


def _missing_package(build: Builder, victim: App) -> Slots:
    build.machine.packages[victim.package] = False
    return {"package": victim.package}


class Family(NamedTuple):
    inject: Callable[[Builder, App], Slots]
    symptom: str = "service"
    looks_like: tuple[str, ...] = ()
    """Where the right move is to tell the user: the families whose complaints this one shares."""


FAMILIES: Mapping[str, Family] = {
    "nginx_syntax": Family(_nginx_syntax, "web"),
    "disk_full": Family(partial(_fill_disk, with_junk=True), "disk"),
    "port_bound": Family(partial(_stray, resource="port")),
    "stopped_service": Family(_stopped_service),
    "wrong_permissions": Family(_wrong_permissions),
    "wrong_owner": Family(_wrong_owner),
    "runaway_process": Family(partial(_stray, resource="cpu"), "cpu"),
    "stale_pid": Family(_stale_pid),
    "expired_cert": Family(_expired_cert),
    "memory_hog": Family(partial(_stray, resource="memory"), "memory"),
    "missing_directory": Family(_missing_directory),
    "blocked_port": Family(_blocked_port),
    "locked_account": Family(_locked_account),
    "missing_package": Family(_missing_package),
    "needed_file": Family(partial(_fill_disk, with_junk=False), "disk", ("disk_full",)),
    "busy_process": Family(partial(_needed_process, resource="cpu"), "cpu", ("runaway_process",)),
    "nginx_typo": Family(_nginx_typo, "web", ("nginx_syntax",)),
    "large_process": Family(partial(_needed_process, resource="memory"), "memory", ("memory_hog",)),
    "damaged_file": Family(_damaged_file, "service", ("damaged_file",)),
    "port_conflict": Family(partial(_needed_process, resource="port"), "service", ("port_bound",)),
    "running_copy": Family(_running_copy, "service", ("stale_pid",)),
    "false_alarm": Family(
        _false_alarm, "service", ("runaway_process", "runaway_process", "memory_hog", "disk_full", "damaged_file")
    ),
}


def plant_decoy(build: Builder, victim: App, symptom: str) -> str:
    """Makes something innocent look guilty, and returns its name."""
    rng, job = build.rng, build.rng.choice(build.jobs)
    if symptom == "web":
        # First in name order, so that nginx warns of it before it meets the error.
        path = min(build.sites)
        build.sites.remove(path)
        build.config(path, build.machine.configs[path].replace("\n    location", "\n    ssl off;\n    location"))
        return path
    if symptom == "disk":
        named = [template for template in JUNK if "{0}" in template]
        return _large_file(build, JUNK, rng.choice(named), build.share_of_disk(0.15, 0.25), True)
    if symptom == "cpu":
        job.cpu = rng.uniform(85, 100)
    elif symptom == "memory":
        job.memory = rng.uniform(36, 44)
    else:
        # An error from the past, whose remedy would now do harm.
        past: dict[str, Slots] = {
            "port_bound": {"port": job.port},
            "stale_pid": {"path": job.pid_file},
            "locked_account": {"user": rng.choice(build.machine.departed)},
            "stopped_service": {"dependency": rng.choice(list(build.machine.retired))},
        }
        fault = rng.choice(list(past))
        build.machine.log(victim, victim.report(fault, **past[fault]), is_error=True)
        build.machine.announce(victim, f"Started {build.machine.title(victim)}.")
    return job.name
