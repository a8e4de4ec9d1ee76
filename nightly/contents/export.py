"""Copies a folder or a file out of an image's layers. Nothing is ever written through a link."""

import contextlib
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nightly.contents.layers import Entry, Layer, Removal, clean_path, is_within
from nightly.contents.packages import Scanner
from nightly.support.errors import NightlyError, UsageError
from nightly.support.log import logger
from nightly.support.state import State

_MAX_LINKS = 8


class ExportedFile(NamedTuple):
    """A file that was written, by its path from the output folder."""

    path: str
    size: int


def export(layers: Sequence[Layer], path: str, output: Path, state: State) -> list[ExportedFile]:
    """Puts a folder's content, or a file, into `output`, where only files of the same names are replaced.

    If that cannot be done in full, `output` stays as it was.
    """
    if output.exists() and not output.is_dir():
        raise UsageError(f"-o takes a folder, and {output} is a file")
    created = [folder for folder in (output, *output.parents) if not folder.exists()]
    output.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".nightly-", dir=output) as name:
            found = _assemble(layers, path, Path(name).resolve(), Scanner(state))
            files = [ExportedFile(str(f.relative_to(found)), f.lstat().st_size) for f in _walk(found) if not _is_dir(f)]
            for source in _walk(found):
                target = output / source.relative_to(found)
                if os.path.lexists(target) and _is_dir(target) != _is_dir(source):
                    kind = "folder" if _is_dir(source) else "file"
                    raise UsageError(f"{target} is in the way of the image's {kind} of that name; choose another -o")
            _move_over(found, output)
            return files
    except BaseException:
        for folder in created:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _assemble(layers: Sequence[Layer], asked: str, scratch: Path, scanner: Scanner) -> Path:
    """Gives a folder with what is to be exported. A link on the way to the path starts the search again."""
    path = clean_path(asked)
    for attempt in range(_MAX_LINKS):
        (root := scratch / f"root-{attempt}").mkdir()
        for layer in layers:
            known = scanner.remembered(layer)
            if not (known and path) or _may_touch(known.top_folders, known.removals, path):
                _apply(layer, path, root, scratch / "layer")
        if (followed := _through_link(root, path)) is not None:
            path = followed
        elif _is_dir(root / path):
            _keep_links_inside(root, path)
            return root / path
        elif (root / path).is_file():
            (scratch / "file").mkdir()
            return (root / path).rename(scratch / "file" / posixpath.basename(clean_path(asked))).parent
        else:
            raise UsageError(f"the image has no /{path}" + ("" if attempt == 0 else f", which {asked} links to"))
    raise UsageError(f"{asked} leads through too many links in the image")


def _may_touch(top_folders: set[str], removals: list[Removal], path: str) -> bool:
    return path.partition("/")[0] in top_folders or any(is_within(path, removal.path) for removal in removals)


def _through_link(root: Path, path: str) -> str | None:
    parts = path.split("/")
    for count in range(1, len(parts) + 1):
        if (link := root.joinpath(*parts[:count])).is_symlink():
            return clean_path(posixpath.join("/", *parts[: count - 1], os.readlink(link), *parts[count:]))
    return None


def _apply(layer: Layer, path: str, root: Path, fresh: Path) -> None:
    """Lays the part of one layer that bears on `path` over `root`."""
    fresh.mkdir()
    removals: list[Removal] = []
    linked_to: dict[str, list[str]] = {}  # files outside the path, and their hard links inside it
    for entry in layer.entries():
        about = removal.path if (removal := entry.removal) else entry.path
        if not (is_within(about, path) or is_within(path, about)):
            continue
        if removal:
            removals.append(removal)
        elif entry.member.islnk():
            linked_to.setdefault(clean_path(entry.member.linkname), []).append(entry.path)
        elif entry.path:
            _write(entry, fresh, entry.path)
    if outside := {name for name in linked_to if not is_within(name, path)}:
        for entry in layer.entries():
            if entry.path in outside:
                first, *others = linked_to.pop(entry.path)
                _write(entry, fresh, first)
                linked_to[first] = others
                outside.remove(entry.path)
    for original, names in linked_to.items():
        if not (source := _existing(fresh, original) or _existing(root, original)) or _is_dir(source):
            raise NightlyError(f"the layer {layer.digest} has a hard link to /{original}, but not that file")
        for name in set(names) - {original}:
            shutil.copy2(source, _cleared(fresh, name), follow_symlinks=False)
    for removal in removals:
        if gone := _existing(root, removal.path):
            for doomed in list(gone.iterdir()) if removal.only_inside and _is_dir(gone) else [gone]:
                _remove(doomed)
    _move_over(fresh, root)
    shutil.rmtree(fresh)


def _write(entry: Entry, root: Path, path: str) -> None:
    member = entry.member
    if member.isdir():
        _folder(root, path)
    elif member.issym():
        _cleared(root, path).symlink_to(member.linkname)
    elif member.isfile():
        with (target := _cleared(root, path)).open("xb") as file:
            shutil.copyfileobj(entry.open(), file)
        target.chmod(member.mode & 0o755 | 0o600)
        os.utime(target, (member.mtime, member.mtime))
    else:
        logger.warning(f"/{path} is a device or a pipe, and is left out")


def _is_dir(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _folder(root: Path, path: str) -> Path:
    """Makes each step of the path a real folder."""
    for part in filter(None, path.split("/")):
        if not _is_dir(root := root / part):
            root.unlink(missing_ok=True)
            root.mkdir()
    return root


def _cleared(root: Path, path: str) -> Path:
    """A place for a new file: its parents are real folders, and nothing is there."""
    folder, name = posixpath.split(path)
    _remove(target := _folder(root, folder) / name)
    return target


def _existing(root: Path, path: str) -> Path | None:
    """What is at this path, if only real folders lead to it."""
    parts = path.split("/")
    reachable = all(_is_dir(root.joinpath(*parts[:count])) for count in range(len(parts)))
    return root / path if reachable and os.path.lexists(root / path) else None


def _remove(path: Path) -> None:
    if _is_dir(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _move_over(upper: Path, lower: Path) -> None:
    for source in list(upper.iterdir()):
        target = lower / source.name
        if _is_dir(source) and _is_dir(target):
            _move_over(source, target)
        else:
            _remove(target)
            source.rename(target)


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        yield path
        if _is_dir(path):
            yield from _walk(path)


def _keep_links_inside(root: Path, path: str) -> None:
    """On this machine, a link that leaves the exported folder would name one of the user's own files."""
    links = {link: os.readlink(link) for link in _walk(root / path) if link.is_symlink()}
    for link, destination in links.items():
        if is_within(inside := clean_path(posixpath.join(link.parent.relative_to(root), destination)), path):
            link.unlink()
            link.symlink_to(os.path.relpath(root / inside, link.parent))
        else:
            link.unlink()
            logger.warning(f"/{link.relative_to(root)} links to {destination}, outside /{path}, and is left out")
