"""An image's Python and Debian packages, and which of them differ between two images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.utils import canonicalize_name

from nightly.contents.findings import Kind, Package, Scanner
from nightly.contents.layers import ImageGone, Layer, layers_of
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import stop

_AT_ONCE = 4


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
    for found in stop.in_parallel(Scanner(state).findings, layers, _AT_ONCE):
        gone = {removal.path for removal in found.removals}
        records = {path: packages for path, packages in records.items() if gone.isdisjoint(_with_parents(path))}
        records |= found.records
    return sorted({(_identity(p), p.version): p for some in records.values() for p in some}.values(), key=_identity)


def _with_parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) + 1)]


class _Identity(NamedTuple):
    kind: Kind
    name: str
    location: str


def _identity(package: Package) -> _Identity:
    name = canonicalize_name(package.name) if package.kind == "python" else package.name
    return _Identity(package.kind, name, package.location)


def changed_packages(store: Store, image: str, old_digest: str, new_digest: str, state: State) -> list[PackageChange]:
    """The packages that differ between two images, Python's first. Raises ImageGone if one has been pruned."""
    if old_digest == new_digest:
        return []
    sides = [layers_of(store, image, digest).layers for digest in (old_digest, new_digest)]
    old, new = ({_identity(package): package for package in packages_in(layers, state)} for layers in sides)
    # A package that only moved, as to the folder of a newer Python, is one package still.
    moved = {(key.kind, key.name): key for key in new if key not in old}
    for key in [key for key in old if key not in new]:
        if now := moved.pop((key.kind, key.name), None):
            old[now] = old.pop(key)
    changes = [
        PackageChange(key.kind, package.name, _version(old.get(key)), _version(new.get(key)), package.location)
        for key, package in (old | new).items()
    ]
    differing = (change for change in changes if change.old != change.new)
    return sorted(differing, key=lambda change: (change.kind != "python", change.name.lower()))


def _version(package: Package | None) -> str | None:
    return package.version if package else None


def unread_bytes(store: Store, images: Iterable[tuple[str, str]], state: State) -> int:
    """How much must be downloaded to list the packages of these images, each given as its name and digest."""

    def layers(image: tuple[str, str]) -> list[Layer]:
        try:
            return layers_of(store, *image).layers
        except ImageGone:
            return []

    return Scanner(state).unread_bytes(layer for found in stop.in_parallel(layers, set(images)) for layer in found)
