"""An image's Python and Debian packages, and which of them differ between two images."""

import contextlib
import email.parser
import posixpath
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from packaging.utils import canonicalize_name

from nightly.config.lock import Stored, Versioned
from nightly.contents.layers import Entry, ImageGone, Layer, Removal, clean_path, is_within, layers_of, with_parents
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.files import write_atomic
from nightly.support.state import State
from nightly.support.text import fingerprint

T = TypeVar("T")
Kind = Literal["python", "debian"]

_LAYERS_AT_ONCE = 4
_KEPT_SECONDS = 30 * 86400
_MAX_STATUS = 64 << 20
_MAX_METADATA = 1 << 16  # the name and the version come first
_DPKG_STATUS = re.compile(r"var/lib/dpkg/status(\.d/[^/]+)?")  # distroless images have a file for each package
_METADATA = re.compile(r"(?P<folder>.*?)/?[^/]+\.(?:dist-info/METADATA|egg-info(?:/PKG-INFO)?|egg/EGG-INFO/PKG-INFO)")
_SITE = re.compile(r"(?:.*/)?(?:site|dist)-packages(?=/|$)")
_DOWNLOAD_CACHE = re.compile(r"(?:^|/)(?:\.cache/(?:uv/archive|pip)|uv/archive|pkgs/[^/]+-[^/]+-[^/]+/)")  # and conda's
# A link or a zip file has no text to read, but its name says the same.
_NAMED = re.compile(r"(?P<folder>.*?)/?(?P<name>[^/-]+)-(?P<version>\d[^/-]*)(?:\.dist-info(?:/METADATA)?|-[^/]*\.egg)")
_SCANNER = 2  # findings of another version are not used


class Package(Stored):
    """An installed package."""

    kind: Kind
    name: str
    version: str
    location: str  # a Python package's folder, or a Debian package's architecture

    @property
    def identity(self) -> tuple[Kind, str, str]:
        """What all versions of a package have in common: its kind, name and location."""
        return self.kind, canonicalize_name(self.name) if self.kind == "python" else self.name, self.location


class Findings(Versioned):
    """What one layer adds to the packages of the layers below, and what it hides of them."""

    records: dict[str, list[Package]] = {}  # by the path of the file that lists them
    in_source_trees: dict[str, Package] = {}  # likewise; these count only if a link leads there
    egg_links: dict[str, str] = {}  # the folder that each names
    removals: list[Removal] = []
    top_folders: set[str] = set()  # the first part of every path that the layer changes

    def may_change(self, path: str) -> bool:
        """Whether the layer may add or remove anything at or below this path."""
        if not path or path.partition("/")[0] in self.top_folders:
            return True
        return any(is_within(path, removal.path) for removal in self.removals)


class Scanner:
    """Gives each layer's findings, from the state folder if the layer has been read in the last 30 days."""

    def __init__(self, state: State) -> None:
        self._folder = state.folder / "contents"

    def _file(self, layer: Layer) -> Path:
        return self._folder / f"{fingerprint([layer.digest, _SCANNER])}.json"

    def remembered(self, layer: Layer) -> Findings | None:
        """The findings, if they can be had without reading the layer."""
        with contextlib.suppress(OSError, NightlyError):
            found = Findings.parse(self._file(layer).read_bytes(), "findings")
            with contextlib.suppress(OSError):
                self._file(layer).touch()
            return found
        return None

    def unread_bytes(self, layers: Iterable[Layer]) -> int:
        """How much must be read for the findings of these layers."""
        sizes = {layer.digest: layer.size for layer in layers if not self._file(layer).exists()}
        return sum(sizes.values())

    def findings(self, layer: Layer) -> Findings:
        """The findings, for which the layer is read if it must be."""
        if found := self.remembered(layer):
            return found
        found = _scan(layer)
        with contextlib.suppress(OSError, ValueError):  # forgetting costs only time
            write_atomic(self._file(layer), found.model_dump_json())
            write_atomic(self._folder / ".gitignore", "*\n")
            for file in self._folder.glob("*.json"):
                if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    file.unlink()
        return found


def _scan(layer: Layer) -> Findings:
    """Reads a whole layer."""
    found = Findings()
    headers: dict[str, dict[str, str]] = {}  # uv and conda hard-link a package's files to those in their caches
    for entry in layer.entries():
        path, member, removal = entry.path, entry.member, entry.removal
        found.top_folders.add((removal.path if removal else path).partition("/")[0])
        if removal:
            found.removals.append(removal)
            continue
        if member.issym():  # which may take the place of a folder
            found.removals.append(Removal(path, only_inside=False))
        if member.isfile() and _DPKG_STATUS.fullmatch(path):
            found.records[path] = list(_debian_packages(entry))
        elif member.isfile() and path.endswith(".egg-link"):
            found.egg_links[path] = entry.open().read(_MAX_METADATA).decode(errors="replace").partition("\n")[0].strip()
        elif (".egg" in path or ".dist-info" in path) and not member.isdir():  # spares the slow patterns most files
            _note_python_package(found, entry, headers)
    return found


