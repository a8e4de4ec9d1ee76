"""Carries the caches of checks, such as compiled GPU kernels, into and out of their containers."""

import contextlib
import copy
import hashlib
import posixpath
import sys
import tarfile
import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from nightly.cache import archives
from nightly.cache.catalog import Blob, CacheFile, Layer, read_index
from nightly.cache.index import NewLayer
from nightly.cache.stored import CACHE_ERRORS, CacheName, CacheSpec, StoredCaches
from nightly.cache.sync import CacheSync, require_room
from nightly.config.model import Config
from nightly.plan.model import Job, PlannedCheck
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.errors import only_warning
from nightly.support.files import below_top, replacing
from nightly.support.state import State
from nightly.support.stop import Once

Member = tuple[tarfile.TarFile, tarfile.TarInfo]


class KernelCache:
    """Every check works on a copy of the tar file, and the copies are merged in one at a time."""

    def __init__(self, sync: CacheSync, max_size: int, folder: Path) -> None:
        self._sync, self._max_size, self._folder = sync, max_size, folder
        self._file = folder / "cache.tar"
        self._writer = threading.Lock()
        self._fetched_for: set[str] = set()
        self._build = 0
        self._changed = False

    def current(self, cell: str, archive_name: CacheName) -> Path | None:
        """Returns the tar file, with one top folder. For each cell it first takes in what is new in the store."""
        with self._writer:
            if cell not in self._fetched_for:
                self._fetched_for.add(cell)
                try:
                    self._fetch(archive_name)
                finally:
                    self._build = self._sync.begin_build(cell)
            return self._file if self._file.exists() else None

    def merge(self, copy: Path) -> None:
        """Takes in a tar file of what a check left."""
        with self._writer:
            self._add({copy: ()}, build=self._build)
            self._changed = True

    def save(self) -> None:
        """Stores the files that are new or have changed."""
        with self._writer:
            save = self._sync.plan_save(self._folder) if self._changed else None
            if save:
                with tarfile.open(self._file) as whole:
                    members = {_path_of(member): (whole, member) for member in whole}
                    contents = [self._store_layer(new, members) for new in save.new_layers]
                self._sync.commit(save, contents)
            self._changed = False

    def _store_layer(self, new: NewLayer, members: Mapping[bytes, Member]) -> Blob:
        # gzip notes this name, so the blob never has the digest of a damaged one that the registry still holds.
        packed = self._folder / f"{new.id}.tar.gz"
        try:
            with tarfile.open(packed, "w:gz", compresslevel=3) as layer:
                for file in read_index(new.index):
                    _copy(members[file.path], layer)
            return self._sync.caches.blobs.put(packed)
        finally:
            packed.unlink(missing_ok=True)

    def _fetch(self, archive_name: CacheName) -> None:
        sync = self._sync
        sync.start()
        archives.take_over(sync, archive_name, self._folder, lambda archive: self._add({archive: ()}))
        require_room(self._folder, sum(layer.content.size for layer in sync.index.layers_to_restore()))
        sync.restore_layers(self._restore_layers)
        if times := sync.index.times_to_restore():
            self._add({}, times=times)

    def _restore_layers(self, layers: Sequence[Layer]) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            parts = {}
            for layer in layers:
                self._sync.caches.blobs.fetch(layer.content, Path(scratch, layer.id))
                parts[Path(scratch, layer.id)] = set(self._sync.not_to_restore(layer))
            self._add(parts)
        for layer in layers:
            self._sync.index.note_restored(layer)

    def _add(
        self, parts: Mapping[Path, Collection[bytes]], *, build: int = 0, times: Mapping[bytes, int] | None = None
    ) -> None:
        if self._file.exists():
            parts = {self._file: (), **parts}
        with replacing(self._file) as joined:
            _join(parts, joined, self._max_size, times or {})
        self._sync.index.observe(_files(self._file), build)


def _join(parts: Mapping[Path, Collection[bytes]], joined: Path, max_size: int, times: Mapping[bytes, int]) -> None:
    """Joins tar files, each less its top folder and the given paths, below the top folder `cache`.

    Of two equal paths the newer stays. Past the cap the oldest folders go, whole: half a kernel is worse than none.
    """
    with contextlib.ExitStack() as stack:
        opened = {stack.enter_context(tarfile.open(part)): skipped for part, skipped in parts.items()}
        members = _newest_members(opened)
        kernels: dict[PurePosixPath, tuple[float, int]] = defaultdict(lambda: (0, 0))
        for path, (_, member) in members.items():
            if member.isfile():
                newest, size = kernels[_kernel_of(path)]
                kernels[_kernel_of(path)] = max(newest, member.mtime), size + member.size
        kept = _newest_that_fit(kernels, max_size)
        require_room(joined.parent, sum(kernels[kernel][1] for kernel in kept))
        written = stack.enter_context(tarfile.open(joined, "w", format=tarfile.GNU_FORMAT))
        for path, (archive, member) in members.items():
            stop.check()
            if member.isdir() or member.issym() or (member.isfile() and _kernel_of(path) in kept):
                renamed = copy.copy(member)
                renamed.name = f"cache/{path}"
                renamed.mtime = times.get(_path_of(renamed), member.mtime)
                _copy((archive, renamed), written)


