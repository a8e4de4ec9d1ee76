"""A project's stored caches, for compilers and for kernels alike: their names, and reading and writing catalogs.

Each save writes a catalog under a new name, `catalog-PREFIX.KEY.RANDOM`, and deletes those that it has merged.
Format 1 stored a cache as one archive, `files-PREFIX.KEY.STAMP`. Those are still read.
"""

import contextlib
import functools
import random
import re
import sqlite3
import tarfile
import uuid
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from nightly.cache.blobs import FolderShelf, RegistryShelf, Shelf, StoredCatalog
from nightly.cache.catalog import Catalog, merge
from nightly.records.documents import Documents, FolderDocuments, RegistryDocuments
from nightly.records.kinds import in_scope, split_scope
from nightly.support import stop
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.log import logger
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
    """The parts of a stored name. The kind is `catalog`, `upload` or, in format 1, `files`."""

    scope: str
    kind: str
    cache: CacheName
    suffix: str

    @classmethod
    def parse(cls, name: str) -> "CacheTag | None":
        """Returns None for a name that is not a cache's."""
        scope, rest = split_scope(name)
        found = re.fullmatch(r"(catalog|upload|files)-([^.]+)\.([^.]*)\.([0-9a-f]+)", rest)
        return cls(scope, found[1], CacheName(found[2], found[3]), found[4]) if found else None

    @property
    def name(self) -> str:
        """The tag, or in a folder the file's name."""
        return in_scope(self.scope, f"{self.kind}-{self.cache.prefix}.{self.cache.key}.{self.suffix}")


def best_archive(tags: Iterable[CacheTag], name: CacheName) -> CacheTag | None:
    """Returns the newest archive of format 1 with this name, or else with its prefix."""
    archives = (tag for tag in tags if tag.kind == "files" and tag.cache.prefix == name.prefix)
    return max(archives, key=lambda tag: (tag.cache == name, tag.suffix.zfill(20)), default=None)


class Caches:
    """The stored caches as one scope sees them. It reads the real nights' caches too, and writes only its own."""

    def __init__(self, documents: Documents, scope: str) -> None:
        self.documents, self.scope = documents, scope
        self._written: dict[CacheName, CacheTag] = {}  # a registry's list of tags may lag behind

    @functools.cached_property
    def shelf(self) -> Shelf:
        """Where the catalogs and layers are."""
        if isinstance(self.documents, RegistryDocuments):
            return RegistryShelf(self.documents.repository)
        if isinstance(self.documents, FolderDocuments):
            return FolderShelf(self.documents.folder)
        raise NightlyError("this store keeps no caches")

    @property
    def repository(self) -> str | None:
        """The name of the registry's repository that holds the caches, if they are in one."""
        return self.documents.repository.name if isinstance(self.documents, RegistryDocuments) else None

    @functools.cached_property
    def _at_start(self) -> list[CacheTag]:
        return self._tags()

    def _tags(self) -> list[CacheTag]:
        tags = filter(None, map(CacheTag.parse, self.documents.names()))
        return [tag for tag in tags if tag.scope in ("", self.scope)]

    def archive(self, name: CacheName) -> CacheTag | None:
        """Returns the newest archive of format 1 with this name, or else with its prefix."""
        return best_archive(self._at_start, name)

    def download(self, archive: CacheTag, path: Path) -> None:
        """Writes an archive of format 1, a gzipped tar file with one top folder, to the path."""
        self.documents.download(archive.name, path)

    def read(self, name: CacheName) -> list[StoredCatalog]:
        """Returns the catalogs that a cache has right now. One that is damaged or too new is left out."""

        def read_one(tag: CacheTag) -> StoredCatalog | bool:
            try:
                return self.shelf.read(tag.name) or False
            except (TransientError, LoginRefused):
                raise
            except NightlyError as error:
                logger.warning(f"a part of a cache is not used: {error}")
                return True

        def listed() -> set[CacheTag]:
            return {tag for tag in self._tags() if tag.kind == "catalog" and tag.cache == name}

        def attempt() -> list[StoredCatalog]:
            tags = listed()
            while True:
                own = {self._written[name]} - tags if name in self._written else set()
                found = stop.in_parallel(read_one, [*sorted(tags), *own])
                # One that is gone was merged into a newer one a moment ago.
                if all(found[: len(tags)]) or tags == (tags := listed()):
                    return [stored for stored in found if isinstance(stored, StoredCatalog)]

        return retrying(attempt)

    def most_similar(self, name: CacheName, traits: Collection[str]) -> Catalog | None:
        """Returns the image's other cache that a new one should start from: that of the most similar builds."""
        others = {tag.cache for tag in self._at_start if tag.kind == "catalog" and tag.cache.prefix == name.prefix}
        found = stop.in_parallel(lambda other: self.read(other), sorted(others - {name}))
        catalogs = [merge([stored.catalog for stored in some]) for some in found if some]

        def rank(catalog: Catalog) -> tuple[int, float]:
            newest = max((use.seen.timestamp() for use in catalog.cells.values()), default=0)
            return len(set(traits) & set(catalog.traits)), newest

        return max(catalogs, key=rank, default=None)

    def write(self, name: CacheName, catalog: Catalog) -> None:
        """Stores a catalog, merged with whatever other machines have stored meanwhile."""
        current = self.read(name)
        own = [stored for stored in current if split_scope(stored.name)[0] == self.scope]
        tag = self._next_tag("catalog", name, [stored.name for stored in own])
        self.shelf.write(tag.name, merge([catalog, *(stored.catalog for stored in current)]))
        self._written[name] = tag
        with contextlib.suppress(NightlyError):  # a registry may refuse, and then the names are used again
            for stored in own:
                if stored.name != tag.name:
                    self.shelf.delete(stored)

    def upload_tag(self, name: CacheName) -> str:
        """Returns a tag under which a builder may push new layers, until a catalog lists them."""
        taken = [tag.name for tag in self._tags() if tag[:3] == (self.scope, "upload", name)]
        return self._next_tag("upload", name, taken).name

    def _next_tag(self, kind: str, name: CacheName, taken: list[str]) -> CacheTag:
        suffix = random.choice(taken).rpartition(".")[2] if len(taken) >= _MAX_NAMES else uuid.uuid4().hex[:8]
        return CacheTag(self.scope, kind, name, suffix)
