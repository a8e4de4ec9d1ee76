"""Chooses wheels that fit one another, by their own requirements, and reads which commits they were built from."""

import contextlib
import itertools
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from email.parser import BytesHeaderParser
from typing import IO

from packaging import tags
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from nightly.config.lock import LockedSource, LockedWheel
from nightly.config.model import Source, Wheel
from nightly.resolve.downloads import Downloads
from nightly.resolve.index import File, Indexes, allowed_versions, fitting, project_of
from nightly.support.errors import NightlyError
from nightly.support.text import printable

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}  # by glibc's minor version
_SHA256 = re.compile("[0-9a-f]{64}")
_GIT_VERSION = re.compile(rb"""^git_version\b[^=\n]*= *['"]([0-9a-f]{40})['"]""", re.MULTILINE)
_REPOSITORY = re.compile(r"https://(github|gitlab)\.com/[\w.-]+/[\w.-]+", re.ASCII)
_STALLED_AFTER = timedelta(days=7)  # upstreams miss a few nights now and then
_MOST_METADATA, _LONGEST_VERSION_FILE = 8 << 20, 64 << 10

Chosen = dict[str, LockedSource]  # by source


@dataclass(frozen=True)
class Wanted:
    """What is asked of one source, whose templates are filled in."""

    source: Source
    ref: str | LockedSource | None  # a version, a range or a SHA-256; or the very wheel
    kept: LockedSource | None = None  # a wheel to stay with, if it fits the others


def choose(group: Mapping[str, Wanted], tonight: datetime, downloads: Downloads) -> tuple[Chosen, list[str]]:
    """The newest wheel of the first source for which all the others have one that fits, and then their newest."""
    projects = {project_of(wanted.source) for wanted in group.values()}
    offers = {name: _Offer(wanted, projects, downloads) for name, wanted in group.items()}
    given = {name: wanted.ref for name, wanted in group.items() if isinstance(wanted.ref, LockedSource)}
    free = [name for name in group if name not in given]

    chosen = _complete(given, [(name, offers[name]) for name in free])
    if chosen is None:
        raise _misfit(given, offers)
    _refuse_lookalikes(chosen)
    warnings = [] if given else offers[free[0]].why_not_newest(chosen[free[0]], free[1:])
    for name in free:
        chosen[name] = offers[name].with_hash(chosen[name])
        warnings += offers[name].passed_over
    if not any(wanted.ref or wanted.kept for wanted in group.values()):
        warnings += _mark_stalled(chosen, offers, tonight)
    return chosen, warnings


def _misfit(given: Chosen, offers: Mapping[str, "_Offer"]) -> NightlyError:
    newest = "; ".join(_with_needs(given.get(name) or offer.newest()) for name, offer in offers.items())
    return NightlyError(f"no wheels of {', '.join(offers)} fit one another; see `version`. The newest are: {newest}")


def _mark_stalled(chosen: Chosen, offers: Mapping[str, "_Offer"], tonight: datetime) -> list[str]:
    """Notes in each wheel why newer ones no longer arrive, if that is so, and gives those reasons."""
    reasons = []
    for name, locked in chosen.items():
        assert locked.wheel
        locked.wheel.stalled = _why_old(locked, tonight) or offers[name].why_left_behind()
        reasons.append(locked.wheel.stalled)
    return list(filter(None, reasons))


def _why_old(wheel: LockedSource, tonight: datetime) -> str | None:
    """A nightly wheel has its day in its version, as in 2.15.0.dev20260109."""
    found = re.search(r"\.dev(20\d{6})", str(_version(wheel)))
    with contextlib.suppress(ValueError):
        day = date.fromisoformat(found[1] if found else "")
        if tonight.date() - day > _STALLED_AFTER:
            return f"the newest wheel of {wheel.pypi} that fits is {wheel.version}, of {day}; see `index`"
    return None


def _refuse_lookalikes(chosen: Chosen) -> None:
    """Upstream has renamed a project, as from pytorch-triton to triton, and the source still names the other one."""
    projects = {project_of(wheel) for wheel in chosen.values()}
    unrequired = projects.difference(*map(_requires, chosen.values()))
    for wheel in chosen.values():
        others = unrequired - {project_of(wheel)}
        for pinned in _requires(wheel).keys() - projects:
            for other in others:
                if f"-{pinned}-" in f"-{other}-" or f"-{other}-" in f"-{pinned}-":
                    needs = f"{wheel.pypi} {wheel.version} requires {pinned}{_requires(wheel)[pinned]}"
                    raise NightlyError(f"{needs}, and not {other}; write `pypi: {pinned}` for that source")


