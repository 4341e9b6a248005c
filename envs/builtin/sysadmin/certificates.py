"""Certificates as readable text. The signature covers the name and the date, so editing either spoils it."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from envs.core import key_of

NOW = datetime(2025, 6, 10, 9, 30, tzinfo=UTC)
"""The machine's clock, which stands still."""

_FIELDS = re.compile(r"Subject: CN=(\S+)\nNot After: (\d{4}-\d\d-\d\d)\nSignature: (\w+)")


class Certificate(NamedTuple):
    domain: str
    not_after: date
    trusted: bool

    @property
    def expired(self) -> bool:
        return self.not_after < NOW.date()


def issue(domain: str, days: int, authority: int) -> str:
    not_after = NOW.date() + timedelta(days=days)
    fields = f"Subject: CN={domain}\nNot After: {not_after}\nSignature: {key_of(authority, domain, not_after):x}"
    return f"-----BEGIN CERTIFICATE-----\n{fields}\n-----END CERTIFICATE-----\n"


def read(text: str | None, authority: int) -> Certificate | None:
    fields = _FIELDS.search(text or "")
    if fields is None:
        return None
    try:
        not_after = date.fromisoformat(fields[2])
    except ValueError:
        return None
    return Certificate(fields[1], not_after, fields[3] == f"{key_of(authority, fields[1], not_after):x}")
