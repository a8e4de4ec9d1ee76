"""Names the files in which two builds of an image differ, looking inside wheels."""

import hashlib
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nightly.engine import buildx
from nightly.plan.model import Build
from nightly.records.record import REPRODUCIBLE, CheckResult


def compare(
    build: Build, itself: Mapping[str, str], request: buildx.BuildRequest, folder: Path, log: Path
) -> CheckResult:
    """Runs the request again with no cache of any kind, and compares the result with the image in `itself`."""
    dockerfile = buildx.write_dockerfile(folder, [f"FROM {build.name}"])
    first = replace(request, dockerfile=dockerfile, args={}, flags=[], contexts=itself)
    args = {**request.args, "BUILDKIT_CACHE_MOUNT_NS": f"afresh-{build.cache_name(request.platform)}"}
    again = replace(request, args=args).with_flags("--no-cache")
    with log.open("a", encoding="utf-8", errors="replace") as file:
        for name, one in (("first.tar", first), ("again.tar", again)):
            output = buildx.options(type="tar", dest=str(folder / name))
            buildx.build(replace(one, output=output).with_flags("--provenance=false"), file.write)
        files = differing_files(folder / "first.tar", folder / "again.tar")
        file.writelines(f"differs: {name}\n" for name in files)
    if files:
        return failed(f"files that differ: {len(files)}", log, "\n".join(files[:100]).encode(errors="replace").decode())
    return CheckResult(name=REPRODUCIBLE, status="passed", required=False, log=str(log))


def failed(reason: str, log: Path, excerpt: str = "") -> CheckResult:
    """The verdict that an image could not be reproduced."""
    return CheckResult(name=REPRODUCIBLE, status="failed", required=False, reason=reason, excerpt=excerpt, log=str(log))


def _hash(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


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
    """The files that differ between two tar files of images."""
    found = []
    with tarfile.open(first) as one, tarfile.open(second) as other:
        listings = _listing(one), _listing(other)
        in_both = listings[0].keys() & listings[1].keys()
        for name in _differing(*listings):
            if name not in in_both:
                found.append(f"/{name} (in one build only)")
            elif name.endswith(".whl"):
                inside = _differing(_wheel_listing(one, name), _wheel_listing(other, name))
                found += [f"/{name}!{member}" for member in inside] or [f"/{name} (only in times, order or mode)"]
            else:
                found.append(f"/{name}")
    return found
