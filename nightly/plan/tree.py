"""The files of a context: listed by .dockerignore's rules, hashed, and copied just as they were hashed."""

import hashlib
import os
import posixpath
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nightly.support.errors import NightlyError, UsageError
from nightly.support.text import fingerprint

_TOKEN = re.compile(r"\*\*/?|\\.|\[[^\]]+\]|.")


class Ignore:
    """The rules of a .dockerignore file. A pattern hides all below what it matches, and the last match decides."""

    def __init__(self, text: str) -> None:
        self.rules: list[tuple[re.Pattern[str], bool]] = []
        for line in text.splitlines():
            pattern = line.strip()
            if pattern and not line.startswith("#"):
                hides = not pattern.startswith("!")
                pattern = posixpath.normpath(pattern.removeprefix("!").strip()).lstrip("/")
                try:
                    self.rules.append((re.compile(_to_regex(pattern) + "(?:/.*)?", re.DOTALL), hides))
                except re.error:
                    raise UsageError(f"{line!r} is not a valid pattern in .dockerignore") from None
        self.has_exceptions = not all(hides for _, hides in self.rules)

    def hides(self, path: str) -> bool:
        """Says whether a path, relative to the context, is left out."""
        return next((hides for rule, hides in reversed(self.rules) if rule.fullmatch(path)), False)


def _to_regex(pattern: str) -> str:
    def translate(token: re.Match[str]) -> str:
        text = token[0]
        if text.startswith("**"):
            bare_suffix = token.start() == 0 and text == "**" and not re.search(r"[*?\[\\]", pattern[2:])
            return ".*" if token.end() == len(pattern) or bare_suffix else "(?:.*/)?"
        if len(text) > 2:
            return text
        return {"*": "[^/]*", "?": "[^/]"}.get(text) or re.escape(text[-1])

    return _TOKEN.sub(translate, pattern)


class Entry(NamedTuple):
    """One file, folder or link of a context."""

    path: str
    mode: int
    content: str  # a file's hash, or a link's target


@dataclass(frozen=True)
class Tree:
    """The files of a context as they were when it was read, and one hash of them all."""

    root: Path
    entries: tuple[Entry, ...]
    hash: str

    @classmethod
    def scan(cls, root: Path, ignore_file: Path, state: Path) -> "Tree":
        """Reads a folder or one file. `.git` at the top and the state folder differ in each run, and are left out."""
        if root.is_file():
            entries: tuple[Entry, ...] = (_entry(root.resolve(), root.name),)
            root = root.parent
        else:
            text = ignore_file.read_text("utf-8-sig", errors="replace") if ignore_file.is_file() else ""
            root = root.resolve()
            entries = tuple(_walk(root, "", Ignore(text), {root / ".git", state}))
        return cls(root, entries, fingerprint(entries))

    def copy_to(self, folder: Path) -> Path:
        """Copies the files to a new folder, so that a `git pull` during the night cannot change what is built."""
        folder.mkdir(parents=True)
        for entry in self.entries:
            target = folder / entry.path
            target.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(entry.mode):
                target.symlink_to(entry.content)
                continue
            if stat.S_ISDIR(entry.mode):
                target.mkdir()
            else:
                shutil.copyfile(self.root / entry.path, target)
            target.chmod(stat.S_IMODE(entry.mode))
            if _entry(target, entry.path) != entry:
                raise NightlyError(f"{self.root / entry.path} changed while the night was starting; run again")
        return folder


def _entry(path: Path, name: str) -> Entry:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return Entry(name, stat.S_IFLNK, os.readlink(path))
    # Write bits for group and others come from the machine's umask, not from the project.
    mode = stat.S_IFMT(mode) | mode & 0o755
    if stat.S_ISDIR(mode):
        return Entry(name, mode | 0o700, "")
    with path.open("rb") as file:
        return Entry(name, mode, hashlib.file_digest(file, "sha256").hexdigest())


def _walk(folder: Path, prefix: str, ignore: Ignore, never: set[Path]) -> Iterator[Entry]:
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        hidden = ignore.hides(name)
        is_folder = path.is_dir() and not path.is_symlink()
        # The ignore file's effect is in the tree; copied along, it would only be applied twice.
        if path in never or name == ".dockerignore":
            continue
        if not hidden and (is_folder or path.is_symlink() or path.is_file()):
            yield _entry(path, name)
        if is_folder and (ignore.has_exceptions or not hidden):
            yield from _walk(path, f"{name}/", ignore, never)
