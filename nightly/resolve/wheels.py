"""Chooses wheels that fit one another, by their own requirements, and reads which commits they were built from."""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from email.parser import BytesHeaderParser

from packaging import tags
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from nightly.config.lock import LockedSource, LockedWheel
from nightly.config.model import Source, Wheel
from nightly.resolve.index import File, Indexes, allowed_versions, fitting
from nightly.support.errors import NightlyError

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}  # by glibc's minor version
_SHA256 = re.compile("[0-9a-f]{64}")
_GIT_VERSION = re.compile(rb"""^git_version\b[^=\n]*= *['"]([0-9a-f]{40})['"]""", re.MULTILINE)
_REPOSITORY = re.compile(r"https://(github|gitlab)\.com/[\w.-]+/[\w.-]+", re.ASCII)

Chosen = dict[str, LockedSource]  # by source


@dataclass(frozen=True)
class Wanted:
    """What is asked of one source, whose templates are filled in."""

    source: Source
    ref: str | LockedSource | None  # a version, a range or a SHA-256; or the very wheel
    kept: LockedSource | None = None  # a wheel to stay with, if it fits the others


def choose(group: Mapping[str, Wanted]) -> tuple[Chosen, list[str]]:
    """The newest wheel of the first source for which all the others have one that fits, and then their newest."""
    projects = {canonicalize_name(wanted.source.pypi or "") for wanted in group.values()}
    offers = {name: _Offer(wanted, projects) for name, wanted in group.items()}
    given = {name: wanted.ref for name, wanted in group.items() if isinstance(wanted.ref, LockedSource)}
    free = [name for name in group if name not in given]

    chosen = _complete(given, [(name, offers[name]) for name in free])
    if chosen is None:
        newest = "; ".join(_with_needs(given.get(name) or next(offers[name].beside([]))) for name in group)
        raise NightlyError(f"no wheels of {', '.join(group)} fit one another; see `version`. The newest are: {newest}")
    warnings = []
    if not given:
        warnings = offers[free[0]].why_not_newest(chosen[free[0]], free[1:])
    return chosen | {name: offers[name].with_hash(chosen[name]) for name in free}, warnings


def _complete(chosen: Chosen, rest: Sequence[tuple[str, "_Offer"]]) -> Chosen | None:
    if not rest:
        return chosen
    name, offer = rest[0]
    for wheel in offer.beside(list(chosen.values())):
        if found := _complete({**chosen, name: wheel}, rest[1:]):
            return found
    return None


def versions_between(source: Source, old: LockedSource, new: LockedSource) -> list[str]:
    """The versions after the old wheel's that the index has, oldest first, ending with the new wheel's."""
    low, high = Version(old.version or ""), Version(new.version or "")
    files = fitting(_installable(Indexes(source), source), SpecifierSet(), pre=source.pre or high.is_prerelease)
    return [*map(str, sorted({file.version for file in files if low < file.version < high})), str(high)]


def fit(wheels: Sequence[LockedSource]) -> bool:
    """Whether each of these wheels has what it requires of the others."""
    return all(_admits(one, other.pypi or "", other.version or "") for one in wheels for other in wheels)


def _admits(locked: LockedSource, project: str, version: str | Version) -> bool:
    required = _requires(locked).get(canonicalize_name(project), "")
    return SpecifierSet(required).contains(version, prereleases=True)


def _requires(locked: LockedSource) -> dict[str, str]:
    return locked.wheel.requires if locked.wheel else {}


def _pins_any(locked: LockedSource) -> bool:
    return "==" in "".join(_requires(locked).values())


def _with_needs(locked: LockedSource) -> str:
    needs = ", ".join(f"{name}{versions}" for name, versions in _requires(locked).items())
    return f"{locked.pypi} {locked.version}" + (f", which requires {needs}" if needs else "")


