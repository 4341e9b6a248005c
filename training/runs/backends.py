"""The places where copies of runs are kept: a mounted folder, or a private Hub repository."""

from __future__ import annotations

import os
import re
import shutil
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from envs.errors import BadInput, GymdeckError
from training import hub_client
from training.runs import checkpoints, files

if TYPE_CHECKING:
    from huggingface_hub import HfApi

HUB_PREFIX = "hf://"
_USED = ".storage-used.json"


class Storage(ABC):
    location: str
    """The storage's name, written as in GYMDECK_STORAGE."""

    @abstractmethod
    def prepare(self) -> None:
        """Makes it ready to be written to, or raises."""

    @abstractmethod
    def names(self) -> list[str]:
        """The stored runs."""

    @abstractmethod
    def save(self, folder: Path, name: str) -> None:
        """Makes the stored run equal to `folder`. Cut short, it leaves a run that can still be resumed."""

    @abstractmethod
    def add(self, folder: Path, name: str) -> None:
        """Like `save`, but deletes nothing."""

    @abstractmethod
    def fetch(self, name: str, into: Path) -> None:
        """Copies the stored folder to `into / name`, if there is one."""

    @abstractmethod
    def remove(self, name: str) -> None: ...


def files_of(folder: Path) -> list[Path]:
    """Relative paths, without scratch and tracker files. Manifests and the status follow the files they describe."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "wandb"]
        found += [Path(parent, name).relative_to(folder) for name in names if not name.startswith(".")]
    return sorted(found, key=lambda path: ({checkpoints.MANIFEST: 1, files.STATUS: 2}.get(path.name, 0), path))


class FolderStorage(Storage):
    """A folder, usually on a mounted drive. The runs folder `root` remembers that it has been used.

    An unmounted drive leaves an empty folder or none. Making it again would put the copies on the local disk.
    """

    def __init__(self, folder: Path, root: Path) -> None:
        self.location = str(folder)
        self.folder = folder / "gymdeck-runs"
        self._record = root / _USED

    def _was_used(self) -> bool:
        return files.read_json(self._record) == self.location

    def _require_mounted(self) -> None:
        if self._was_used() and not self.folder.is_dir():
            raise GymdeckError(
                f"{self.folder} held runs before and is now missing, so its drive seems to be unmounted. "
                "Mount it again, or create that folder to start afresh."
            )

    def _remember(self) -> None:
        if self.folder.is_dir() and not self._was_used():
            files.write_json(self._record, self.location)

    def is_new(self) -> bool:
        """Whether the first copy will have to create the location itself."""
        return not self._was_used() and not self.folder.parent.exists()

    def names(self) -> list[str]:
        self._require_mounted()
        self._remember()
        return [path.parent.name for path in self.folder.glob(f"*/{files.STATUS}")]

    def prepare(self) -> None:
        self._require_mounted()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GymdeckError(f"Cannot write to {self.location}: {error.strerror}. Choose another folder.") from None
        self._remember()

    def add(self, folder: Path, name: str) -> None:
        self.prepare()
        stored = self.folder / name
        for relative in files_of(folder):
            self._require_mounted()
            source, target = (folder / relative).stat(), files.version_of(stored / relative)
            if target is None or target[1:] != (source.st_size, source.st_mtime_ns):
                with (folder / relative).open("rb") as old, files.replacing(stored / relative) as new:
                    shutil.copyfileobj(old, new)
                with suppress(OSError):  # A bucket that keeps no times is only copied to more often.
                    os.utime(stored / relative, ns=(source.st_mtime_ns, source.st_mtime_ns))

    def save(self, folder: Path, name: str) -> None:
        self.add(folder, name)
        stored = self.folder / name
        for relative in set(files_of(stored)) - set(files_of(folder)):
            (stored / relative).unlink()
        kept = checkpoints.numbered(folder)
        for step, path in checkpoints.numbered(stored).items():
            if step not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def fetch(self, name: str, into: Path) -> None:
        if (self.folder / name).is_dir():
            shutil.copytree(self.folder / name, into / name, ignore=shutil.ignore_patterns(".*"))

    def remove(self, name: str) -> None:
        self._require_mounted()
        if (self.folder / name).exists():
            shutil.rmtree(self.folder / name)


class HubStorage(Storage):
    """A dataset repository that holds nothing else, since its history is squashed to free pruned checkpoints."""

    _MARK = "gymdeck-storage.txt"

    def __init__(self, repo: str) -> None:
        if not re.fullmatch(hub_client.REPO, repo):
            raise BadInput(f"{repo!r} is not a Hub repository. Write it as {HUB_PREFIX}OWNER/NAME.")
        self.repo = repo
        self.location = HUB_PREFIX + repo

    def _api(self) -> AbstractContextManager[HfApi]:
        return hub_client.connect(f"use the Hub repository {self.repo}")

    def _files(self, api: HfApi) -> list[str]:
        if not api.repo_exists(self.repo, repo_type="dataset"):
            return []
        return api.list_repo_files(self.repo, repo_type="dataset")

    def exists(self) -> bool:
        with self._api() as api:
            return self._MARK in self._files(api)

    def prepare(self) -> None:
        with self._api() as api:
            if not api.repo_exists(self.repo, repo_type="dataset"):  # The Hub limits how often create_repo is called.
                api.create_repo(self.repo, repo_type="dataset", private=True, exist_ok=True)
            if not api.repo_info(self.repo, repo_type="dataset").private:
                raise BadInput(f"{self.repo} is public, and runs hold logs and server addresses. Make it private.")
            held = set(self._files(api)) - {".gitattributes", "README.md"}
            if held and self._MARK not in held:
                raise BadInput(f"{self.repo} holds other files. Name a new repository to keep runs in.")
            if not held:
                note = b"Gymdeck keeps runs here, and squashes this repository's history.\n"
                api.upload_file(path_or_fileobj=note, path_in_repo=self._MARK, repo_id=self.repo, repo_type="dataset")

    def names(self) -> list[str]:
        with self._api() as api:
            paths = [path.split("/") for path in self._files(api)]
        return [path[0] for path in paths if path[1:] == [files.STATUS]]

    def _commit(self, name: str, folder: Path | None, deletes: bool = True) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        local = {f"{name}/{path.as_posix()}": folder / path for path in files_of(folder)} if folder else {}
        self.prepare()
        with self._api() as api:
            held = self._files(api) if deletes else []
            stale = [path for path in held if path.startswith(f"{name}/") and path not in local]
            # Bytes, for files that the worker may be adding to while they are hashed and sent.
            growing = {path: file.read_bytes() for path, file in local.items() if file.suffix in (".jsonl", ".log")}
            adds = [CommitOperationAdd(path, growing.get(path, file)) for path, file in local.items()]
            if adds or stale:
                changes: list[CommitOperationAdd | CommitOperationDelete] = [*adds, *map(CommitOperationDelete, stale)]
                api.create_commit(self.repo, changes, commit_message=f"Update {name}", repo_type="dataset")
            if stale:
                api.super_squash_history(self.repo, repo_type="dataset")

    def save(self, folder: Path, name: str) -> None:
        self._commit(name, folder)

    def add(self, folder: Path, name: str) -> None:
        self._commit(name, folder, deletes=False)

    def fetch(self, name: str, into: Path) -> None:
        with self._api() as api:
            for path in self._files(api):
                if path.startswith(f"{name}/"):
                    api.hf_hub_download(self.repo, path, repo_type="dataset", local_dir=into)

    def remove(self, name: str) -> None:
        self._commit(name, None)
