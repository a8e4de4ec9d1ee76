"""Works out which of a project's stored caches no later night would use."""

import contextlib
import functools
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.cache import archives
from nightly.cache.blobs import RegistryBlobs, StoredCatalog
from nightly.cache.catalog import Catalog
from nightly.cache.stored import CacheName, CacheTag, StoredCaches
from nightly.cache.sync import index_folder
from nightly.config.project import Project
from nightly.plan.model import cell_key
from nightly.records import kinds
from nightly.records.record import JobId
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.state import State
from nightly.support.text import fingerprint, slug

_UNUSED = "no cell uses it any more"
_cell_key = functools.cache(cell_key)  # asked for each pair of a tag and a job


class StaleCache(NamedTuple):
    """A cache that may go, why, and what deletes it."""

    name: str
    why: str
    delete: Callable[[], object]


class CachePruner:
    """Lists the caches that may go, given every cell and image that this project's records name, in any scope.

    A cache of any other cell or image may be another project's, and stays. So do all caches of an image that has a
    cell which is not among those `built` yet, since that cell will start from one of them.
    """

    def __init__(
        self,
        project: Project,
        store: Store,
        recorded: Collection[JobId],
        built: Collection[JobId],
        scope_is_over: Callable[[str], bool],
        spent_forces: Collection[str] = (),
    ) -> None:
        """`spent_forces` name the forced builds that no kept image has its layers from."""
        self._spent_forces = spent_forces
        self._project, self._store, self._scope_is_over = project, store, scope_is_over
        self._caches = StoredCaches(store.cache_documents, store.scope)
        self._keys = {}  # each configured job's cache keys
        for cell in project.cells:
            keys = project.lasting_cache_keys(cell)
            for image in project.images_of(cell):
                self._keys[JobId(cell.name, image)] = keys
        self._ours = {*recorded, *self._keys}
        self._awaiting_first_night = {job.image for job in self._keys.keys() - set(built)}
        self._names = list(store.cache_documents.names())
        self._tags = [tag for tag in map(CacheTag.parse, self._names) if tag]
        self._catalog_tags = [tag for tag in self._tags if tag.kind == kinds.CATALOG.prefix]
        self._stored: dict[CacheTag, StoredCatalog] = {}
        for tag, stored in zip(self._catalog_tags, stop.in_parallel(self._read, self._catalog_tags), strict=True):
            if stored and any(JobId(cell, stored.catalog.image) in self._ours for cell in stored.catalog.cells):
                self._stored[tag] = stored
        self._catalogs = {tag: stored.catalog for tag, stored in self._stored.items()}

    def stale(self, state: State) -> Iterator[StaleCache]:
        """Yields what may go from the store, and then this machine's copies of the indexes of caches that are gone."""
        staying = set(self._catalog_tags)
        for tag, stored in self._stored.items():
            if why := self._scope_reason(tag.scope) or self._catalog_reason(tag, stored.catalog):
                staying.remove(tag)
                # By digest, so that a catalog which another machine has written since then stays.
                yield StaleCache(tag.name, why, functools.partial(self._caches.blobs.delete, stored))
        for name in self._names:
            if why := self._other_reason(name):
                yield StaleCache(name, why, functools.partial(self._store.cache_documents.delete, name))
        in_use = {index_folder(state, tag.scope, tag.cache) for tag in staying}
        for folder in sorted(set(state.cache_indexes.glob("*/")) - in_use):
            yield StaleCache(str(folder), "its cache is gone", functools.partial(shutil.rmtree, folder))

    def _read(self, tag: CacheTag) -> StoredCatalog | None:
        with contextlib.suppress(NightlyError):  # what cannot be read stays
            return self._caches.blobs.read(tag.name)
        return None

    def _scope_reason(self, scope: str) -> str:
        return f"the scope {scope} is over" if self._scope_is_over(scope) else ""

    def _catalog_reason(self, tag: CacheTag, catalog: Catalog) -> str:
        if tag.scope or catalog.image in self._awaiting_first_night:
            return ""
        keys = {job.cell: keys for job, keys in self._keys.items() if job.image == catalog.image}
        image = self._project.config.images.get(catalog.image)
        if not (keys and image and catalog.cache_id in image.all_caches):
            return _UNUSED
        siblings = {other: it for other, it in self._catalogs.items() if not other.scope and _is_sibling(other, tag)}
        wanted = {_wanted_key(cell, cell_keys[catalog.cache_id], siblings) for cell, cell_keys in keys.items()}
        # Until a wanted one exists, it would start from this.
        has_successor = any(other.cache.key in wanted for other in siblings)
        return _UNUSED if tag.cache.key not in wanted and has_successor else ""

    def _other_reason(self, name: str) -> str:
        """Judges layer caches, archives, and uploads that a killed run left."""
        scope, kind, document_id = kinds.parse(name)
        tag = CacheTag.parse(name)
        if kind is kinds.LAYERS:
            return self._layers_reason(scope, document_id)
        if tag and kind is kinds.FILES:
            return self._archive_reason(tag)
        if tag and kind is kinds.UPLOAD:
            ours = any(_is_sibling(other, tag) for other in self._catalogs)
            return "its upload never finished" if ours and self._is_old(name) else ""
        return ""

    def _layers_reason(self, scope: str, document_id: str) -> str:
        prefix, _, key = document_id.rpartition(".")
        jobs = self._jobs_named_by(CacheName(prefix, key))
        if not jobs:
            return ""
        if prefix.rpartition("__")[2] in self._spent_forces:
            return "no kept image comes of its forced build"
        return self._scope_reason(scope) or self._unused_reason(scope, jobs)

    def _archive_reason(self, tag: CacheTag) -> str:
        jobs = self._jobs_named_by(tag.cache)
        if not jobs:
            return ""
        replaced = archives.why_stale(tag, jobs[0].cell, self._tags, self._catalogs)
        return self._scope_reason(tag.scope) or replaced or self._unused_reason(tag.scope, jobs)

    def _unused_reason(self, scope: str, jobs: Collection[JobId]) -> str:
        in_use = any(job in self._keys or job.image in self._awaiting_first_night for job in jobs)
        return "" if scope or in_use else _UNUSED

    def _jobs_named_by(self, cache: CacheName) -> list[JobId]:
        """These names hold the image in readable form, and the cell as a hash or, for a check's cache, readably."""

        def is_named(*words: str) -> bool:
            return f"-{slug(*words).rpartition('-')[0]}" in f"-{cache.prefix}"

        jobs = []
        for job in self._ours:
            of_its_build = cache.key == _cell_key(job.cell) and is_named(job.image, "linux")
            if of_its_build or is_named(job.cell, job.image, ""):
                jobs.append(job)
        return jobs

    def _is_old(self, tag: str) -> bool:
        """An upload's tag lives for seconds, unless its run was killed."""
        with contextlib.suppress(NightlyError, KeyError, ValueError):
            if isinstance(self._caches.blobs, RegistryBlobs):
                repository = self._caches.blobs.repository
                config = json.loads(repository.blob(repository.existing(tag).fields["config"]["digest"]))
                return now() - datetime.fromisoformat(config["created"]) > timedelta(days=1)
        return False


def _wanted_key(cell: str, key: str | None, catalogs: Mapping[CacheTag, Catalog]) -> str:
    """A cell's key as a tag has it. For a key that depends on the night, it is the one that the cell had last."""
    if key is not None:
        return fingerprint(key, 16)
    uses = [(catalog.cells[cell].seen, tag.cache.key) for tag, catalog in catalogs.items() if cell in catalog.cells]
    return max(uses)[1] if uses else ""


def _is_sibling(one: CacheTag, other: CacheTag) -> bool:
    return one.cache.prefix == other.cache.prefix
