"""Which addresses may be contacted, and who may see a credential."""

from __future__ import annotations

import ipaddress
import re
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from envs.errors import BadInput
from envs.remote.net.address import is_space_app
from envs.user.time_limit import pause

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_METADATA_SERVICES = (ipaddress.ip_address("fd00:ec2::254"), ipaddress.ip_address("100.100.100.200"))
_HEADER = re.compile(r"([A-Za-z][\w-]*):\s+(.+)|(authorization|cookie|[a-z]+(?:-[a-z]+)+):(.+)", re.IGNORECASE)
_SHORTEST_SCRUBBED = 8


def _resolve(host: str, port: int) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def _space_info(space: str, token: str | None) -> Any:
    from huggingface_hub import HfApi

    return HfApi().space_info(space, token=token, timeout=30)


def _hub() -> str | None:
    from huggingface_hub import constants

    return None if constants.HF_HUB_OFFLINE else constants.ENDPOINT


def _saved_token() -> str | None:
    from huggingface_hub import get_token

    return get_token()


def _forbidden(text: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    return address.is_link_local or address in _METADATA_SERVICES


@dataclass(frozen=True)
class Network:
    """Everything outside the process that the client touches, so that tests can stand in for it."""

    resolve: Callable[[str, int], list[str]] = _resolve
    dial: Callable[[tuple[str, int], float], socket.socket] = socket.create_connection
    sleep: Callable[[float], None] = pause
    clock: Callable[[], float] = time.monotonic
    space_info: Callable[[str, str | None], Any] = _space_info
    saved_token: Callable[[], str | None] = _saved_token
    hub: Callable[[], str | None] = _hub

    def allowed(self, host: str, port: int) -> list[str]:
        addresses = [address for address in self.resolve(host, port) if not _forbidden(address)]
        if not addresses:
            raise BadInput(
                f"{host} is a link-local address, where clouds keep their credentials, so it is never contacted. "
                "Give the server's ordinary address."
            )
        return addresses

    def open(self, host: str, port: int, timeout: float) -> socket.socket:
        """Dials the very addresses that were checked, so a second DNS answer cannot swap them."""
        *others, last = self.allowed(host, port)[:4]
        for address in others:
            try:
                return self.dial((address, port), timeout / (len(others) + 1))
            except OSError:
                continue
        return self.dial((last, port), timeout / (len(others) + 1))


def origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


@dataclass(frozen=True)
class Credential:
    """A header that goes to one origin and nowhere else."""

    url: str
    name: str
    value: str = field(repr=False)

    @classmethod
    def parse(cls, text: str | None, url: str) -> Credential | None:
        text = (text or "").strip()
        if not text:
            return None
        if not (text.isascii() and text.isprintable()):
            raise BadInput("The server's token must be one line of plain characters: a token, or `Name: value`.")
        if header := _HEADER.fullmatch(text):
            name, value = (part.strip() for part in header.groups() if part)
        else:
            name, value = "Authorization", text if re.match(r"(?i)(bearer|basic|token) ", text) else f"Bearer {text}"
            if value.split()[-1].startswith("hf_"):
                name = "X-HF-Authorization"
        if name.lower() == "x-hf-authorization" and not is_space_app(url):
            raise BadInput(
                "That is a Hugging Face token, and this server is not a Space, so it was not sent. "
                "Give the server's own token, or none."
            )
        return cls(url, name, value)

    def headers_for(self, url: str) -> dict[str, str]:
        own, asked = origin(self.url), origin(url)
        upgraded = own == ("http", own[1], 80) and asked == ("https", own[1], 443)
        return {self.name: self.value} if asked == own or upgraded else {}

    def scrub(self, text: str) -> str:
        """Servers echo tokens in their errors, and whatever they say may end in a log."""
        secret = self.value.split()[-1]
        return text.replace(secret, "[hidden]") if len(secret) >= _SHORTEST_SCRUBBED else text