class _Offer:
    """The wheels that an index has for one source. Each is read only when its turn comes."""

    def __init__(self, wanted: Wanted, projects: Collection[str]) -> None:
        assert wanted.source.wheel
        self._source, self._target, self._kept = wanted.source, wanted.source.wheel, wanted.kept
        self._projects, self._indexes = projects, Indexes(wanted.source)
        self._read: dict[str, LockedSource] = {}  # by file name
        self.files = [] if isinstance(wanted.ref, LockedSource) else self._list(wanted.ref)

    def _list(self, ref: str | None) -> list[File]:
        files = _installable(self._indexes, self._source)
        if ref and _SHA256.fullmatch(ref):
            files = [file for file in files if file.package.digests.get("sha256") == ref]
        else:
            files = fitting(files, allowed_versions(ref), pre=self._source.pre)
        if not files:
            what = f"{self._source.pypi} {ref or ''}".strip()
            where = f"Python {self._target.python} on {self._target.platform}"
            raise NightlyError(f"the index has no wheel of {what} for {where}; see `wheel`, `version` and `pre`")
        return files

    def beside(self, others: Sequence[LockedSource]) -> Iterator[LockedSource]:
        """Yields the wheels that fit these others, the best first."""
        if self._kept and self._fits(self._kept, others):
            yield self._kept
        for file in self.files:
            if all(_admits(other, self._source.pypi or "", file.version) for other in others):
                wheel = self._locked(file)
                # An ancient release that pins nothing would seem to fit anything.
                if _pins_any(self._locked(self.files[0])) and not _pins_any(wheel):
                    continue
                if self._fits(wheel, others):
                    yield wheel

    def _fits(self, wheel: LockedSource, others: Sequence[LockedSource]) -> bool:
        return all(fit([wheel, other]) for other in others)

    def _locked(self, file: File) -> LockedSource:
        name = file.package.filename
        if name not in self._read:
            try:
                with self._indexes.open(file.url) as opened, zipfile.ZipFile(opened) as archive:
                    wheel = _describe(archive, self._target, self._projects)
            except (zipfile.BadZipFile, InvalidRequirement, LookupError) as error:
                raise NightlyError(f"{name} is not a valid wheel: {error}") from None
            self._read[name] = file.locked(self._source, "0" * 64)
            self._read[name].wheel = wheel
        return self._read[name]

    def why_not_newest(self, wheel: LockedSource, others: Sequence[str]) -> list[str]:
        """A warning, if the other sources have kept this one from its newest version."""
        newest = str(self.files[0].version)
        if self._kept or newest == wheel.version:
            return []
        return [f"{', '.join(others)} cannot go with {newest}, so {wheel.version} is taken"]

    def with_hash(self, wheel: LockedSource) -> LockedSource:
        """The wheel with its SHA-256, which may take a download, and so is asked of the chosen one only."""
        hashed = wheel.model_copy()
        if wheel is not self._kept:
            hashed.commit = self._indexes.sha256(next(file for file in self.files if file.name == wheel.file))
        return hashed


def _installable(indexes: Indexes, source: Source) -> list[File]:
    """The wheels that pip would install on the source's Python and platform, the one that it prefers last."""
    assert source.wheel
    ranks = {tag: rank for rank, tag in enumerate(reversed(_supported_tags(source.wheel)), 1)}
    ranked = []
    for file in indexes.files(source.pypi or ""):
        if file.package.package_type == "wheel" and file.admits_python(source.wheel.python.rstrip("t")):
            _, _, build, its_tags = parse_wheel_filename(file.package.filename)
            if rank := max(ranks.get(tag, 0) for tag in its_tags):
                ranked.append(((rank, build), file))
    return [file for _, file in sorted(ranked, key=lambda pair: pair[0])]


def _supported_tags(target: Wheel) -> list[tags.Tag]:
    platforms = [target.platform]
    if found := re.fullmatch(r"(many|musl)linux_(\d+)_(\d+)_(\w+)", target.platform):
        kind, major, newest, machine = found.groups()
        for minor in range(int(newest), -1, -1):
            platforms.append(f"{kind}linux_{major}_{minor}_{machine}")
            if kind == "many" and minor in _OLD_MANYLINUX:
                platforms.append(f"{_OLD_MANYLINUX[minor]}_{machine}")
        platforms.append(f"linux_{machine}")
    version = Version(target.python.rstrip("t")).release
    abi = "cp" + target.python.replace(".", "")
    own = tags.cpython_tags(version, [abi], platforms)
    return list(dict.fromkeys([*own, *tags.compatible_tags(version, abi.rstrip("t"), platforms)]))


def _describe(archive: zipfile.ZipFile, target: Wheel, projects: Collection[str]) -> LockedWheel:
    """What a wheel requires of these projects, and where it says that it comes from."""
    top_files = [name for name in archive.namelist() if name.count("/") == 1]
    metadata_file = next((name for name in top_files if name.endswith(".dist-info/METADATA")), "METADATA")
    metadata = BytesHeaderParser().parsebytes(archive.read(metadata_file))
    links = " ".join(map(str, [*metadata.get_all("Project-URL", []), *metadata.get_all("Home-page", [])]))
    repository = _REPOSITORY.search(links)
    return LockedWheel(
        python=target.python,
        platform=target.platform,
        requires=_requirements(metadata.get_all("Requires-Dist", []), target, projects),
        commit=_commit(archive, top_files, str(metadata["Version"])),
        repository=repository[0] if repository else None,
    )


def _requirements(lines: Sequence[object], target: Wheel, projects: Collection[str]) -> dict[str, str]:
    requires: dict[str, str] = {}
    for line in lines:
        requirement = Requirement(str(line))
        project = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate(_environment(target))
        if project in projects and requirement.specifier and applies:
            requires[project] = str(requirement.specifier & requires.get(project, ""))
    return requires


def _commit(archive: zipfile.ZipFile, top_files: Sequence[str], version: str) -> str | None:
    for name in top_files:
        if name.endswith("/version.py") and (found := _GIT_VERSION.search(archive.read(name))):
            return found[1].decode()
    in_version = re.search(r"[+.]git([0-9a-f]{7,40})\b", version)
    return in_version[1] if in_version else None


def _environment(target: Wheel) -> dict[str, str]:
    """What a requirement's marker sees in the image."""
    python = target.python.rstrip("t")
    machine = re.sub(r"^[a-z]+(\d*|_\d+_\d+)_(?=[a-z])", "", target.platform)
    system = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": machine}
    return {**system, "python_version": python, "python_full_version": f"{python}.0", "extra": ""}
