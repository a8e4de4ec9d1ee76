"""Writing files safely."""

import contextlib
import io
import os
import shutil
import tarfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from nightly.support.errors import only_warning
from nightly.support.text import prefixed

_given_up: set[Path] = set()  # logs


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` only when the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomic(path: Path, text: str) -> None:
    """Writes a text file so that a reader sees either the old content or all of the new."""
    if path.exists() and not path.is_file():  # /dev/stdout and the like cannot be replaced
        path.write_text(text, encoding="utf-8")
        return
    with replacing(path.resolve()) as scratch:
        scratch.write_text(text, encoding="utf-8")


def append_to_log(log: Path, text: str, prefix: str = "") -> None:
    """Adds lines to a log, each after the prefix. A full disk costs the log, and not the image."""
    if log in _given_up:
        return
    with only_warning(f"write the log {log}"):
        try:
            with log.open("a", encoding="utf-8") as file:
                file.write(prefixed(text, prefix))
        except OSError:
            _given_up.add(log)
            with contextlib.suppress(OSError):
                os.truncate(log, 0)  # builds and checks need the room more
            raise


def tar_of(files: Mapping[str, bytes], mode: int) -> bytes:
    """Returns an archive of these files. It is made in memory, so that a kill leaves no secret on the disk."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, value in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(value), mode, 1  # GNU tar warns of a time of 0
            archive.addfile(member, io.BytesIO(value))
    return content.getvalue()


def below_top(name: str) -> PurePosixPath | None:
    """Returns an archive member's path without its top folder, or None for that folder and for unsafe paths."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or len(path.parts) < 2:
        return None
    return PurePosixPath(*path.parts[1:])


def unpack(archive: tarfile.TarFile, into: Path) -> None:
    """Extracts an untrusted archive, less its top folder: files, folders, and links that stay inside.

    Files get the present time: BuildKit takes a file of equal size and time for one that it already has.
    """
    into.mkdir(parents=True, exist_ok=True)
    root = into.resolve()
    links: list[tuple[Path, str]] = []
    for member in archive:
        if not (relative := below_top(member.name)):
            continue
        target = root / relative
        (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
        if member.issym():
            links.append((target, member.linkname))
        elif (member.isfile() or member.islnk()) and (content := archive.extractfile(member)):
            with target.open("wb") as written:
                shutil.copyfileobj(content, written)
            target.chmod(0o755 if member.mode & 0o100 else 0o644)
    # Links come last, so that nothing is written through one.
    for link, destination in links:
        with contextlib.suppress(FileExistsError):
            link.symlink_to(destination)
    for link, _ in links:
        if not Path(os.path.realpath(link)).is_relative_to(root):
            link.unlink()