def _complete(chosen: Chosen, rest: Sequence[tuple[str, "_Offer"]]) -> Chosen | None:
    if not rest:
        return chosen
    # Without this look ahead, each wheel of one source would be read to find that a later source has none.
    if not all(any(offer.beside(list(chosen.values()))) for _, offer in rest):
        return None
    name, offer = rest[0]
    for wheel in offer.beside(list(chosen.values())):
        if found := _complete({**chosen, name: wheel}, rest[1:]):
            return found
    return None


def versions_between(source: Source, old: LockedSource, new: LockedSource) -> list[str]:
    """The versions after the old wheel's that the index has, oldest first, ending with the new wheel's."""
    low, high = _version(old), _version(new)
    files = fitting(
        _installable(Indexes(source).files(project_of(source)), source.wheel),
        SpecifierSet(),
        pre=source.pre or high.is_prerelease,
    )
    return [*map(str, sorted({file.version for file in files if low < file.version < high})), str(high)]


def fit(sources: Sequence[LockedSource]) -> bool:
    """Whether each wheel among these sources has what it requires of the others."""
    packages = [source for source in sources if source.pypi]
    return all(_admits(one, project_of(other), _version(other)) for one in packages for other in packages)


def _admits(locked: LockedSource, project: NormalizedName, version: Version) -> bool:
    required = _requires(locked).get(project, "")
    return SpecifierSet(required).contains(version, prereleases=True)


def _version(locked: LockedSource) -> Version:
    assert locked.version
    return Version(locked.version)


def _requires(locked: LockedSource) -> dict[str, str]:
    return locked.wheel.requires if locked.wheel else {}


def _pins(locked: LockedSource) -> dict[str, Version]:
    """The projects of which it requires one exact version."""
    pins = {}
    for project, required in _requires(locked).items():
        with contextlib.suppress(InvalidVersion):
            pins[project] = Version(required.removeprefix("=="))
    return pins


def _is_behind(wheel: LockedSource, other: LockedSource) -> bool:
    """Whether a wheel was made for an older version of the other, as all wheels before it then were."""
    pinned = _pins(wheel).get(project_of(other))
    return pinned is not None and Version(pinned.public) < Version(_version(other).public)


def _with_needs(locked: LockedSource) -> str:
    needs = ", ".join(f"{name}{versions}" for name, versions in _requires(locked).items())
    return f"{locked.pypi} {locked.version}" + (f", which requires {needs}" if needs else "")


