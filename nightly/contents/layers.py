"""Streams an image's layers as tar archives, from the registry or from the engine."""

import contextlib
import functools
import gzip
import io
import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import zstandard

from nightly.records.store import Store
from nightly.registry.repository import Descriptor, Repository
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError, unknown

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_BUFFER = 1 << 16


class ImageGone(UsageError):
    """The image has been pruned or deleted."""


class Removal(NamedTuple):
    """A whiteout: a layer's note that a path of the layers below is gone, or that only what is inside it is."""

    path: str
    only_inside: bool


class Entry(NamedTuple):
    """One member of a layer. `path` has no leading slash and no `..`. `open` works only until the next member."""

    path: str
    member: tarfile.TarInfo
    open: Callable[[], Any]

    @property
    def removal(self) -> Removal | None:
        """What this entry removes, if it is a whiteout."""
        folder, name = posixpath.split(self.path)
        if name == _OPAQUE:
            return Removal(folder, True)
        if name.startswith(_WHITEOUT) and name.removeprefix(_WHITEOUT) not in ("", ".", ".."):
            return Removal(posixpath.join(folder, name.removeprefix(_WHITEOUT)), False)
        return None


def clean_path(name: str) -> str:
    """A path as a container would resolve it from its root, without the leading slash."""
    return posixpath.normpath(f"/{name}").lstrip("/")


def is_within(path: str, folder: str) -> bool:
    """Whether a clean path is that folder or lies below it."""
    return not folder or path == folder or path.startswith(f"{folder}/")


@dataclass(frozen=True)
class Layer:
    """One layer, which is fetched each time that its entries are read."""

    digest: str
    size: int
    media_type: str
    pieces: Callable[[], Iterator[bytes]]

    def entries(self) -> Iterator[Entry]:
        """Yields the members in order, in bounded memory. A damaged layer raises an error by the end at the latest."""
        pieces = self.pieces()
        try:
            with tarfile.open(fileobj=self._unpacked(pieces), mode="r|", bufsize=_BUFFER) as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every header
                    yield Entry(clean_path(member.name), member, functools.partial(archive.extractfile, member))
            for _ in pieces:  # the digest is checked after the last piece
                pass
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, EOFError) as error:
            raise NightlyError(f"cannot read the layer {self.digest} ({self.media_type}): {error}") from None
        finally:
            if isinstance(pieces, Generator):
                pieces.close()

    def _unpacked(self, pieces: Iterator[bytes]) -> Any:
        packed: IO[bytes] = io.BufferedReader(_Reader(pieces), _BUFFER)
        if self.media_type.endswith("zstd"):
            return zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        return gzip.GzipFile(fileobj=packed) if self.media_type.endswith("gzip") else packed


class _Reader(io.RawIOBase):
    """A file that reads from an iterator of bytes."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        stop.check()
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class Layers(NamedTuple):
    """An image's layers, lowest first. `platform` says which was read, if the image has several."""

    layers: list[Layer]
    platform: str | None = None


def layers_of(store: Store, image: str, digest: str, platform: str | None = None) -> Layers:
    """The layers of one platform, by default the first. In the engine, the whole file system counts as one layer."""
    gone = ImageGone(f"{store.images.name(image)}@{digest} is gone, most likely pruned; choose a later night")
    if not store.registry:
        if platform:
            raise UsageError("--platform needs a registry; the engine gives an image for its own platform only")
        if not store.images.digest(image, digest):
            raise gone
        return Layers([Layer(digest, store.images.size(image, digest), "tar", functools.partial(_exported, digest))])
    repository = store.registry.repository(image)
    if not (manifest := repository.manifest(digest)):
        raise gone
    children = {_platform(child.get("platform", {})): child for child in manifest.children}
    children.pop("unknown/unknown", None)  # attestations
    known = children or ([_platform_in_config(repository, manifest.fields["config"])] if platform else [])
    chosen = next((name for name in known if not platform or is_within(name, platform)), None)
    if platform and not chosen:
        raise UsageError("--platform: " + unknown("platform", platform, known))
    if chosen in children and not (manifest := repository.manifest(children[chosen]["digest"])):
        raise gone
    layers = [
        Layer(blob["digest"], blob["size"], blob["mediaType"], functools.partial(repository.stream, blob["digest"]))
        for blob in manifest.fields.get("layers", [])
    ]
    return Layers(layers, chosen if len(children) > 1 else None)


def _platform(described: dict[str, str]) -> str:
    return "/".join(filter(None, map(described.get, ("os", "architecture", "variant"))))


def _platform_in_config(repository: Repository, config: Descriptor) -> str:
    return _platform(json.loads(repository.blob(config["digest"])))


def _exported(image_id: str) -> Iterator[bytes]:
    """The files of a container that is created for the purpose, and never started."""
    from nightly.engine.client import connect, explained  # the SDK is slow to import

    with explained():
        api = connect()
        container = api.create_container(image_id, entrypoint=["none"], network_disabled=True)["Id"]
        try:
            yield from api.export(container)
        finally:
            with contextlib.suppress(OSError):  # the SDK's errors are OSErrors
                api.remove_container(container, v=True)