def _note_python_package(found: Findings, entry: Entry, headers: dict[str, dict[str, str]]) -> None:
    path, member = entry.path, entry.member
    place = _METADATA.fullmatch(path)
    if place and member.isfile():
        headers[path] = _fields(entry.open().read(_MAX_METADATA))
    fields = headers.get(clean_path(member.linkname) if member.islnk() else path, {})
    if not (place and "name" in fields and "version" in fields):
        if not (place := _NAMED.fullmatch(path)):
            return
        fields = place.groupdict()
    package = Package(kind="python", name=fields["name"], version=fields["version"], location=f"/{place['folder']}")
    if _is_installed(place["folder"], path):
        found.records[path] = [package]
    elif ".egg-info" in path:
        found.in_source_trees[path] = package


def _is_installed(folder: str, path: str) -> bool:
    """Leaves out what a package vendors, what is only cached, and the egg-info that a build leaves in a source tree."""
    if _DOWNLOAD_CACHE.search(path):
        return False
    if site := _SITE.match(folder):
        return site.end() == len(folder)
    return posixpath.basename(path) == "METADATA"  # as after `pip install --target`


def _fields(data: bytes) -> dict[str, str]:
    message = email.parser.HeaderParser().parsestr(data.decode(errors="replace"))
    return {name.lower(): value.strip() for name, value in message.items()}


def _debian_packages(entry: Entry) -> Iterator[Package]:
    for paragraph in entry.open().read(_MAX_STATUS).split(b"\n\n"):
        fields = _fields(paragraph.strip())
        is_there = not fields.get("status", "").endswith(("not-installed", "config-files"))
        if is_there and "package" in fields and "version" in fields:
            architecture = fields.get("architecture", "")
            yield Package(kind="debian", name=fields["package"], version=fields["version"], location=architecture)


class PackageChange(NamedTuple):
    """A package that was added, removed, or changed its version. A side that lacks it has None."""

    kind: Kind
    name: str
    old: str | None
    new: str | None
    location: str

    def __str__(self) -> str:
        if self.old and self.new:
            return f"{self.name} {self.old} → {self.new}"
        return f"{self.name} {self.new} (added)" if self.new else f"{self.name} {self.old} (removed)"


def packages_in(layers: Sequence[Layer], state: State) -> list[Package]:
    """The packages that a container of these layers would have, by kind and name."""
    records: dict[str, list[Package]] = {}
    in_source_trees: dict[str, Package] = {}
    egg_links: dict[str, str] = {}
    for found in stop.in_parallel(Scanner(state).findings, layers, _LAYERS_AT_ONCE):
        gone = {removal.path for removal in found.removals}
        records = _without(records, gone) | found.records
        in_source_trees = _without(in_source_trees, gone) | found.in_source_trees
        egg_links = _without(egg_links, gone) | found.egg_links
    # This is what `setup.py develop` installs.
    records |= {path: [package] for path, package in in_source_trees.items() if package.location in egg_links.values()}
    distinct = {}
    for packages in records.values():
        for package in packages:
            distinct[package.identity, package.version] = package
    return sorted(distinct.values(), key=lambda package: package.identity)


def _without(by_path: dict[str, T], gone: set[str]) -> dict[str, T]:
    return {path: value for path, value in by_path.items() if gone.isdisjoint(with_parents(path))}


def changed_packages(store: Store, image: str, old_digest: str, new_digest: str, state: State) -> list[PackageChange]:
    """The packages that differ between two images, Python's first. Raises ImageGone if one has been pruned."""
    if old_digest == new_digest:
        return []
    sides = [layers_of(store, image, digest)[0] for digest in (old_digest, new_digest)]
    old = {package.identity: package for package in packages_in(sides[0], state)}
    new = {package.identity: package for package in packages_in(sides[1], state)}
    # A package that only moved, as to the folder of a newer Python, is one package still.
    arrived = {identity[:2]: identity for identity in new if identity not in old}
    changes = []
    for identity, before in old.items():
        after = new.pop(identity, None)
        if not after and identity[:2] in arrived:
            after = new.pop(arrived.pop(identity[:2]))
        if not after:
            changes.append(PackageChange(before.kind, before.name, before.version, None, before.location))
        elif after.version != before.version:
            changes.append(PackageChange(after.kind, after.name, before.version, after.version, after.location))
    for added in new.values():
        changes.append(PackageChange(added.kind, added.name, None, added.version, added.location))
    return sorted(changes, key=lambda change: (change.kind != "python", change.name.lower()))


def unread_bytes(store: Store, images: Iterable[tuple[str, str]], state: State) -> int:
    """How much must be downloaded to list the packages of these images, each given as its name and digest."""
    layers: list[Layer] = []

    def add_layers(image: tuple[str, str]) -> None:
        with contextlib.suppress(ImageGone):
            layers.extend(layers_of(store, *image)[0])

    stop.in_parallel(add_layers, set(images))
    return Scanner(state).unread_bytes(layers)
