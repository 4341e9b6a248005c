"""Copies of runs that outlast the disk: in a mounted folder, or in a private Hub repository.

Live files stay local, because a mounted bucket may upload only on close and cannot be trusted with locks.
"""

from __future__ import annotations

import os
import re
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from envs.errors import BadInput, GymdeckError
from training import hub_client
from training.runs import checkpoints, files
from training.runs.reader import Run, list_runs
from training.runs.status import COPIED, Status

if TYPE_CHECKING:
    from huggingface_hub import HfApi

    from training.runs.writer import RunWriter

SPACE_DISK = Path("/data")
_HUB = "hf://"
_CHOICE = ".storage.json"
_USED = ".storage-used.json"
_SNAPSHOT = ".snapshot"
_COPYING = ".copying"


class Storage(ABC):
    location: str
    """The storage's name, written as in GYMDECK_STORAGE."""

    @abstractmethod
    def names(self) -> list[str]:
        """The stored runs."""

    @abstractmethod
    def save(self, folder: Path, name: str) -> None:
        """Makes the stored run equal to `folder`. Cut short, it leaves a run that can still be resumed."""

    @abstractmethod
    def fetch(self, name: str, into: Path) -> None:
        """Copies the stored run to `into / name`."""

    @abstractmethod
    def remove(self, name: str) -> None: ...


