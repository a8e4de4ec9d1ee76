"""The tar files in which a check's files travel to its container and back."""

import tarfile
from collections.abc import Sequence
from pathlib import Path

from nightly.support.errors import NightlyError
from nightly.support.files import unpack

CHECKS = "/checks"


def tar_with_folders(path: Path, folders: Sequence[str]) -> tarfile.TarFile:
    """Starts an archive with folders that anyone may write, since the image's user may be anyone."""
    archive = tarfile.open(path, "w")  # noqa: SIM115
    for folder in folders:
        member = tarfile.TarInfo(folder.strip("/"))
        member.type, member.mode = tarfile.DIRTYPE, 0o777
        archive.addfile(member)
    return archive


def add_files(archive: tarfile.TarFile, files: Path | None) -> None:
    """Adds a check's `files`, readable by all."""

    def readable(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mode |= 0o055 if member.mode & 0o100 else 0o044
        return member

    for entry in sorted(files.iterdir()) if files else ():
        archive.add(entry, f"{CHECKS.strip('/')}/{entry.name}", filter=readable)


def unpack_out(download: Path, out: Path) -> None:
    """Puts what a check left in $NIGHTLY_OUT into a folder."""
    if download.exists():
        try:
            with tarfile.open(download) as archive:
                unpack(archive, out)
        except tarfile.TarError as error:
            raise NightlyError(f"cannot read $NIGHTLY_OUT: {error}") from None
