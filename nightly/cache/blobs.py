"""Where catalogs and layers are kept: in a registry's repository, or in a folder."""

import contextlib
import gzip
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from nightly.cache.catalog import Blob, Catalog, Layer
from nightly.registry.repository import OCI_CONFIG, OCI_INDEX, OCI_LAYER, OCI_MANIFEST, Manifest, Repository, digest_of
from nightly.support import stop
from nightly.support.errors import TransientError, Unreadable
from nightly.support.files import write_atomic
from nightly.support.reference import platform_fields

_GZIP = f"{OCI_LAYER}+gzip"
_CATALOG = "nightly.catalog"
_MOST_BLOBS = 198  # GitLab takes 200 references in a manifest, so a larger catalog is an index of several


class StoredCatalog(NamedTuple):
    """A catalog as it was read. The digest tells it from a later one of the same name."""

    name: str
    digest: str
    catalog: Catalog
    parts: tuple[str, ...] = ()  # the digests of the images that list its layers, if it is an index


class BlobStore(Protocol):
    """A place for catalogs. A layer stays there for as long as a catalog lists it."""

    def read(self, name: str) -> StoredCatalog | None:
        """Returns the catalog of that name, or None if it is gone."""

    def write(self, name: str, catalog: Catalog) -> None:
        """Stores a catalog whose layers are stored already."""

    def delete(self, stored: StoredCatalog) -> None:
        """Removes a catalog, unless another has taken its name."""

    def tidy(self, stored: StoredCatalog) -> None:
        """The same, if it goes at once."""

    def put(self, file: Path) -> Blob:
        """Stores a tar file, which is compressed unless its name ends in .tar. The file may be moved."""

    def fetch(self, blob: Blob, path: Path) -> None:
        """Writes a blob to a file, and checks its digest."""

    def has(self, blob: Blob) -> bool:
        """Says whether a blob is still there."""

    def is_whole(self, blob: Blob) -> bool:
        """Reads a blob, and says whether it has its digest. A store that does not answer is an error."""


def _describe(file: Path) -> Blob:
    digest, size = digest_of(file), file.stat().st_size
    if file.suffix == ".tar":
        return Blob(media_type=OCI_LAYER, digest=digest, size=size, diff_id=digest)
    with gzip.open(file) as unpacked:
        diff_id = "sha256:" + hashlib.file_digest(unpacked, "sha256").hexdigest()
    return Blob(media_type=_GZIP, digest=digest, size=size, diff_id=diff_id)


def _blobs(catalog: Catalog) -> list[Blob]:
    return [blob for layer in catalog.layers for blob in (layer.content, layer.index)]


