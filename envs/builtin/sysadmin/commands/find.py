"""`find`, over the machine's owners and sizes."""

from __future__ import annotations

import operator
import posixpath
from collections import deque
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from itertools import takewhile

from envs.builtin.sysadmin.commands.call import Call, Command, Failure, byte_count, number, shown
from envs.builtin.sysadmin.commands.editing import changed_mode
from envs.builtin.sysadmin.commands.listing import fill, long_row
from envs.builtin.sysadmin.files import Entry

_Test = Callable[[str, Entry], object]
"""Given a path as it would be printed, and what is there."""

_KINDS = {"f": "file", "d": "directory", "l": "symlink"}
_AGES = ("-mtime", "-atime", "-ctime", "-mmin", "-amin", "-cmin")


def _compare(given: str) -> tuple[Callable[[int, int], bool], str]:
    return {"+": operator.gt, "-": operator.lt}.get(given[:1], operator.eq), given.lstrip("+-")


class _Search:
    """Parses an expression by recursive descent, into one test."""

    def __init__(self, call: Call, words: list[str]) -> None:
        self.call, self.files, self.words = call, call.machine.files, deque(words)
        self.depths = {"-mindepth": 0, "-maxdepth": 99}
        self.acts = False
        self.pruned: list[str] = []
        self.to_delete: list[Entry] = []
        self.batches: list[tuple[list[str], list[str]]] = []
        self.test = self._either()
        if self.words:
            raise Failure(f"unexpected '{self.words[0]}'")

    def execute(self, words: list[str]) -> bool:
        output, errors, status = self.call.execute(words, self.call.cwd)
        self.call.stdout.append(output)
        self.call.stderr.append(errors)
        return status == 0

    def _next(self) -> str:
        if not self.words:
            raise Failure("missing argument")
        return self.words.popleft()

    def _either(self) -> _Test:
        branches: list[list[_Test]] = [[]]
        while self.words and self.words[0] != ")":
            word = self._next()
            if word in ("-o", "-or"):
                branches.append([])
            elif word not in ("-a", "-and"):
                branches[-1].append(self._term(word))
        return lambda name, entry: any(all(test(name, entry) for test in branch) for branch in branches)

    def _term(self, word: str) -> _Test:
        if word in ("!", "-not"):
            negated = self._term(self._next())
            return lambda name, entry: not negated(name, entry)
        if word == "(":
            inner = self._either()
            self._next()
            return inner
        if word in self.depths:
            self.depths[word] = number(self._next())
        if word in (*self.depths, "-xdev", "-mount", "-depth"):
            return lambda name, entry: True
        if word == "-empty":
            return lambda name, entry: not (self.files.children if entry.is_directory else self.files.read)(entry.path)
        if word in ("-print", "-print0", "-printf", "-ls", "-delete", "-exec", "-prune"):
            self.acts |= word != "-prune"
            return self._exec() if word == "-exec" else self._action(word, self._next() if word == "-printf" else "")
        return self._predicate(word, self.words.popleft() if self.words else "")

    def _predicate(self, word: str, value: str) -> _Test:
        compare, amount = _compare(value)
        if word == "-size":
            unit = 1 if amount.endswith("c") else 512 if amount[-1:].isdigit() else byte_count("1" + amount[-1:])
            count = number(amount.rstrip("ckKMGT"))
            return lambda name, entry: compare(-(-self.files.size(entry) // unit), count)
        if word in _AGES:
            # Every file was written just now, by the machine's clock.
            fresh = compare(0, number(amount))
            return lambda name, entry: fresh
        if word == "-perm":
            bits = changed_mode(value.lstrip("-/"), 0)
            if value.startswith("/"):
                return lambda name, entry: entry.mode & bits
            return lambda name, entry: (entry.mode & bits if value.startswith("-") else entry.mode) == bits
        tests: dict[str, _Test] = {
            "-name": lambda name, entry: fnmatchcase(posixpath.basename(name), value),
            "-iname": lambda name, entry: fnmatchcase(posixpath.basename(name).lower(), value.lower()),
            "-path": lambda name, entry: fnmatchcase(name, value),
            "-type": lambda name, entry: entry.kind == _KINDS.get(value),
            "-user": lambda name, entry: entry.owner == value,
            "-group": lambda name, entry: entry.group == value,
        }
        if word not in tests:
            raise Failure(f"unknown predicate '{word}'")
        return tests[word]

    def _action(self, word: str, template: str) -> _Test:
        def act(name: str, entry: Entry) -> bool:
            if word == "-delete":
                self.to_delete.append(entry)
            elif word == "-prune":
                self.pruned.append(entry.path + "/")
            elif word == "-printf":
                fields = {"p": name, "f": posixpath.basename(name), "s": self.files.size(entry), "u": entry.owner}
                self.call.stdout.append(fill(template, {**fields, "g": entry.group, "m": f"{entry.mode:o}"}))
            elif word == "-print0":
                self.call.stdout.append(name + "\0")
            else:
                self.call.report(long_row(self.files, name, entry) if word == "-ls" else name)
            return True

        return act

    def _exec(self) -> _Test:
        command = []
        while (word := self._next()) not in (";", "+"):
            command.append(word)
        if word == ";":
            return lambda name, entry: self.execute([part.replace("{}", name) for part in command])
        names: list[str] = []
        self.batches.append((command[:-1], names))

        def collect(name: str, entry: Entry) -> bool:
            names.append(name)
            return True

        return collect


def _find(call: Call) -> None:
    words = [word for word in call.args if word not in ("-L", "-P", "-H")]
    starts = list(takewhile(lambda word: not word.startswith(("-", "(", "!")), words))
    search, files = _Search(call, words[len(starts) :]), call.machine.files
    call.diagnostic = not search.acts
    for given, top in call.entries(starts or ["."]):
        for entry in files.walk(top):
            depth = 0 if entry is top else entry.path[len(top.path) :].strip("/").count("/") + 1
            within = search.depths["-mindepth"] <= depth <= search.depths["-maxdepth"]
            name = shown(given, top, entry)
            if within and not entry.path.startswith(tuple(search.pruned)) and search.test(name, entry):
                call.say(*[] if search.acts else [name])
    for command, names in search.batches:
        if names:
            search.execute(command + names)
    for entry in reversed(search.to_delete):
        if entry.is_directory and files.children(entry.path):
            call.complain(f"cannot delete '{entry.path}': Directory not empty")
        elif files.entry(entry.path) or files.link(entry.path):
            files.remove(entry.path)


COMMANDS: Mapping[str, Command] = {"find": _find}
