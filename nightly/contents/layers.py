"""Finds the images that a cell stands for, and streams their layers from the registry or from the engine."""

import functools
import gzip
import io
import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import zstandard

from nightly.records.history import History
from nightly.records.record import Result
from nightly.records.records import Records
from nightly.records.store import Store
from nightly.registry.repository import Manifest, Repository
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError, logger, unknown

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_BUFFER = 1 << 16


class Recorded(NamedTuple):
    """An image that was built, with the night that recorded it."""

    night: str
    result: Result
    digest: str


def recorded_images(
    records: Records, history: History, cell: str, night: str | None, image: str | None
) -> list[Recorded]:
    """A cell's images in that night. Without one, each is the last that passed, or else the newest that was built."""
    record, results = records.night_with(cell, image, night)
    date = record.lock.date
    chosen, missing = [], []
    for result in results:
        good = None if night else history.current(result.job_id)
        if good:
            if result.finished and result.digest != good.digest and date > good.date:
                outcome = history.why_not(result) or result.status
                taken = f"{result.image} is taken from night {good.date}, its last good one"
                logger.warning(f"{taken}; in night {date} it was {outcome}")
            chosen.append(Recorded(good.date, good.result, good.digest))
        elif result.digest:
            chosen.append(Recorded(date, result, result.digest))
        else:
            missing.append(f"night {date} made no image {result.image} for {cell}: its status is {result.status}")
    if not chosen:
        raise UsageError("\n".join(missing))
    for message in missing:
        logger.warning(message)
    return chosen


def image_to_export(images: Sequence[Recorded], records: Records, history: History, night: str | None) -> Recorded:
    """The one image that no other is built on. One that did not pass must be asked for by its night."""
    needed = {name for found in images for name in found.result.inputs.needs}
    final = [found for found in images if found.result.image not in needed]
    if len(final) != 1:
        names = ", ".join(found.result.image for found in images)
        raise UsageError(f"the cell has several images; choose one of {names} with --image")
    date, result, _ = final[0]
    if why_not := history.why_not(result):
        what = f"{result.image} of night {date} was {why_not}"
        if not night:
            raise UsageError(f"{what}, and no image of it stands; `--night {date}` exports it all the same")
        logger.warning(what)
    return final[0] if night or result.checks else _last_proven(final[0], records, history)


def _last_proven(image: Recorded, records: Records, history: History) -> Recorded:
    """An image without checks is proven only by those that are built on it, so all of these must have passed."""
    cell, name = job_id = image.result.job_id
    for date in reversed([date for date in records.dates() if date <= image.night]):
        night = records.find_night(date)
        result = night.find(job_id) if night else None
        if not (night and result and result.digest):
            continue
        proof = {name: result}
        for other in night.by_cell()[cell]:  # each comes after those that it needs
            if proof.keys() & other.inputs.needs.keys():
                proof[other.image] = other
        if all(map(history.stands, proof.values())):
            if result.digest != image.digest:
                logger.warning(f"{name} is taken from night {date}, the last in which all that needs it passed")
            return Recorded(date, result, result.digest)
    raise UsageError(
        f"what is built on {name} has not passed in any night; `--night {image.night}` exports it all the same"
    )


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
