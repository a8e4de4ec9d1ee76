"""Named JSON documents, each with at most one attached file: in a repository, or in a folder."""

import base64
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from nightly.registry.repository import (
    EMPTY_CONFIG,
    OCI_CONFIG,
    OCI_LAYER,
    OCI_MANIFEST,
    Manifest,
    Repository,
    describe,
)
from nightly.support.errors import NightlyError
from nightly.support.files import replacing

_FORMAT = "nightly.document"  # the annotation that marks a document, with the version of this layout
_FORMAT_1 = "application/vnd.nightly.document.v1+json"  # there the document was the config, and had this type
# Up to this size a document is repeated in its manifest, which saves its reader a request. OCI asks registries to take
# manifests of 4 MB, but some can be set to less.
_INLINE = 128 << 10


class Documents(Protocol):
    """A place that keeps JSON documents by name. Each may have one attached file."""

    def names(self) -> Iterable[str]:
        """Lists the names of all documents."""

    def get(self, name: str) -> bytes | None:
        """Returns a document, or None if there is none of that name."""

    def put(self, name: str, document: bytes, attachment: Path | None = None) -> None:
        """Stores a document, replacing any of the same name."""

    def download(self, name: str, path: Path) -> None:
        """Writes the document's attachment to the path."""

    def delete(self, name: str) -> None:
        """Removes a document and its attachment, if it exists."""


class RegistryDocuments:
    """Documents in a registry's repository. Each looks like an image for no platform, whose tag is its name.

    The last layer is the document, and a layer before it is the attachment.
    """

    def __init__(self, repository: Repository) -> None:
        self.repository = repository

    def names(self) -> Iterable[str]:
        return self.repository.each_tag()

    def get(self, name: str) -> bytes | None:
        if not (manifest := self.repository.manifest(name)):
            return None
        try:
            if _FORMAT in manifest.fields.get("annotations", {}):
                blob = manifest.fields["layers"][-1]
            elif (blob := manifest.fields.get("config", {})).get("mediaType") != _FORMAT_1:
                return None
            return base64.b64decode(blob["data"]) if "data" in blob else self.repository.blob(blob["digest"])
        except (LookupError, ValueError, TypeError, AttributeError):
            raise NightlyError(f"the manifest of {self.repository.name}:{name} is damaged") from None

    def put(self, name: str, document: bytes, attachment: Path | None = None) -> None:
        self.repository.put_manifest(name, self.upload(name, document, attachment))

    def upload(self, name: str, document: bytes, attachment: Path | None = None) -> Manifest:
        """Uploads a document's blobs, and returns the manifest that stores it once it is put."""
        config = describe(EMPTY_CONFIG, OCI_CONFIG)
        if not self.repository.has_blob(config["digest"]):
            self.repository.put_blob(EMPTY_CONFIG, OCI_CONFIG)
        layers = [self.repository.put_blob(attachment, f"{OCI_LAYER}+gzip")] if attachment else []
        layers.append(self.repository.put_blob(document, OCI_LAYER))
        if len(document) <= _INLINE:
            layers[-1]["data"] = base64.b64encode(document).decode()
        # With its name inside, no two documents share a digest, so deleting one leaves the others.
        return Manifest.of(OCI_MANIFEST, config=config, layers=layers, annotations={_FORMAT: "2", "nightly.name": name})

    def download(self, name: str, path: Path) -> None:
        manifest = self.repository.manifest(name)
        if not (manifest and manifest.fields.get("layers")):
            raise NightlyError(f"{self.repository.name}:{name} is gone")
        self.repository.download(manifest.fields["layers"][0]["digest"], path)

    def delete(self, name: str) -> None:
        if digest := self.repository.digest(name):
            self.repository.delete(digest)


class FolderDocuments:
    """Documents in a folder, as NAME.json with the attachment in NAME.gz."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.json"))

    def get(self, name: str) -> bytes | None:
        try:
            return (self.folder / f"{name}.json").read_bytes()
        except FileNotFoundError:
            return None

    def put(self, name: str, document: bytes, attachment: Path | None = None) -> None:
        if attachment:
            with replacing(self.folder / f"{name}.gz") as scratch:
                shutil.copyfile(attachment, scratch)
        with replacing(self.folder / f"{name}.json") as scratch:
            scratch.write_bytes(document)

    def download(self, name: str, path: Path) -> None:
        try:
            shutil.copyfile(self.folder / f"{name}.gz", path)
        except FileNotFoundError:
            raise NightlyError(f"{self.folder / name}.gz is gone") from None

    def delete(self, name: str) -> None:
        for suffix in (".json", ".gz"):
            (self.folder / f"{name}{suffix}").unlink(missing_ok=True)
