"""Names the files in which two builds of an image differ, looking inside wheels."""

import hashlib
import tarfile
import zipfile
from pathlib import Path
from typing import IO


def _hash(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()


def _listing(archive: tarfile.TarFile) -> dict[str, object]:
    """File times are left out: every build sets them anew."""
    found: dict[str, object] = {}
    for member in archive:
        content = archive.extractfile(member) if member.isfile() or member.islnk() else None
        found[member.name] = member.mode, member.uid, member.gid, _hash(content) if content else member.linkname
    return found


def _wheel_listing(archive: tarfile.TarFile, name: str) -> dict[str, object]:
    if not (content := archive.extractfile(name)) or not zipfile.is_zipfile(content):
        return {}
    with zipfile.ZipFile(content) as wheel:
        return {info.filename: (info.external_attr, _hash(wheel.open(info))) for info in wheel.infolist()}


def _differing(first: dict[str, object], second: dict[str, object]) -> list[str]:
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))


def differing_files(first: Path, second: Path) -> list[str]:
    found = []
    with tarfile.open(first) as one, tarfile.open(second) as other:
        listings = _listing(one), _listing(other)
        for name in _differing(*listings):
            if not all(name in listing for listing in listings):
                found.append(f"/{name} (in one build only)")
            elif name.endswith(".whl"):
                inside = _differing(_wheel_listing(one, name), _wheel_listing(other, name))
                found += [f"/{name}!{member}" for member in inside] or [f"/{name} (only in times, order or mode)"]
            else:
                found.append(f"/{name}")
    return found