class _Offer:
    """The wheels that an index has for one source. Each is read only when its turn comes."""

    def __init__(self, wanted: Wanted, projects: Collection[str], downloads: Downloads) -> None:
        assert wanted.source.wheel
        self._source, self._target, self._kept = wanted.source, wanted.source.wheel, wanted.kept
        self._projects, self._indexes, self._downloads = projects, Indexes(wanted.source), downloads
        self._read: dict[str, LockedSource | None] = {}  # by file name
        self._listed: list[File] = []  # for any Python and platform
        self.passed_over: list[str] = []
        self.files = [] if isinstance(wanted.ref, LockedSource) else self._list(wanted.ref)

    def _list(self, ref: str | None) -> list[File]:
        """The file that pip prefers of each version, the newest first."""
        self._listed = self._indexes.files(project_of(self._source))
        files = _installable(self._listed, self._target)
        if ref and _SHA256.fullmatch(ref):
            files = [file for file in files if file.stated_hash == ref]
        else:
            files = fitting(files, allowed_versions(ref), pre=self._source.pre)
        if not files:
            what = f"{self._source.pypi} {ref or ''}".strip()
            where = f"Python {self._target.python} on {self._target.platform}"
            raise NightlyError(f"the index has no wheel of {what} for {where}; see `wheel`, `version` and `pre`")
        return [next(equals) for _, equals in itertools.groupby(files, key=lambda file: file.version)]

    def newest(self) -> LockedSource:
        """The newest wheel that can be installed, whatever it requires."""
        for wheel in filter(None, map(self._locked, self.files)):
            return wheel
        raise NightlyError(self.passed_over[0])

    def beside(self, others: Sequence[LockedSource]) -> Iterator[LockedSource]:
        """Yields the wheels that fit these others, the best first."""
        if self._kept and self._fits(self._kept, others):
            yield self._kept
        project = project_of(self._source)
        admitted = (file for file in self.files if all(_admits(other, project, file.version) for other in others))
        for wheel in filter(None, map(self._locked, admitted)):
            if any(_is_behind(wheel, other) for other in others):
                return
            # An ancient release that pins nothing would seem to fit anything.
            is_ancient = not self._pins_any(wheel) and self._pins_any(self.newest())
            if not is_ancient and self._fits(wheel, others):
                yield wheel

    def _pins_any(self, wheel: LockedSource) -> bool:
        return any("==" in required for project, required in _requires(wheel).items() if project in self._projects)

    def _fits(self, wheel: LockedSource, others: Sequence[LockedSource]) -> bool:
        return all(fit([wheel, other]) for other in others)

    def _locked(self, file: File) -> LockedSource | None:
        """None for a wheel that pip passes over."""
        if file.name not in self._read:
            self._read[file.name] = None
            try:
                wheel = self._indexes.read(file, self._describe, self._downloads)
                self._read[file.name] = file.locked(self._source, "0" * 64).model_copy(update={"wheel": wheel})
            except InvalidRequirement as error:
                why = printable(str(error)).partition("\n")[0]
                self.passed_over.append(f"{file.name} is passed over, since a requirement in it is invalid: {why}")
            except (zipfile.BadZipFile, zlib.error, LookupError) as error:
                raise NightlyError(f"{file.name} is not a valid wheel: {error}") from None
        return self._read[file.name]

    def _describe(self, opened: IO[bytes]) -> LockedWheel:
        with zipfile.ZipFile(opened) as archive:
            return _describe(archive, self._target, self._projects)

    def why_not_newest(self, wheel: LockedSource, others: Sequence[str]) -> list[str]:
        """A warning, if the other sources have kept this one from its newest version."""
        if self._kept or self.newest().version == wheel.version:
            return []
        return [f"{', '.join(others)} cannot go with {self.newest().version}, so {wheel.version} is taken"]

    def why_left_behind(self) -> str | None:
        """Says so if upstream's newer wheels all need a newer C library than the platform's."""
        target = self._target
        newest_platform = re.sub(r"linux_(\d+)_\d+_", r"linux_\1_99_", target.platform)
        later = _installable(self._listed, target.model_copy(update={"platform": newest_platform}))
        for file in fitting(later, SpecifierSet(), pre=self._source.pre)[:1]:
            if file.version > self.files[0].version:
                return f"{file.name} is too new for {target.platform}, so {self.files[0].version} stays; see `wheel`"
        return None

    def with_hash(self, wheel: LockedSource) -> LockedSource:
        """The wheel with its SHA-256, which may take a download, and so is asked of the chosen one only."""
        hashed = wheel.model_copy(deep=True)
        if wheel is not self._kept:
            file = next(file for file in self.files if file.name == wheel.file)
            hashed.commit = self._indexes.sha256(file, self._downloads)
        return hashed


def _installable(files: Sequence[File], target: Wheel | None) -> list[File]:
    """The wheels that pip would install on this Python and platform, the one that it prefers last."""
    assert target
    ranks = {tag: rank for rank, tag in enumerate(reversed(_supported_tags(target)), 1)}
    ranked = []
    for file in files:
        if file.kind == "wheel" and file.admits_python(target.python.rstrip("t")):
            _, _, build, its_tags = parse_wheel_filename(file.name)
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
    with archive.open(metadata_file) as opened:
        metadata = BytesHeaderParser().parsebytes(opened.read(_MOST_METADATA))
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
        # A local version, as in 3.6.0+git5261b273, is one that only the same index has.
        matters = project in projects or "+" in str(requirement.specifier)
        if matters and requirement.specifier and _applies(requirement, target):
            requires[project] = str(requirement.specifier & requires.get(project, ""))
    return requires


def _applies(requirement: Requirement, target: Wheel) -> bool:
    try:
        return not requirement.marker or requirement.marker.evaluate(_environment(target))
    except (ValueError, LookupError):  # a marker that cannot be worked out
        return False


def _commit(archive: zipfile.ZipFile, top_files: Sequence[str], version: str) -> str | None:
    for name in top_files:
        is_version_file = name.endswith("/version.py") and archive.getinfo(name).file_size <= _LONGEST_VERSION_FILE
        if is_version_file and (found := _GIT_VERSION.search(archive.read(name))):
            return found[1].decode()
    in_version = re.search(r"[+.]git([0-9a-f]{7,40})\b", version)
    return in_version[1] if in_version else None


def _environment(target: Wheel) -> dict[str, str]:
    """What a requirement's marker sees in the image."""
    python = target.python.rstrip("t")
    machine = re.sub(r"^[a-z]+(\d*|_\d+_\d+)_(?=[a-z])", "", target.platform)
    system = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": machine}
    return {**system, "python_version": python, "python_full_version": f"{python}.0", "extra": ""}
