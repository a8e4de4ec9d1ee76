"""The files of a context: listed by .dockerignore's rules, hashed, and copied just as they were hashed."""

import hashlib
import os
import posixpath
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nightly.config import shipped
from nightly.support.errors import NightlyError, UsageError
from nightly.support.stop import Once
from nightly.support.text import fingerprint

_USUAL_FOLDER = stat.S_IFDIR | 0o755
_TOKEN = re.compile(r"\*\*/?|\\.|\[[^\]]+\]|.")


class Ignore:
    """The rules of a .dockerignore file. A pattern hides all below what it matches, and the last match decides."""

    def __init__(self, text: str) -> None:
        self.rules: list[tuple[re.Pattern[str], bool]] = []
        self._exceptions: list[str] = []
        for line in text.splitlines():
            pattern = line.strip()
            if pattern and not line.startswith("#"):
                hides = not pattern.startswith("!")
                pattern = posixpath.normpath(pattern.removeprefix("!").strip()).lstrip("/")
                self._exceptions += [] if hides else [pattern]
                try:
                    self.rules.append((re.compile(_to_regex(pattern) + "(?:/.*)?", re.DOTALL), hides))
                except re.error:
                    raise UsageError(f"{line!r} is not a valid pattern in .dockerignore") from None

    def may_let_through(self, folder: str) -> bool:
        """Says whether an exception could match something in a hidden folder."""
        for pattern in self._exceptions:
            start = re.split(r"[*?\[\\]", pattern)[0]
            if start.startswith(f"{folder}/") or f"{folder}/".startswith(f"{start}/"):
                return True
            if start != pattern and f"{folder}/".startswith(start):
                return True
        return False

    def hides(self, path: str) -> bool:
        """Says whether a path, relative to the context, is left out."""
        return next((hides for rule, hides in reversed(self.rules) if rule.fullmatch(path)), False)


def _to_regex(pattern: str) -> str:
    def translate(token: re.Match[str]) -> str:
        text = token[0]
        if text.startswith("**"):
            # As in Docker, `**` before plain text at the start is a test of the path's end.
            bare_suffix = token.start() == 0 and text == "**" and not re.search(r"[*?\[\\]", pattern[2:])
            return ".*" if token.end() == len(pattern) or bare_suffix else "(?:.*/)?"
        if len(text) > 2:  # a set such as [a-z]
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
    entries: tuple[Entry, ...] = field(compare=False)  # the hash stands for them
    hash: str

    @classmethod
    def scan(cls, root: Path, ignore_file: Path, state: Path) -> "Tree":
        """Reads a folder or one file. `.git` at the top and the state folder differ in each run, and are left out."""
        if root.is_file():
            entries: tuple[Entry, ...] = (_entry(root.resolve(), root.name, root.parent.stat().st_mode),)
            root = root.parent
        else:
            text = ignore_file.read_text("utf-8-sig", errors="replace") if ignore_file.is_file() else ""
            root = root.resolve()
            entries = tuple(_walk(root, "", Ignore(text), {root / ".git", state}, root.stat().st_mode))
        if shipped.contains(root):
            entries = tuple(_as_shipped(root, entry) for entry in entries)
        return cls(root, entries, fingerprint(entries))

    @property
    def files(self) -> list[Entry]:
        """The entries that are no folders."""
        return [entry for entry in self.entries if not stat.S_ISDIR(entry.mode)]

    def copy_to(self, folder: Path) -> Path:
        """Copies the files to a new folder, so that a `git pull` during the night cannot change what is built."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        _make_folder(folder)
        for entry in self.entries:
            source, target = self.root / entry.path, folder / entry.path
            if not target.parent.exists():
                _make_folder(target.parent)
            if stat.S_ISLNK(entry.mode):
                target.symlink_to(entry.content)
                continue
            if stat.S_ISDIR(entry.mode):
                target.mkdir()
            else:
                shutil.copyfile(source, target)
                if _hash(target) != entry.content:
                    raise NightlyError(f"{source} changed while the night was starting; run again")
                # As with `docker build`, make sees which of two files is the newer.
                os.utime(target, ns=(source.stat().st_mtime_ns,) * 2)
            target.chmod(stat.S_IMODE(entry.mode))
        return folder


def _make_folder(path: Path) -> None:
    """Makes a folder that has no entry, and those above it, whatever the umask is."""
    if not path.parent.exists():
        _make_folder(path.parent)
    path.mkdir()
    path.chmod(stat.S_IMODE(_USUAL_FOLDER))


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _entry(path: Path, name: str, root_mode: int) -> Entry:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return Entry(name, stat.S_IFLNK, os.readlink(path))
    # Bits that come from the machine must not change the key. The group's write bit is the umask's. So is everyone's
    # where the context's own folder has it, and a folder inherits setgid from the one above.
    inherited = root_mode & (stat.S_IWOTH | (stat.S_ISGID if stat.S_ISDIR(mode) else 0))
    if not mode & (stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX | stat.S_IWOTH) & ~inherited:
        mode = stat.S_IFMT(mode) | mode & 0o755
    return Entry(name, mode | 0o700, "") if stat.S_ISDIR(mode) else Entry(name, mode, _hash(path))


def _as_shipped(root: Path, entry: Entry) -> Entry:
    """Undoes what an installer leaves in a recipe: its umask, a read-only store, or links into its cache."""
    path = root / entry.path
    if path.is_dir():
        return Entry(entry.path, _USUAL_FOLDER, "")
    return Entry(entry.path, stat.S_IFREG | shipped.mode_of(path), _hash(path))


def _walk(folder: Path, prefix: str, ignore: Ignore, never: set[Path], root_mode: int) -> Iterator[Entry]:
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        # The ignore file's effect is in the tree; copied along, it would only be applied twice.
        if path in never or name == ".dockerignore":
            continue
        hidden = ignore.hides(name)
        if path.is_symlink() or path.is_file():
            if not hidden:
                yield _entry(path, name, root_mode)
        # As for `docker build`, a hidden folder may be one that cannot be read.
        elif path.is_dir() and (not hidden or (ignore.may_let_through(name) and os.access(path, os.R_OK | os.X_OK))):
            own, inside = _entry(path, name, root_mode), list(_walk(path, f"{name}/", ignore, never, root_mode))
            # A hidden folder still reaches the build with what it holds. With the usual mode it needs no entry.
            if not hidden or (inside and own.mode != _USUAL_FOLDER):
                yield own
            yield from inside


class Snapshots:
    """Keeps one copy of each tree in a scratch folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # A tree that has changed stays changed, so the error is shared too.
        self._copies: Once[Path] = Once(keep_errors=True)

    def of(self, tree: Tree) -> Path:
        """The folder that holds the tree's files as they were hashed."""
        return self._copies(tree.hash, lambda: tree.copy_to(self.folder / tree.hash))