def _files_of(folder: Path) -> list[Path]:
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

    def save(self, folder: Path, name: str) -> None:
        self._require_mounted()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._remember()
        stored, wanted = self.folder / name, _files_of(folder)
        for relative in wanted:
            self._require_mounted()
            source, target = (folder / relative).stat(), files.version_of(stored / relative)
            if target is None or target[1:] != (source.st_size, source.st_mtime_ns):
                with (folder / relative).open("rb") as old, files.replacing(stored / relative) as new:
                    shutil.copyfileobj(old, new)
                with suppress(OSError):  # A bucket that keeps no times is only copied to more often.
                    os.utime(stored / relative, ns=(source.st_mtime_ns, source.st_mtime_ns))
        for relative in set(_files_of(stored)) - set(wanted):
            (stored / relative).unlink()
        kept = checkpoints.numbered(folder)
        for step, path in checkpoints.numbered(stored).items():
            if step not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def fetch(self, name: str, into: Path) -> None:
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
            raise BadInput(f"{repo!r} is not a Hub repository. Write it as {_HUB}OWNER/NAME.")
        self.repo = repo
        self.location = _HUB + repo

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

    def _replace(self, name: str, local: dict[str, Path]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        self.prepare()
        with self._api() as api:
            stale = [path for path in self._files(api) if path.startswith(f"{name}/") and path not in local]
            # Bytes, for files that the worker may be adding to while they are hashed and sent.
            growing = {path: file.read_bytes() for path, file in local.items() if file.suffix in (".jsonl", ".log")}
            adds = [CommitOperationAdd(path, growing.get(path, file)) for path, file in local.items()]
            if adds or stale:
                changes: list[CommitOperationAdd | CommitOperationDelete] = [*adds, *map(CommitOperationDelete, stale)]
                api.create_commit(self.repo, changes, commit_message=f"Update {name}", repo_type="dataset")
            if stale:
                api.super_squash_history(self.repo, repo_type="dataset")

    def save(self, folder: Path, name: str) -> None:
        self._replace(name, {f"{name}/{path.as_posix()}": folder / path for path in _files_of(folder)})

    def fetch(self, name: str, into: Path) -> None:
        with self._api() as api:
            for path in self._files(api):
                if path.startswith(f"{name}/"):
                    api.hf_hub_download(self.repo, path, repo_type="dataset", local_dir=into)

    def remove(self, name: str) -> None:
        self._replace(name, {})


def find_storage(root: Path) -> Storage | None:
    """GYMDECK_STORAGE; else a Space's mounted /data; else the Hub repository chosen for this runs folder."""
    location = os.environ.get("GYMDECK_STORAGE", "").strip()
    if not location and os.environ.get("SPACE_ID") and os.path.ismount(SPACE_DISK) and os.access(SPACE_DISK, os.W_OK):
        location = str(SPACE_DISK)
    if not location and isinstance(chosen := files.read_json(root / _CHOICE), str):
        location = chosen
    if location.startswith(_HUB):
        return HubStorage(location.removeprefix(_HUB).removeprefix("datasets/").strip("/"))
    return FolderStorage(Path(location).expanduser().absolute(), root) if location else None


def choose(root: Path, storage: Storage) -> None:
    files.write_json(root / _CHOICE, storage.location)


def _stored_name(run: Run) -> str:
    """The stored name includes the run's id, because folders given with --out often share one name."""
    return run.name if run.name.endswith(run.id) else f"{run.name}-{run.id}"


def _snapshot(run: Run, name: str) -> Path:
    """Hard links to the run's files, which can be copied at leisure while the worker prunes and goes on."""
    snapshot = run.path / name
    shutil.rmtree(snapshot, ignore_errors=True)
    for relative in _files_of(run.path):
        (snapshot / relative).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            try:
                os.link(run.path / relative, snapshot / relative)
            except OSError:
                shutil.copy2(run.path / relative, snapshot / relative)
    return snapshot


def save(run: Run, storage: Storage, status: Status | None = None) -> None:
    """Copies a run that is not being written to. `status` is stored in place of the run's own."""
    snapshot = _snapshot(run, _SNAPSHOT)
    try:
        if status:
            files.write_json(snapshot / files.STATUS, status.model_dump())
        storage.save(snapshot, _stored_name(run))
    finally:
        shutil.rmtree(snapshot, ignore_errors=True)


def forget(run: Run) -> None:
    if storage := find_storage(run.path.parent):
        storage.remove(_stored_name(run))


def restore(root: Path, storage: Storage) -> list[Run]:
    """Brings back the stored runs that `root` lacks."""
    here = {name for run in list_runs(root) for name in (run.name, _stored_name(run))}
    restored, staging = [], root / ".restoring"
    for name in sorted(set(storage.names()) - here):
        if name.startswith(".") or (root / name).exists():
            continue
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        storage.fetch(name, staging)
        status = Run(staging / name).stored_status
        if status.live or status.error == COPIED:
            error = "The machine restarted during this run, which was restored from storage. Resume it to continue."
            gone = status.but(state="failed", error=error, worker=None, pid=None)
            files.write_json(staging / name / files.STATUS, gone.model_dump())
        restored.append(Run((staging / name).rename(root / name)))
    shutil.rmtree(staging, ignore_errors=True)
    return restored


def is_copying(path: Path) -> bool:
    """Whether the worker has done its work, and is making its last copy."""
    return (path / _COPYING).exists()


class Mirror:
    """Copies a live run in the background. A failure is a notice, never the end of the run."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._lock = threading.Lock()
        self._waiting: Path | None = None
        self._thread: threading.Thread | None = None
        self._count = 0
        self._storage: Storage | None = None
        (writer.path / _COPYING).unlink(missing_ok=True)
        for left_over in writer.path.glob(f"{_SNAPSHOT}*"):
            shutil.rmtree(left_over, ignore_errors=True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, GymdeckError) as error:
            with suppress(OSError):
                self._writer.notice("storage", f"The run could not be copied to lasting storage: {error}")

    def _find(self) -> Storage | None:
        """A Space's /data stops being found when it is unmounted. It is kept, so that the failed copy is reported."""
        self._storage = find_storage(self._writer.path.parent) or self._storage
        if isinstance(self._storage, FolderStorage) and self._storage.is_new():
            self._writer.notice(
                "storage_created",
                f"The storage folder {self._storage.location} did not exist, so it is created as an ordinary folder. "
                "If a drive should be mounted there, it is not, and the copies will not outlast this disk.",
            )
        return self._storage

    def soon(self) -> None:
        """Of the snapshots taken while a copy is under way, only the last is copied."""
        with self._reporting(), self._lock:
            if storage := self._find():
                self._count += 1
                outdated, self._waiting = self._waiting, _snapshot(self._writer.run, f"{_SNAPSHOT}{self._count}")
                if outdated:
                    shutil.rmtree(outdated, ignore_errors=True)
                if self._thread is None:
                    self._thread = threading.Thread(target=self._copy, args=(storage,), daemon=True)
                    self._thread.start()

    def _copy(self, storage: Storage) -> None:
        while True:
            with self._lock:
                snapshot, self._waiting = self._waiting, None
                if snapshot is None:
                    self._thread = None
                    return
            with self._reporting():
                storage.save(snapshot, _stored_name(self._writer.run))
                self._writer.withdraw_notice("storage")
            shutil.rmtree(snapshot, ignore_errors=True)

    def finish(self, status: Status) -> bool:
        """Makes the last copy, with the status that the run is about to have. Returns whether the run is stored."""
        with self._reporting():
            if storage := self._find():
                try:
                    (self._writer.path / _COPYING).touch()
                    if thread := self._thread:
                        thread.join()
                    self._writer.withdraw_notice("storage")
                    save(self._writer.run, storage, status)
                    return True
                finally:
                    (self._writer.path / _COPYING).unlink(missing_ok=True)
        return False
