"""Carries the caches of checks, such as compiled GPU kernels, into and out of their containers."""

import contextlib
import copy
import hashlib
import sys
import tarfile
import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from nightly.cache.catalog import read_index
from nightly.cache.files import CacheFile
from nightly.cache.stored import CACHE_ERRORS, CacheName, Caches, CacheSpec
from nightly.cache.sync import CacheSync, require_room
from nightly.config.model import Config
from nightly.plan.model import Job, PlannedCheck
from nightly.plan.traits import traits
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.files import below_top
from nightly.support.log import logger
from nightly.support.once import Once
from nightly.support.state import State
from nightly.support.text import slug

Member = tuple[tarfile.TarFile, tarfile.TarInfo]


class KernelCache:
    """Every check works on a copy of the tar file, and the copies are merged in one at a time."""

    def __init__(self, caches: Caches, sync: CacheSync, max_size: int, folder: Path) -> None:
        self._caches, self._sync, self._max_size, self._folder = caches, sync, max_size, folder
        self._file = folder / "cache.tar"
        self._writer = threading.Lock()
        self._fetched_for: set[str] = set()
        self._changed = False

    def current(self, cell: str, traits: Sequence[str], archive_name: CacheName) -> Path | None:
        """Returns the tar file, with one top folder. For each cell it first takes in what is new in the store."""
        with self._writer:
            if cell not in self._fetched_for:
                self._fetched_for.add(cell)
                try:
                    self._fetch(traits, archive_name)
                finally:
                    self._sync.begin_build(cell)
            return self._file if self._file.exists() else None

    def merge(self, copy: Path) -> None:
        """Takes in a tar file of what a check left."""
        with self._writer:
            self._add({copy: ()})
            self._changed = True

    def save(self) -> None:
        """Stores the files that are new or have changed."""
        with self._writer:
            if self._changed and (save := self._sync.plan_save(self._folder)):
                contents = []
                with tarfile.open(self._file) as whole:
                    members = {_path_of(member): member for member in whole}
                    for new in save.new_layers:
                        with tarfile.open(packed := self._folder / "layer.tar.gz", "w:gz", compresslevel=3) as layer:
                            for file in read_index(new.index):
                                _copy((whole, members[file.path]), members[file.path].name, layer)
                        contents.append(self._caches.shelf.put(packed))
                self._sync.commit(save, contents)
            self._changed = False

    def _fetch(self, traits: Sequence[str], archive_name: CacheName) -> None:
        ledger = self._sync.ledger
        if archive := self._sync.start(traits, archive_name):
            self._caches.download(archive, self._folder / "archive")
            self._add({self._folder / "archive": ()})
            self._sync.note_archive(archive)
        layers = ledger.layers_to_restore()
        require_room(self._folder, sum(layer.content.size for layer in layers))
        parts, damaged = {}, []
        try:
            for layer in layers:
                parts[self._folder / layer.id] = set(ledger.not_to_restore(layer, self._sync.index(layer)))
                try:
                    self._caches.shelf.fetch(layer.content, self._folder / layer.id)
                except (TransientError, LoginRefused):
                    raise
                except NightlyError as error:
                    logger.warning(f"could not restore a layer of the cache {self._sync.name.prefix}: {error}")
                    del parts[self._folder / layer.id]
                    damaged.append(layer)
            if parts:
                self._add(parts)
        finally:
            for layer in layers:
                (self._folder / layer.id).unlink(missing_ok=True)
        for layer in layers:
            ledger.note_restored(layer)
        self._sync.note_damaged(damaged)

    def _add(self, parts: Mapping[Path, Collection[bytes]]) -> None:
        joined = self._file.with_suffix(".new")
        try:
            join({**({self._file: ()} if self._file.exists() else {}), **parts}, joined, self._max_size)
            joined.replace(self._file)
        finally:
            joined.unlink(missing_ok=True)
        self._sync.ledger.observe(_files(self._file))


