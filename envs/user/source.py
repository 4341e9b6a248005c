"""Loads a user's Python file afresh, with the files beside it that it imports.

Each load gets a package of its own, and its own `import`. So an edit always takes effect, two folders may both have
a `utils.py`, and nothing in the folder can shadow a library that Gymdeck imports later.
"""

from __future__ import annotations

import ast
import builtins
import hashlib
import importlib
import re
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from envs.errors import BadInput

FILE_SPEC = re.compile(r"(?!\w+://)(?P<path>.+\.py)(?::(?P<name>[^:/\\]*))?")
OUR_PACKAGES = ("envs", "training", "gymdeck")
_OUR_FOLDER = Path(__file__).resolve().parents[2]


def split_spec(spec: str) -> tuple[Path, str]:
    """The file and the class's name in `file.py:Class`. The name is empty when left out."""
    match = FILE_SPEC.fullmatch(spec.strip())
    if match is None:
        raise BadInput(f"{spec!r} does not name a class in a file. Write it as file.py:Class.")
    try:
        return Path(match["path"]).expanduser().resolve(), (match["name"] or "").strip()
    except (ValueError, RuntimeError, OSError) as error:
        raise BadInput(f"{match['path']!r} is not a usable path: {error}") from None


def read_sources(path: Path) -> Mapping[Path, bytes]:
    try:
        if not path.is_file():
            raise BadInput(f"There is no file {path}. Give it as path/to/file.py:Name.")
        return sources_of(path)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.") from None


def hash_of(sources: Mapping[Path, bytes]) -> str:
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest()


class UserSource:
    """One load of `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._package = f"_gymdeck_user_{uuid.uuid4().hex}"
        self._builtins = {**vars(builtins), "__import__": self._import}

    def run(self) -> ModuleType:
        importlib.invalidate_caches()
        package = module_from_spec(ModuleSpec(self._package, None, is_package=True))
        package.__path__ = [str(self.path.parent)]
        sys.modules[self._package] = package
        spec = spec_from_file_location(f"{self._package}.{self.path.stem.replace('.', '_')}", self.path)
        assert spec is not None
        return self._execute(spec)

    def close(self) -> None:
        for name in [name for name in list(sys.modules) if name.startswith(self._package)]:
            sys.modules.pop(name, None)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level:
            full = resolve_name("." * level + name, globals["__package__"])
        elif _is_sibling(self.path, top):
            full = f"{self._package}.{name}"
        else:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = self._module(full)
        for item in fromlist or ():
            if not hasattr(module, item) and PathFinder.find_spec(item, getattr(module, "__path__", [])):
                setattr(module, item, self._module(f"{full}.{item}"))
        return module if fromlist else self._module(f"{self._package}.{top}")

    def _module(self, full: str) -> ModuleType:
        if full in sys.modules:
            return sys.modules[full]
        above, _, last = full.rpartition(".")
        parent = self._module(above)
        if full not in sys.modules:  # a package's __init__ may have just imported it
            spec = PathFinder.find_spec(full, getattr(parent, "__path__", []))
            if spec is None:
                name = full.removeprefix(f"{self._package}.")
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            setattr(parent, last, self._execute(spec))
        return sys.modules[full]

    def _execute(self, spec: ModuleSpec) -> ModuleType:
        module = sys.modules[spec.name] = module_from_spec(spec)
        try:
            if isinstance(spec.loader, SourceFileLoader):
                # Not through the loader: its bytecode cache misses an edit of the same length in the same second.
                vars(module)["__builtins__"] = self._builtins
                code = compile(Path(spec.loader.path).read_bytes(), spec.loader.path, "exec", dont_inherit=True)
                exec(code, vars(module))
            elif spec.loader is not None:
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
        return module


def _is_sibling(path: Path, name: str) -> bool:
    """Whether `import name` in the file at `path` means something in its folder."""
    folder = path.parent
    if name in OUR_PACKAGES and folder == _OUR_FOLDER:
        return False
    if name != path.stem and ((folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file()):
        return True
    # A plain folder, or the file itself, gives way to a library: chess.py may well import chess.
    return (name == path.stem or (folder / name).is_dir()) and name not in sys.modules and find_spec(name) is None


def sources_of(path: Path) -> Mapping[Path, bytes]:
    """The file, and all beside it that it imports, directly or not. Found without running anything."""
    found: dict[Path, bytes] = {}
    pending = [path]
    for file in pending:
        if file not in found and file.is_file():
            found[file] = file.read_bytes()
            for module in _imported(path, file, found[file]):
                pending += [module.parent / f"{module.name}.py", module / "__init__.py"]
    return found


def nodes_of(source: bytes) -> Iterator[ast.AST]:
    """The syntax tree's nodes; none for a broken file, whose error is reported when it is run."""
    try:
        return ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return iter(())


def _imported(main: Path, file: Path, source: bytes) -> Iterator[Path]:
    for node in nodes_of(source):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None)
        for alias in node.names:
            parts = [*(module.split(".") if module else []), *alias.name.split(".")]
            if 0 < level <= len(file.parents) or (not level and _is_sibling(main, parts[0])):
                base = file.parents[level - 1] if level else main.parent
                yield from (base.joinpath(*parts[:count]) for count in range(1, len(parts) + 1))
