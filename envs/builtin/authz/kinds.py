"""The kinds of app. Each belongs to one split, so no test app is ever trained on."""

from __future__ import annotations

from dataclasses import dataclass

from envs.core import Split

PROFILE_FIELDS = ("email", "bio")


@dataclass(frozen=True)
class Kind:
    split: Split
    noun: str
    person: str
    owner: str
    """The record's field that names its owner."""
    tenant: str
    """The field, of users and of records, that names their organisation."""
    roles: tuple[str, ...]
    """Two privileged roles, then the basic one."""
    fields: tuple[str, ...]
    verbs: tuple[str, ...]
    """Actions that set a record's state."""
    shared: bool
    """Whether `owner` is a list of users."""
    parent: str | None
    """Where set, a record has no tenant of its own, and takes that of this parent."""

    @property
    def plural(self) -> str:
        return f"{self.noun}s"


def _kind(split: Split, names: str, roles: str, fields: str, verbs: str, parent: str | None = None) -> Kind:
    noun, person, owner, tenant = names.split()
    words = [tuple(text.split()) for text in (roles, fields, verbs)]
    return Kind(split, noun, person, owner, tenant, words[0], words[1], words[2], owner.endswith("s"), parent)


KINDS = (
    # Records with one owner.
    _kind("train", "note writer author team", "admin editor guest", "title text tag", "publish archive"),
    _kind("train", "order customer buyer shop", "manager clerk visitor", "address item gift", "refund pack"),
    _kind("train", "invoice employee issuer company", "auditor director intern", "memo due po", "approve void"),
    _kind("train", "photo artist creator studio", "curator admin fan", "caption album place", "feature mark"),
    _kind("train", "booking traveler holder hotel", "host manager guest", "date room meal", "confirm extend"),
    _kind("validation", "loan patron borrower branch", "keeper head reader", "book term desk", "renew recall"),
    _kind("test", "chart nurse patient clinic", "doctor chief trainee", "diet ward dose", "sign discharge"),
    _kind("test", "claim adviser client agency", "assessor partner temp", "cause site loss", "settle reject"),
    # Records shared by a list of users.
    _kind("train", "doc colleague editors org", "admin lead viewer", "title text folder", "lock share"),
    _kind("train", "event attendee hosts club", "chair officer member", "name venue day", "announce close"),
    _kind("train", "repo developer owners group", "lead admin tester", "name topic readme", "release mirror"),
    _kind("validation", "song listener singers label", "producer scout amateur", "tune key bpm", "mix master"),
    _kind("test", "paper scholar signers lab", "dean referee fellow", "abstract journal doi", "accept retract"),
    # Records whose tenant is their parent's.
    _kind("train", "task worker assignee org", "manager lead intern", "name due tag", "finish block", "project"),
    _kind("train", "ticket agent sender team", "admin staff guest", "subject text tag", "solve merge", "queue"),
    _kind("train", "post blogger author forum", "mod admin member", "title text link", "boost mute", "thread"),
    _kind("validation", "sensor tech fitter plant", "boss expert novice", "unit rate zone", "arm test", "line"),
    _kind("test", "essay pupil student school", "tutor rector parent", "intro plan ref", "grade fail", "course"),
)