def join(parts: Mapping[Path, Collection[bytes]], joined: Path, max_size: int) -> None:
    """Joins tar files, each less its top folder and the given paths, below the top folder `cache`.

    Of two equal paths the newer stays. Past the cap the oldest folders go, whole: half a kernel is worse than none.
    """
    with contextlib.ExitStack() as stack:
        members: dict[PurePosixPath, Member] = {}
        for part, skipped in parts.items():
            archive = stack.enter_context(tarfile.open(part))
            for member in archive:
                path = below_top(member.name)
                if not path or "\n" in member.name or _path_of(member) in skipped:
                    continue
                if path not in members or members[path][1].mtime <= member.mtime:
                    members[path] = archive, _resolved(archive, member)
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
                _copy((archive, member), f"cache/{path}", written)


def _resolved(archive: tarfile.TarFile, member: tarfile.TarInfo) -> tarfile.TarInfo:
    """A hard link becomes a copy of its file, since the two may end up in different layers."""
    return archive.getmember(member.linkname) if member.islnk() else member


def _copy(source: Member, name: str, into: tarfile.TarFile) -> None:
    archive, member = source
    renamed = copy.copy(member)
    renamed.name = name
    into.addfile(renamed, archive.extractfile(member) if member.isfile() else None)


def _kernel_of(path: PurePosixPath) -> PurePosixPath:
    return path.parent if len(path.parts) > 1 else path


def _newest_that_fit(kernels: Mapping[PurePosixPath, tuple[float, int]], room: int) -> set[PurePosixPath]:
    """Takes times and sizes. A kernel that could never fit is passed over."""
    kept, cap = set(), room
    for path, (_, size) in sorted(kernels.items(), key=lambda kernel: kernel[1][0], reverse=True):
        if size <= cap:
            if (room := room - size) < 0:
                break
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
        self._config, self._store, self._state, self._folder = config, store, state, folder
        self._open: Once[KernelCache] = Once()

    def paths(self, job: Job, check: PlannedCheck) -> list[str]:
        """The folders in the container where the check finds its caches."""
        return list(self._ids(check))

    def restore(self, job: Job, check: PlannedCheck, upload: tarfile.TarFile) -> None:
        """Adds the caches' files to the archive that the container starts with."""
        for path, name in self._ids(check).items():
            with self._only_costs_time(f"restore the cache at {path}"):
                archive = CacheName(slug(name, *job.id), job.build.key[:16] if job.build else "")
                if packed := self._cache(job, name).current(
                    job.cell.name, traits(job.build) if job.build else (), archive
                ):
                    with tarfile.open(packed) as stored:
                        for member in stored:
                            member.name = f"{path.strip('/')}/{below_top(member.name)}"
                            upload.addfile(member, stored.extractfile(member) if member.isfile() else None)

    def keep(self, job: Job, check: PlannedCheck, downloads: Mapping[str, Path]) -> None:
        """Takes in what a container left in the caches, given a tar file for each path."""
        for path, name in self._ids(check).items():
            with self._only_costs_time(f"keep the cache at {path}"):
                self._cache(job, name).merge(downloads[path])

    def save(self, job: Job, check: PlannedCheck) -> None:
        """Stores what the check's caches have gained."""
        for path, name in self._ids(check).items():
            with self._only_costs_time(f"save the cache at {path}"):
                self._cache(job, name).save()

    def _ids(self, check: PlannedCheck) -> dict[str, str]:
        return {self._config.cache(name).path or f"/cache/{name}": name for name in check.spec.caches}

    def _cache(self, job: Job, name: str) -> KernelCache:
        def opened() -> KernelCache:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            # The cap is applied here, to whole kernels, and not by the store, to files.
            sync = CacheSync(Caches(self._store.cache_documents, self._store.scope), spec, self._state.folder, folder)
            return KernelCache(
                Caches(self._store.cache_documents, self._store.scope), sync, self._config.cache(name).max_size, folder
            )

        spec = CacheSpec(name, job.name, "checks", job.cache_keys[name], sys.maxsize)
        return self._open(spec, opened)

    @contextlib.contextmanager
    def _only_costs_time(self, action: str) -> Iterator[None]:
        try:
            yield
        except CACHE_ERRORS as error:
            logger.warning(f"could not {action}: {error}")
