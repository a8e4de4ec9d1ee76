"""The bytes of a compiler cache that go into and out of the registry, as the registry itself counts them."""

import re
from pathlib import Path

from nightly.registry.repository import Repository
from sandbox import Sandbox


class Traffic:
    """Counts every blob and manifest of the cache repository, less the blobs of BuildKit's layer caches."""

    def __init__(self, box: Sandbox, repository: str) -> None:
        self._repository = Repository(f"{box.registry}/{repository}")
        self._log = box.folder / "registry/registry.log"
        self._storage = box.folder / "registry/data/docker/registry/v2"
        self._offset = 0
        self._uploaded: set[str] = set()
        self._layer_caches: set[str] = set()

    def since_last_call(self) -> tuple[int, int]:
        """Returns all bytes that were uploaded, and those of the layers and indexes that were downloaded."""
        for tag in self._repository.tags():
            if tag.startswith("layers-"):
                fields = self._repository.existing(tag).fields
                self._layer_caches |= {blob["digest"][7:] for blob in (fields["config"], *fields["layers"])}
        with self._log.open(errors="replace") as log:
            log.seek(self._offset)
            text, self._offset = log.read(), log.tell()
        path = re.escape(self._repository.path)
        gets = re.findall(rf'"GET /v2/{path}/blobs/sha256:(\w+) HTTP\S+ 20[06] (\d+)', text)
        folder = self._storage / "repositories" / self._repository.path
        stored = {link.name for kind in ("_layers", "_manifests/revisions") for link in folder.glob(f"{kind}/sha256/*")}
        new, self._uploaded = stored - self._uploaded - self._layer_caches, stored
        return (
            sum(self._blob(digest).stat().st_size for digest in new),
            sum(int(size) for digest, size in gets if digest not in self._layer_caches and not self._is_json(digest)),
        )

    def _blob(self, digest: str) -> Path:
        return self._storage / "blobs/sha256" / digest[:2] / digest / "data"

    def _is_json(self, digest: str) -> bool:
        with self._blob(digest).open("rb") as blob:
            return blob.read(1) == b"{"
