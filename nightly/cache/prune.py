"""Works out which of a project's stored caches no later night would use."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.cache.blobs import StoredCatalog
from nightly.cache.catalog import Catalog, merge
from nightly.cache.stored import CacheName, Caches, CacheTag
from nightly.config.project import Project
from nightly.plan.model import cell_key
from nightly.records.kinds import split_scope
from nightly.records.record import JobId
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.text import fingerprint, slug

_UNUSED = "no cell uses it any more"


class StaleCache(NamedTuple):
    """A cache that may go, why, and what deletes it."""

    name: str
    why: str
    delete: Callable[[], object]


def stale_caches(
    project: Project,
    store: Store,
    recorded: Collection[JobId],
    built: Collection[JobId],
    scope_is_over: Callable[[str], bool],
) -> list[StaleCache]:
    """Lists the caches that may go, given every cell and image that this project's records name, in any scope.

    A cache of any other cell or image may be another project's, and stays. So do all caches of an image that has a
    cell which is not among those `built` yet, since that cell will start from one of them.
    """
    return list(_CacheSurvey(project, store, recorded, built, scope_is_over).stale())


class _CacheSurvey:
    def __init__(
        self,
        project: Project,
        store: Store,
        recorded: Collection[JobId],
        built: Collection[JobId],
        scope_is_over: Callable[[str], bool],
    ) -> None:
        self._project, self._store, self._scope_is_over = project, store, scope_is_over
        self._keys = {
            JobId(cell.name, image): keys
            for cell in project.cells
            for keys in [project.lasting_cache_keys(cell)]
            for image in project.images_of(cell)
        }
        self._ours = {*recorded, *self._keys}
        self._awaiting_first_night = {job.image for job in self._keys.keys() - set(built)}
        self._names = store.cache_documents.names()
        self._tags = [tag for tag in map(CacheTag.parse, self._names) if tag]
        catalogs = [tag for tag in self._tags if tag.kind == "catalog"]
        self._catalogs = {
            tag: stored
            for tag, stored in zip(catalogs, stop.in_parallel(self._read, catalogs), strict=True)
            if stored and any(JobId(cell, stored.catalog.image) in self._ours for cell in stored.catalog.cells)
        }

    def stale(self) -> Iterator[StaleCache]:
        for tag, stored in self._catalogs.items():
            if why := self._scope_reason(tag.scope) or self._catalog_reason(tag, stored.catalog):
                # By digest, so that a catalog which another machine has written since then stays.
                yield StaleCache(
                    tag.name,
                    why,
                    functools.partial(Caches(self._store.cache_documents, self._store.scope).shelf.delete, stored),
                )
        for name in self._names:
            if why := self._other_reason(name):
                yield StaleCache(name, why, functools.partial(self._store.cache_documents.delete, name))

    def _read(self, tag: CacheTag) -> StoredCatalog | None:
        with contextlib.suppress(NightlyError):  # what cannot be read stays
            return Caches(self._store.cache_documents, self._store.scope).shelf.read(tag.name)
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
        siblings: dict[str, list[Catalog]] = defaultdict(list)
        for other, stored in self._catalogs.items():
            if not other.scope and other.cache.prefix == tag.cache.prefix:
                siblings[other.cache.key].append(stored.catalog)
        cells = {key: merge(catalogs).cells for key, catalogs in siblings.items()}
        wanted = set()
        for cell, cell_keys in keys.items():
            if (key := cell_keys[catalog.cache_id]) is not None:
                wanted.add(fingerprint(key, 16))
            elif used := [(uses[cell].seen, key) for key, uses in cells.items() if cell in uses]:
                wanted.add(max(used)[1])  # the key depends on the night, so take the one that the cell had last
        return _UNUSED if tag.cache.key not in wanted and wanted & siblings.keys() else ""

    def _other_reason(self, name: str) -> str:
        """Judges layer caches, archives of format 1, and uploads that a killed run left."""
        scope, rest = split_scope(name)
        tag = CacheTag.parse(name)
        if tag and tag.kind == "upload":
            ours = any(other.cache.prefix == tag.cache.prefix for other in self._catalogs)
            return "its upload never finished" if ours and self._is_old(name) else ""
        layers = re.fullmatch(r"layers-(.*)\.([0-9a-f]{16})", rest)
        cache = CacheName(*layers.groups()) if layers else tag.cache if tag and tag.kind == "files" else None
        if not (cache and (jobs := self._jobs_named_by(cache))):
            return ""
        if why := self._scope_reason(scope) or (self._archive_reason(tag, jobs) if tag else ""):
            return why
        in_use = any(job in self._keys or job.image in self._awaiting_first_night for job in jobs)
        return "" if scope or in_use else _UNUSED

    def _jobs_named_by(self, cache: CacheName) -> list[JobId]:
        """These names hold the image in readable form, and the cell as a hash or, for a check's cache, readably."""

        def is_named(*words: str) -> bool:
            return f"-{slug(*words).rpartition('-')[0]}" in f"-{cache.prefix}"

        return [
            job
            for job in self._ours
            if (cache.key == self._cell_key(job.cell) and is_named(job.image, "linux")) or is_named(*job, "")
        ]

    _cell_key = staticmethod(functools.cache(cell_key))

    def _archive_reason(self, tag: CacheTag, jobs: list[JobId]) -> str:
        if any(other.scope == tag.scope and tag.name in it.catalog.archives for other, it in self._catalogs.items()):
            return "its files are stored as layers now"
        of_mount = tag.cache.key == cell_key(jobs[0].cell)
        for other in self._tags:
            same = other.cache == tag.cache if of_mount else other.cache.prefix == tag.cache.prefix
            if same and other[:2] == tag[:2] and other.suffix.zfill(20) > tag.suffix.zfill(20):
                return "a newer one replaces it"
        return ""

    def _is_old(self, tag: str) -> bool:
        """An upload's tag lives for seconds, unless its run was killed."""
        with contextlib.suppress(NightlyError, KeyError, ValueError):
            if registry := self._store.registry:
                repository = registry.repository(f"{self._store.name}-cache")
                config = json.loads(repository.blob(repository.existing(tag).fields["config"]["digest"]))
                return now() - datetime.fromisoformat(config["created"]) > timedelta(days=1)
        return False
