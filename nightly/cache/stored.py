"""A project's stored caches, for compilers and for kernels alike: their names, and reading and writing catalogs.

Each save writes a catalog under a new name, `catalog-PREFIX.KEY.RANDOM`, and deletes those that it has merged.
"""

import functools
import random
import re
import sqlite3
import tarfile
import uuid
import zlib
from typing import NamedTuple

from nightly.cache.blobs import BlobStore, FolderBlobs, RegistryBlobs, StoredCatalog
from nightly.cache.catalog import Catalog, merge
from nightly.records import kinds
from nightly.records.documents import Documents, FolderDocuments, RegistryDocuments
from nightly.records.kinds import in_scope, split_scope
from nightly.support import stop
from nightly.support.errors import NightlyError, Unreadable, logger
from nightly.support.retry import retrying
from nightly.support.text import fingerprint, slug

# What can go wrong with a cache. All of it only costs time.
CACHE_ERRORS = (NightlyError, OSError, EOFError, TimeoutError, tarfile.TarError, zlib.error, sqlite3.Error)
# Where the registry refuses deletion, a cache has this many names of each kind, and then uses them again.
_MAX_NAMES = 8


class CacheName(NamedTuple):
    """Names a cache. The prefix stands for its id, image and platform, and the key for the cells that share it."""

    prefix: str
    key: str


class CacheSpec(NamedTuple):
    """A cache as the configuration asks for it. A check's cache has the platform `checks`."""

    cache_id: str
    image: str
    platform: str
    key: str
    max_size: int

    @property
    def name(self) -> CacheName:
        """The name under which it is stored."""
        return CacheName(slug(self.cache_id, self.image, self.platform), fingerprint(self.key, 16))


class CacheTag(NamedTuple):
    """The parts of a stored name, `KIND-PREFIX.KEY.SUFFIX`."""

    scope: str
    kind: str
    cache: CacheName
    suffix: str

    @classmethod
    def parse(cls, name: str) -> "CacheTag | None":
        """Returns None for a name that is not a cache's."""
        scope, kind, document_id = kinds.parse(name)
        found = re.fullmatch(r"([^.]+)\.([^.]*)\.([0-9a-f]+)", document_id)
        if not (found and kind and kind.pruned is kinds.Pruned.AS_CACHE):
            return None
        return cls(scope, kind.prefix, CacheName(found[1], found[2]), found[3])

    @property
    def name(self) -> str:
        """The tag, or in a folder the file's name."""
        return in_scope(self.scope, f"{self.kind}-{self.cache.prefix}.{self.cache.key}.{self.suffix}")


class StoredCaches:
    """The stored caches as one scope sees them. It reads the real nights' caches too, and writes only its own."""

    def __init__(self, documents: Documents, scope: str) -> None:
        self.documents, self.scope = documents, scope
        self._written: dict[CacheName, CacheTag] = {}  # a registry's list of tags may lag behind

    @functools.cached_property
    def blobs(self) -> BlobStore:
        """Where the catalogs and layers are."""
        if isinstance(self.documents, RegistryDocuments):
            return RegistryBlobs(self.documents.repository)
        if isinstance(self.documents, FolderDocuments):
            return FolderBlobs(self.documents.folder)
        raise NightlyError("this store keeps no caches")

    @property
    def repository(self) -> str | None:
        """The name of the registry's repository that holds the caches, if they are in one."""
        return self.documents.repository.name if isinstance(self.documents, RegistryDocuments) else None

    @functools.cached_property
    def tags_at_start(self) -> list[CacheTag]:
        """The tags as they were when this was first asked."""
        return self._tags()

    def _tags(self) -> list[CacheTag]:
        tags = filter(None, map(CacheTag.parse, self.documents.names()))
        return [tag for tag in tags if tag.scope in ("", self.scope)]

    def read(self, name: CacheName) -> list[StoredCatalog]:
        """Returns the catalogs that a cache has right now. One that is damaged or too new is left out."""
        gone: set[CacheTag] = set()

        def read_one(tag: CacheTag) -> StoredCatalog | None:
            try:
                stored = self.blobs.read(tag.name)
            except Unreadable as error:
                logger.warning(f"a part of a cache is not used: {error}")
                return None
            if not stored:
                gone.add(tag)
            return stored

        def listed() -> set[CacheTag]:
            return {tag for tag in self._tags() if tag.kind == kinds.CATALOG.prefix and tag.cache == name}

        def attempt() -> list[StoredCatalog]:
            tags = listed()
            while True:
                own = {self._written[name]} if name in self._written else set()
                found = stop.in_parallel(read_one, sorted(tags | own))
                # One that is gone was merged into a newer one a moment ago.
                newer_tags = listed() if gone & tags else tags
                if newer_tags == tags:
                    return [stored for stored in found if stored]
                tags = newer_tags

        return retrying(attempt)

    def newest_sibling(self, name: CacheName) -> Catalog | None:
        """Returns the cache that was used last, of those that differ from this one only in their key."""
        catalog_names = {tag.cache for tag in self.tags_at_start if tag.kind == kinds.CATALOG.prefix}
        siblings = sorted(other for other in catalog_names if other.prefix == name.prefix and other != name)
        catalogs = []
        for found in stop.in_parallel(self.read, siblings):
            catalog = merge([stored.catalog for stored in found])
            if catalog.cells:
                catalogs.append(catalog)
        return max(catalogs, key=lambda catalog: max(use.seen for use in catalog.cells.values()), default=None)

    def write(self, name: CacheName, catalog: Catalog) -> None:
        """Stores a catalog, merged with whatever other machines have stored meanwhile."""
        current = self.read(name)
        own = [stored for stored in current if split_scope(stored.name)[0] == self.scope]
        tag = self._next_tag(kinds.CATALOG.prefix, name, [stored.name for stored in own])
        self.blobs.write(tag.name, merge([catalog, *(stored.catalog for stored in current)]))
        self._written[name] = tag
        for stored in own:
            if stored.name != tag.name:
                self.blobs.tidy(stored)  # a registry may refuse, and then the names are used again

    def upload_tag(self, name: CacheName) -> str:
        """Returns a tag under which a builder may push new layers, until a catalog lists them."""
        kind = kinds.UPLOAD.prefix
        taken = [tag.name for tag in self._tags() if (tag.scope, tag.kind, tag.cache) == (self.scope, kind, name)]
        return self._next_tag(kind, name, taken).name

    def _next_tag(self, kind: str, name: CacheName, taken: list[str]) -> CacheTag:
        suffix = random.choice(taken).rpartition(".")[2] if len(taken) >= _MAX_NAMES else uuid.uuid4().hex[:8]
        return CacheTag(self.scope, kind, name, suffix)
