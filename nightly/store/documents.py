"""Named JSON documents, each with at most one attached file: in a repository, or in a folder."""

import base64
import shutil
from pathlib import Path
from typing import Protocol

from nightly.store.registry import OCI_MANIFEST, Manifest, Repository
from nightly.support.errors import NightlyError
from nightly.support.files import replacing

_DOCUMENT = "application/vnd.nightly.document.v1+json"
_ATTACHMENT = "application/vnd.nightly.attachment.v1+gzip"
# Up to this size a document is repeated in its manifest, which saves its reader a request.
_INLINE = 32 << 10


class Documents(Protocol):
    """A place that keeps JSON documents by name. Each may have one attached file."""

    def names(self) -> list[str]:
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
    """Documents in a registry's repository. Each is a manifest, and its name is the tag."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository

    def names(self) -> list[str]:
        return self.repository.tags()

    def get(self, name: str) -> bytes | None:
        manifest = self.repository.manifest(name)
        config = manifest.fields.get("config", {}) if manifest else {}
        if config.get("mediaType") != _DOCUMENT:
            return None
        return base64.b64decode(config["data"]) if "data" in config else self.repository.blob(config["digest"])

    def put(self, name: str, document: bytes, attachment: Path | None = None) -> None:
        config = self.repository.put_blob(document, _DOCUMENT)
        layer = self.repository.put_blob(attachment, _ATTACHMENT) if attachment else dict(config)
        if len(document) <= _INLINE:
            config["data"] = base64.b64encode(document).decode()
        # With its name inside, no two documents share a digest, so deleting one leaves the others.
        manifest = Manifest.of(OCI_MANIFEST, config=config, layers=[layer], annotations={"nightly.name": name})
        self.repository.put_manifest(name, manifest)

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
