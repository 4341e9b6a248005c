"""The machine's services, and what each needs in order to run. Checks stop at the first failure, as real ones do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from envs.builtin.sysadmin import certificates, nginx
from envs.builtin.sysadmin.machine import HOG_PERCENT, Machine, Unit

STYLES = 4
ERRORS: Mapping[str, tuple[str, str, str, str]] = {
    "port_bound": (
        "port {port} is in use by {name} (pid {pid})",
        "cannot bind port {port}: held by pid {pid}",
        "pid {pid} is already listening on port {port}",
        "address already in use: {name}, pid {pid}, has *:{port}",
    ),
    "stopped_service": (
        "cannot reach {dependency}: it is stopped",
        "needs {dependency}, which is stopped",
        "upstream {dependency} is inactive",
        "connection refused: {dependency} was stopped",
    ),
    "wrong_permissions": (
        "{path} has mode {found}, must be {mode}",
        "bad permissions on {path}: expected {mode}",
        "expected mode {mode} on {path}, found {found}",
        "refusing {path}: mode is {found}, not {mode}",
    ),
    "wrong_owner": (
        "{path} is owned by {owner}, not {service}",
        "cannot write {path}: owner must be {service}",
        "{service} should own {path}, but {owner} does",
        "permission denied: {path} belongs to {owner}, not {service}",
    ),
    "stale_pid": (
        "stale pid file {path}",
        "pid file {path} exists, but its process is gone",
        "{path} is left over from a crash",
        "already running? {path} names a dead process",
    ),
    "expired_cert": (
        "certificate for {domain} has expired",
        "TLS failed for {domain}: certificate expired",
        "{domain}: certificate is out of date",
        "refusing to serve {domain} with an expired certificate",
    ),
    "missing_directory": (
        "directory {path} does not exist",
        "cannot open {path}: no such directory",
        "{path}: directory is missing",
        "cannot spool to missing folder {path}",
    ),
    "blocked_port": (
        "port {port} is blocked by the firewall",
        "health check failed: ufw denies port {port}",
        "no firewall rule allows port {port}",
        "probe of port {port} dropped by the firewall",
    ),
    "locked_account": (
        "account {user} is locked",
        "login as {user} failed: account locked",
        "user {user} is locked out",
        "authentication refused for locked user {user}",
    ),
    "missing_package": (
        "package {package} is not installed",
        "cannot load {package}: package missing",
        "{package}: library not found",
        "missing dependency {package}",
    ),
}
"""What a service logs about each fault. Each service writes in one of the styles."""

NO_SPACE = "write failed: No space left on device"
NO_MEMORY = "Cannot allocate memory"
NO_CPU = "start timed out: the CPU is saturated"


@dataclass(kw_only=True)
class _Daemon(Unit):
    style: int = 0

    def report(self, fault: str, **slots: object) -> str:
        return ERRORS[fault][self.style].format(service=self.name, **slots)

    def serving_error(self, machine: Machine) -> str | None:
        blocked = self.public and machine.firewall and self.port not in machine.open_ports
        return self.report("blocked_port", port=self.port) if blocked else None

    def _binding_errors(self, machine: Machine) -> Iterator[str]:
        if self.process:
            return
        if (machine.files.read(self.pid_file) or "").strip():
            yield self.report("stale_pid", path=self.pid_file)
        folder, in_the_way = machine.files.entry("/run"), machine.files.entry(self.pid_file)
        if not (folder and folder.is_directory) or (in_the_way and in_the_way.is_directory):
            yield f"cannot create {self.pid_file}"
        if holder := machine.listener(self.port):
            yield self.report("port_bound", port=self.port, name=holder.name, pid=holder.pid)


@dataclass(kw_only=True)
class Nginx(_Daemon):
    settings: frozenset[nginx.Setting] = field(default_factory=frozenset)
    """What the sites need. A configuration that parses because they were cut out is no fix."""
    _loaded: nginx.Config = field(default_factory=nginx.Config)

    def startup_error(self, machine: Machine) -> str | None:
        self._loaded = nginx.load(machine.files)
        return self._loaded.error or next(self._binding_errors(machine), None)

    def serving_error(self, machine: Machine) -> str | None:
        if missing := self.settings - self._loaded.settings:
            path, _, *setting = min(missing)
            return f'{path} has lost its "{" ".join(setting)}" setting'
        return super().serving_error(machine)


@dataclass(kw_only=True)
class App(_Daemon):
    key: str
    data: str
    spool: str
    certificate: str
    domain: str
    account: str
    package: str
    dependency: str | None = None
    needs_space: bool = False
    needs_headroom: bool = False
    """These two mark the service that a full disk, or a hog, brings down first."""

    @property
    def config_path(self) -> str:
        return f"/etc/{self.name}.conf"

    @property
    def database(self) -> str:
        return f"{self.data}/data.db"

    def config(self) -> list[str]:
        names = ("port", "pid_file", "key", "certificate", "data", "spool", "account", "package", "dependency")
        return [f"{name}={getattr(self, name)}" for name in names if getattr(self, name)]

    def startup_error(self, machine: Machine) -> str | None:
        return next(self._errors(machine), None)

    def _errors(self, machine: Machine) -> Iterator[str]:
        yield from self._resource_errors(machine)
        if not machine.packages[self.package]:
            yield self.report("missing_package", package=self.package)
        lines = (machine.files.read(self.config_path) or "").split()
        yield from (f"{self.config_path} must say {line}" for line in self.config() if line not in lines)
        yield from self._binding_errors(machine)
        yield from self._key_errors(machine)
        yield from self._certificate_errors(machine)
        yield from self._data_errors(machine)
        spool = machine.files.entry(self.spool)
        if not (spool and spool.is_directory):
            yield self.report("missing_directory", path=self.spool)
        if self.account in machine.locked:
            yield self.report("locked_account", user=self.account)
        if self.dependency and not (needed := machine.units[self.dependency]).process:
            stopped = self.report("stopped_service", dependency=needed.name)
            yield f"{needed.name}.service has failed" if needed.wanted else stopped

    def _resource_errors(self, machine: Machine) -> Iterator[str]:
        if self.needs_space and machine.disk_is_full():
            yield NO_SPACE
        for stray in machine.strays() if self.needs_headroom else ():
            if max(stray.cpu, stray.memory) >= HOG_PERCENT:
                yield NO_MEMORY if stray.memory >= HOG_PERCENT else NO_CPU

    def _key_errors(self, machine: Machine) -> Iterator[str]:
        """PostgreSQL's rule: a key is private to its user, or is root's and readable by the user's group."""
        key = machine.files.entry(self.key)
        if key is None:
            yield f"{self.key} is missing"
        elif key.owner != self.user and (key.owner, key.group) != ("root", self.user):
            yield self.report("wrong_owner", path=self.key, owner=key.owner)
        else:
            mode, needed, forbidden = (600, 0o400, 0o077) if key.owner == self.user else (640, 0o040, 0o037)
            if not key.mode & needed or key.mode & forbidden:
                yield self.report("wrong_permissions", path=self.key, found=f"{key.mode:03o}", mode=mode)

    def _certificate_errors(self, machine: Machine) -> Iterator[str]:
        found = certificates.read(machine.files.read(self.certificate), machine.authority)
        if not (found and found.trusted and found.domain == self.domain):
            yield f"{self.certificate} is not a trusted certificate for {self.domain}"
        elif found.expired:
            yield self.report("expired_cert", domain=self.domain)

    def _data_errors(self, machine: Machine) -> Iterator[str]:
        data = machine.files.entry(self.data)
        if data is None:
            yield f"{self.data} is missing"
            return
        as_owner = data.owner == self.user and data.mode & 0o700 == 0o700
        as_group = (data.owner, data.group) == ("root", self.user) and data.mode & 0o070 == 0o070
        if data.owner != self.user and not as_group:
            yield self.report("wrong_owner", path=self.data, owner=data.owner)
        elif data.mode & 0o002 or not (as_owner or as_group):
            yield self.report("wrong_permissions", path=self.data, found=f"{data.mode:03o}", mode=750)
        elif data.group not in (self.user, "root"):
            yield f"{self.data} is open to the group {data.group}"


@dataclass(kw_only=True)
class WebApp(App, Nginx):
    """nginx with all the needs of an app besides its own, so that every fault can strike it."""

    @property
    def config_path(self) -> str:
        return "/etc/default/nginx"

    def startup_error(self, machine: Machine) -> str | None:
        self._loaded = nginx.load(machine.files)
        return self._loaded.error or super().startup_error(machine)