class RegistryBlobs:
    """A catalog is an annotation on an ordinary image whose layers are the cache's layers and their indexes."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository

    def read(self, name: str) -> StoredCatalog | None:
        digest = self.repository.digest(name)
        if not (digest and (manifest := self.repository.manifest(digest))):
            return None
        text = manifest.fields.get("annotations", {}).get(_CATALOG, "")
        parts = tuple(part["digest"] for part in manifest.children)
        return StoredCatalog(name, digest, Catalog.parse(text, f"the cache {name}"), parts)

    def write(self, name: str, catalog: Catalog) -> None:
        annotations = {"nightly.name": name, _CATALOG: catalog.model_dump_json()}
        blobs = _blobs(catalog)
        if len(blobs) <= _MOST_BLOBS:
            self.repository.put_manifest(name, self._image(blobs, "unknown/unknown", annotations))
            return
        parts = []
        for start in range(0, len(blobs), _MOST_BLOBS):
            some = blobs[start : start + _MOST_BLOBS]
            part = self._image(some, "unknown/unknown", {"nightly.part": uuid.uuid4().hex})
            self.repository.put_manifest(part.digest, part)
            parts.append({"mediaType": part.media_type, "digest": part.digest, "size": len(part.body)})
        self.repository.put_manifest(name, Manifest.of(OCI_INDEX, manifests=parts, annotations=annotations))

    def delete(self, stored: StoredCatalog) -> None:
        for digest in (stored.digest, *stored.parts):
            self.repository.delete(digest)

    def tidy(self, stored: StoredCatalog) -> None:
        self.repository.discard(stored.digest, *stored.parts)

    def put(self, file: Path) -> Blob:
        blob = _describe(file)
        self.repository.put_blob(file, blob.media_type)
        return blob

    def fetch(self, blob: Blob, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._pieces(blob))

    def _pieces(self, blob: Blob) -> Iterator[bytes]:
        try:
            yield from self.repository.stream(blob.digest)
        except TransientError:
            if self.repository.is_cut_short(blob.digest, blob.size):
                raise Unreadable(f"{self.repository.name}@{blob.digest} is cut short") from None
            raise

    def has(self, blob: Blob) -> bool:
        return self.repository.has_blob(blob.digest)

    def is_whole(self, blob: Blob) -> bool:
        try:
            for _ in self._pieces(blob):
                stop.check()
        except Unreadable:
            return False
        return True

    @contextlib.contextmanager
    def image_of(self, layers: Sequence[Layer], platform: str) -> Iterator[str]:
        """Yields the reference of an image of just these layers, for a builder to pull."""
        manifest = self._image([layer.content for layer in layers], platform, {"nightly.restore": uuid.uuid4().hex})
        self.repository.put_manifest(manifest.digest, manifest)
        try:
            yield f"{self.repository.name}@{manifest.digest}"
        finally:
            self.repository.discard(manifest.digest)

    def pushed_layers(self, tag: str, ids: Sequence[str]) -> tuple[str, list[Blob]]:
        """Returns the digest and the layers of the image that a builder has pushed, with a layer for each id."""
        manifest = self.repository.manifest(tag)
        config = self.repository.blob(manifest.fields["config"]["digest"]) if manifest else b""
        if not manifest or not all(name.encode() in config for name in ids):
            raise TransientError(f"another machine has overwritten {self.repository.name}:{tag}")
        blobs = []
        for layer, diff_id in zip(manifest.fields["layers"], json.loads(config)["rootfs"]["diff_ids"], strict=True):
            # The classic image store pushes the same gzip format under Docker's name for it.
            media_type = _GZIP if layer["mediaType"].endswith("gzip") else layer["mediaType"]
            blobs.append(Blob(media_type=media_type, digest=layer["digest"], size=layer["size"], diff_id=diff_id))
        return manifest.digest, blobs

    def _image(self, blobs: Sequence[Blob], platform: str, annotations: dict[str, str]) -> Manifest:
        rootfs = {"type": "layers", "diff_ids": [blob.diff_id for blob in blobs]}
        config = {**platform_fields(platform), "rootfs": rootfs}
        described = self.repository.put_blob(json.dumps(config).encode(), OCI_CONFIG)
        layers = [{"mediaType": blob.media_type, "digest": blob.digest, "size": blob.size} for blob in blobs]
        # Some registries refuse an image with no layer.
        layers = layers or [{**described, "mediaType": OCI_LAYER}]
        return Manifest.of(OCI_MANIFEST, config=described, layers=layers, annotations=annotations)


class FolderBlobs:
    """A catalog is the file NAME.json, and the layers are in the folder `blobs` beside it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> StoredCatalog | None:
        try:
            text = (self.folder / f"{name}.json").read_bytes()
        except FileNotFoundError:
            return None
        return StoredCatalog(name, digest_of(text), Catalog.parse(text, f"the cache {name}"))

    def write(self, name: str, catalog: Catalog) -> None:
        write_atomic(self.folder / f"{name}.json", catalog.model_dump_json())

    def delete(self, stored: StoredCatalog) -> None:
        """Removes a catalog, and those of its layers that no other lists."""
        (self.folder / f"{stored.name}.json").unlink(missing_ok=True)
        others = "".join(self._texts())
        for blob in _blobs(stored.catalog):
            if blob.digest not in others:
                self._path(blob).unlink(missing_ok=True)

    tidy = delete

    def put(self, file: Path) -> Blob:
        blob = _describe(file)
        self._path(blob).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, self._path(blob))
        return blob

    def fetch(self, blob: Blob, path: Path) -> None:
        if not self.is_whole(blob):
            raise Unreadable(f"{self._path(blob)} is damaged")
        os.link(self._path(blob), path)

    def has(self, blob: Blob) -> bool:
        return self._path(blob).exists()

    def is_whole(self, blob: Blob) -> bool:
        return self.has(blob) and digest_of(self._path(blob)) == blob.digest

    def _path(self, blob: Blob) -> Path:
        return self.folder / "blobs" / blob.digest.removeprefix("sha256:")

    def _texts(self) -> Iterable[str]:
        for file in self.folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                yield file.read_text(errors="replace")
