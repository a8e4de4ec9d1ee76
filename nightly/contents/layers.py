"""Streams an image's layers from the registry or from the engine."""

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
from nightly.registry.repository import Manifest, Repository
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
        hidden = name.removeprefix(_WHITEOUT)
        if name == _OPAQUE:
            return Removal(folder, only_inside=True)
        if hidden not in (name, "", ".", ".."):
            return Removal(posixpath.join(folder, hidden), only_inside=False)
        return None


def clean_path(name: str) -> str:
    """A path as a container would resolve it from its root, without the leading slash."""
    return posixpath.normpath(f"/{name}").lstrip("/")


def is_within(path: str, folder: str) -> bool:
    """Whether a clean path is that folder or lies below it."""
    return not folder or path == folder or path.startswith(f"{folder}/")


def with_parents(path: str) -> list[str]:
    """Each step from the root, which is the empty path, to a clean path."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) + 1)]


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


def layers_of(store: Store, image: str, digest: str, platform: str | None = None) -> tuple[list[Layer], str | None]:
    """An image's layers, lowest first, and which platform was read if it has several. The default is the first."""
    gone = ImageGone(f"{store.images.name(image)}@{digest} is gone, most likely pruned; choose a later night")
    if not store.registry:
        from nightly.engine.containers import file_system_of  # the SDK is slow to import

        if platform:
            raise UsageError("--platform needs a registry; the engine gives an image for its own platform only")
        if not store.images.digest(image, digest):
            raise gone
        return [Layer(digest, store.images.size(image, digest), "tar", functools.partial(file_system_of, digest))], None

    repository = store.registry.repository(image)
    whole = repository.manifest(digest)
    if not whole:
        raise gone
    chosen, name = _choose_platform(repository, whole, platform)
    manifest = repository.manifest(chosen)
    if not manifest:
        raise gone
    layers = []
    for blob in manifest.layers:
        pieces = functools.partial(repository.stream, blob["digest"])
        layers.append(Layer(blob["digest"], blob["size"], blob["mediaType"], pieces))
    return layers, name


def _choose_platform(repository: Repository, manifest: Manifest, platform: str | None) -> tuple[str, str | None]:
    """The digest of the image for a platform, and that platform's name if there are several."""
    digests = {_platform(child.get("platform", {})): child["digest"] for child in manifest.images}
    if not (platform or digests):
        return manifest.digest, None
    if not digests:  # an image that is no index names its platform only in its configuration
        digests = {_platform(json.loads(repository.blob(manifest.fields["config"]["digest"]))): manifest.digest}
    for name, digest in digests.items():
        if is_within(name, platform or ""):
            return digest, name if len(digests) > 1 else None
    raise UsageError("--platform: " + unknown("platform", str(platform), digests))


def _platform(described: dict[str, str]) -> str:
    return "/".join(described[key] for key in ("os", "architecture", "variant") if described.get(key))
