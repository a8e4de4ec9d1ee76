"""Reads the caches of version 0.1.0, which stored each as one gzipped tar file, `files-PREFIX.KEY.STAMP`.

An archive is unpacked once. The next save stores its files as layers and notes its name in the catalog, after which
`prune` deletes it.
"""

import tarfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from nightly.cache.catalog import Catalog
from nightly.cache.stored import CacheName, CacheSpec, CacheTag
from nightly.cache.sync import CacheSync
from nightly.plan.model import Job, cell_key
from nightly.records import kinds
from nightly.support.errors import NightlyError, TransientError, logger
from nightly.support.files import below_top
from nightly.support.text import slug


def name_for_build(spec: CacheSpec, cell: str) -> CacheName:
    """Returns the name of a cache mount's archive. Each cell had its own."""
    return CacheName(spec.name.prefix, cell_key(cell))


def name_for_check(cache_id: str, job: Job) -> CacheName:
    """Returns the name of a kernel cache's archive. Each build had its own."""
    return CacheName(slug(cache_id, *job.id), job.build.key[:16] if job.build else "")


def best_archive(tags: Iterable[CacheTag], name: CacheName) -> CacheTag | None:
    """Returns the newest archive with this name, or else with its prefix."""
    archives = [tag for tag in tags if tag.kind == kinds.FILES.prefix and tag.cache.prefix == name.prefix]
    exact = [tag for tag in archives if tag.cache == name]
    return max(exact or archives, key=_stamp, default=None)


def take_over(sync: CacheSync, name: CacheName, scratch: Path, unpack: Callable[[Path], None]) -> str | None:
    """Hands `unpack` the archive that a cache has yet to take in, if there is one, and returns its name."""
    archive = best_archive(sync.caches.tags_at_start, name)
    if not archive or sync.has_imported(archive.name):
        return None
    if archive.cache != name and not sync.is_new:  # another cell's is only better than nothing
        return None
    file = scratch / "archive.tar.gz"
    try:
        sync.caches.documents.download(archive.name, file)
        unpack(file)
    except TransientError:
        raise
    except (NightlyError, tarfile.TarError, EOFError) as error:
        logger.warning(f"could not restore the cache {sync.spec.cache_id} from {archive.name}: {error}")
        return None
    finally:
        file.unlink(missing_ok=True)
    sync.note_imported(archive.name)
    return archive.name


def write_as_layer(archive: Path, layer: Path) -> None:
    """Rewrites an archive, whose files are in one top folder, in the form of a cache mount's layer."""
    with tarfile.open(archive) as source, tarfile.open(layer, "w", format=tarfile.GNU_FORMAT) as target:
        for member in source:
            if path := below_top(member.name):
                content = source.extractfile(member) if member.isfile() else None
                member.name = f"./{path}"
                if member.islnk():
                    member.linkname = f"./{below_top(member.linkname)}"
                target.addfile(member, content)


def why_stale(archive: CacheTag, cell: str, tags: Iterable[CacheTag], catalogs: Mapping[CacheTag, Catalog]) -> str:
    """Returns the reason to delete one of the cell's archives, or nothing if it stays."""
    for tag, catalog in catalogs.items():
        if tag.scope == archive.scope and archive.name in catalog.archives:
            return "its files are stored as layers now"
    # A kernel cache's key changed with every build, so there any newer one with the prefix replaces it.
    any_key = archive.cache.key != cell_key(cell)
    for other in tags:
        if (other.scope, other.kind, other.cache.prefix) != (archive.scope, archive.kind, archive.cache.prefix):
            continue
        if (any_key or other.cache == archive.cache) and _stamp(other) > _stamp(archive):
            return "a newer one replaces it"
    return ""


def _stamp(tag: CacheTag) -> str:
    return tag.suffix.zfill(20)