def _newest_members(parts: Mapping[tarfile.TarFile, Collection[bytes]]) -> dict[PurePosixPath, Member]:
    members: dict[PurePosixPath, Member] = {}
    for archive, skipped in parts.items():
        for member in archive:
            path = below_top(member.name)
            if not path or "\n" in member.name or _path_of(member) in skipped:
                continue
            if path not in members or members[path][1].mtime <= member.mtime:
                members[path] = archive, _resolved(archive, member)
    return members


def _resolved(archive: tarfile.TarFile, member: tarfile.TarInfo) -> tarfile.TarInfo:
    """A hard link becomes a copy of its file, since the two may end up in different layers."""
    return archive.getmember(member.linkname) if member.islnk() else member


def _copy(source: Member, into: tarfile.TarFile) -> None:
    archive, member = source
    into.addfile(member, archive.extractfile(member) if member.isfile() else None)


def _kernel_of(path: PurePosixPath) -> PurePosixPath:
    return path.parent if len(path.parts) > 1 else path


def _newest_that_fit(kernels: Mapping[PurePosixPath, tuple[float, int]], room: int) -> set[PurePosixPath]:
    """Takes times and sizes. A kernel that could never fit is passed over."""
    kept, cap = set(), room
    for path, (_, size) in sorted(kernels.items(), key=lambda kernel: kernel[1][0], reverse=True):
        if size > cap:
            continue
        if size > room:
            break
        room -= size
        kept.add(path)
    return kept


def _path_of(member: tarfile.TarInfo) -> bytes:
    return member.name.partition("/")[2].encode(errors="surrogateescape")


def _files(file: Path) -> Iterator[CacheFile]:
    with tarfile.open(file) as archive:
        for member in archive:
            checksum = hashlib.sha256(member.linkname.encode(errors="surrogateescape"))
            content = archive.extractfile(member) if member.isfile() else None
            while content and (chunk := content.read(1 << 20)):
                checksum.update(chunk)
            yield CacheFile(_path_of(member), member.size, int(member.mtime), checksum.hexdigest()[:16])


class KernelCaches:
    """The caches that one run's checks use. A failure here only costs time, so it is a warning."""

    def __init__(self, config: Config, store: Store, state: State, folder: Path) -> None:
        self._config, self._state, self._folder = config, state, folder
        self._stored = StoredCaches(store.cache_documents, store.scope)
        self._open: Once[KernelCache] = Once()

    def paths(self, check: PlannedCheck) -> list[str]:
        """The folders in the container where the check finds its caches."""
        return list(self._ids(check))

    def restore(self, job: Job, check: PlannedCheck, upload: tarfile.TarFile) -> None:
        """Adds the caches' files to the archive that the container starts with."""
        for path, name in self._ids(check).items():
            with only_warning(f"restore the cache at {path}", CACHE_ERRORS):
                packed = self._cache(job, name).current(job.cell.name, archives.name_for_check(name, job))
                if packed:
                    with tarfile.open(packed) as stored:
                        for member in stored:
                            member.name = f"{path.strip('/')}/{below_top(member.name)}"
                            _copy((stored, member), upload)

    def merge(self, job: Job, check: PlannedCheck, downloads: Mapping[str, Path]) -> None:
        """Takes in what a container left in the caches, given a tar file for each path. `save` stores it."""
        for path, name in self._ids(check).items():
            with only_warning(f"keep the cache at {path}", CACHE_ERRORS):
                self._cache(job, name).merge(downloads[path])

    def save(self, job: Job, check: PlannedCheck) -> None:
        """Stores what the check's caches have gained."""
        for path, name in self._ids(check).items():
            with only_warning(f"save the cache at {path}", CACHE_ERRORS):
                self._cache(job, name).save()

    def _ids(self, check: PlannedCheck) -> dict[str, str]:
        paths = {name: self._config.cache(name).path or f"/cache/{name}" for name in check.spec.caches}
        return {posixpath.normpath(path): name for name, path in paths.items()}  # as Docker names a volume

    def _cache(self, job: Job, name: str) -> KernelCache:
        def opened() -> KernelCache:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            sync = CacheSync(self._stored, spec, self._state, folder)
            return KernelCache(sync, self._config.cache(name).max_size, folder)

        # The cap is applied here, to whole kernels, and not by the store, to files.
        spec = CacheSpec(name, job.name, "checks", job.cache_keys[name], sys.maxsize)
        return self._open(spec, opened)
