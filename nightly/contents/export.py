"""Copies a folder or a file out of an image's layers.

The layers are laid over each other in a table of paths, whose files wait in a scratch folder under random names. So
no path or link of the image is ever followed on this machine.
"""

import contextlib
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nightly.contents.layers import Entry, Layer, clean_path, is_within, with_parents
from nightly.contents.packages import Scanner
from nightly.support.errors import NightlyError, UsageError, logger
from nightly.support.state import State

_MAX_LINKS = 8

# For each path, its file or link in the scratch folder, or None for a folder. Every parent of a path is a folder.
Tree = dict[str, Path | None]


class ExportedFile(NamedTuple):
    """A file that was written, by its path from the output folder."""

    path: str
    size: int


def export(layers: Sequence[Layer], path: str, output: Path, state: State) -> list[ExportedFile]:
    """Puts a folder's content, or a file, into `output`, where only files of the same names are replaced.

    If that cannot be done in full, `output` stays as it was.
    """
    with output_folder(output) as scratch:
        return _move_into(output, _assemble(layers, path, scratch, Scanner(state)))


@contextlib.contextmanager
def output_folder(output: Path) -> Iterator[Path]:
    """Makes a folder, and yields scratch space in it. After an error, one that was made and is empty goes again."""
    if output.exists() and not output.is_dir():
        raise UsageError(f"-o takes a folder, and {output} is a file")
    created = [folder for folder in (output, *output.parents) if not folder.exists()]
    output.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".nightly-", dir=output) as scratch:
            yield Path(scratch)
    except BaseException:
        for folder in created:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _move_into(output: Path, tree: Tree) -> list[ExportedFile]:
    for name, file in tree.items():
        target = output / name
        is_folder = target.is_dir() and not target.is_symlink()
        if os.path.lexists(target) and is_folder != (file is None):
            kind = "file" if file else "folder"
            raise UsageError(f"{target} is in the way of the image's {kind} of that name; choose another -o")
    for name, file in tree.items():
        if file is None:
            (output / name).mkdir(exist_ok=True)
    exported = []
    for name, file in tree.items():
        if file:
            exported.append(ExportedFile(name, file.lstat().st_size))
            file.replace(output / name)
    return exported


def _assemble(layers: Sequence[Layer], asked: str, scratch: Path, scanner: Scanner) -> Tree:
    """Gives what is to be exported. A link on the way to the path starts the search again."""
    path = clean_path(asked)
    for attempt in range(_MAX_LINKS):
        tree: Tree = {"": None}
        for layer in layers:
            findings = scanner.remembered(layer)
            if not findings or findings.may_change(path):
                tree = _lay_over(tree, layer, path, scratch)
        for step in with_parents(path):
            link = tree.get(step)
            if link and link.is_symlink():
                path = clean_path(_destination(step, link) + path.removeprefix(step))
                break
        else:
            if path not in tree:
                raise UsageError(f"the image has no /{path}" + (f", which {asked} links to" if attempt else ""))
            if tree[path]:
                return {posixpath.basename(clean_path(asked)): tree[path]}
            return _content_of(tree, path)
    raise UsageError(f"{asked} leads through too many links in the image")


def _lay_over(lower: Tree, layer: Layer, path: str, scratch: Path) -> Tree:
    """Adds the part of one layer that bears on `path`."""
    upper: Tree = {}
    hidden = set()  # what is gone from the layers below, with all that is in it
    hard_links: dict[str, str] = {}  # each with its original
    for entry in layer.entries():
        removal = entry.removal
        about = removal.path if removal else entry.path
        if not (is_within(about, path) or is_within(path, about)):
            continue
        if removal:
            hidden.add(removal.path)
            if removal.only_inside:
                upper[removal.path] = None
        elif entry.member.islnk():
            hard_links[entry.path] = clean_path(entry.member.linkname)
        else:
            upper |= _unpack(entry, scratch)

    upper |= _copies(hard_links, lower | upper, layer, path, scratch)
    for name in list(upper):
        upper |= dict.fromkeys(with_parents(posixpath.dirname(name)))  # a layer need not list its folders
    hidden.update(name for name, file in upper.items() if file)
    return {name: file for name, file in lower.items() if hidden.isdisjoint(with_parents(name))} | upper


def _copies(hard_links: dict[str, str], tree: Tree, layer: Layer, path: str, scratch: Path) -> Tree:
    """A copy of each hard link's original. One outside the path has gone by unread, so the layer is read again."""
    missed = {original for original in hard_links.values() if not is_within(original, path)}
    for entry in layer.entries() if missed else ():
        if entry.path in missed:
            tree |= _unpack(entry, scratch)
    copies: Tree = {}
    for name, original in hard_links.items():
        source = tree.get(original)
        if not source:
            raise NightlyError(f"the layer {layer.digest} has a hard link to /{original}, but not that file")
        copy = copies[name] = tree[name] = scratch / uuid.uuid4().hex
        shutil.copy2(source, copy, follow_symlinks=False)
    return copies


def _unpack(entry: Entry, scratch: Path) -> Tree:
    member, file = entry.member, scratch / uuid.uuid4().hex
    if member.isdir():
        return {entry.path: None}
    if member.issym():
        file.symlink_to(member.linkname)
    elif member.isfile():
        with file.open("xb") as written:
            shutil.copyfileobj(entry.open(), written)
        file.chmod(member.mode & 0o755 | 0o600)
        os.utime(file, (member.mtime, member.mtime))
    else:
        logger.warning(f"/{entry.path} is a device or a pipe, and is left out")
        return {}
    return {entry.path: file}


def _destination(name: str, link: Path) -> str:
    return clean_path(posixpath.join(posixpath.dirname(name), os.readlink(link)))


def _content_of(tree: Tree, folder: str) -> Tree:
    """What is in a folder, by the path from there. Links become relative."""
    content: Tree = {}
    for name in sorted(tree, key=with_parents):
        file = tree[name]
        if name == folder or not is_within(name, folder):
            continue
        if file and file.is_symlink():
            destination = _destination(name, file)
            # On this machine, a link that leaves the folder would name one of the user's own files.
            if not is_within(destination, folder):
                logger.warning(f"/{name} links to {os.readlink(file)}, outside /{folder}, and is left out")
                continue
            file.unlink()
            file.symlink_to(posixpath.relpath(f"/{destination}", posixpath.dirname(f"/{name}")))
        content[name.removeprefix(folder).lstrip("/")] = file
    return content
