"""Fills in the sources that a lock lacks, all at once, and changes one source of a lock with its pins following."""

import functools
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from pydantic import ValidationError

from nightly.config.lock import CellInputs, Lock, LockedPatch, LockedSource, source_name
from nightly.config.model import Source, Wheel
from nightly.config.values import git_ref
from nightly.resolve.downloads import Downloads
from nightly.resolve.patches import lock_file
from nightly.resolve.source import Resolved, resolve_git, resolve_sdist
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.secrets import redact, without_credentials
from nightly.support.stop import Once
from nightly.support.text import fingerprint

if TYPE_CHECKING:
    from nightly.resolve.wheels import Wanted

Sources = Mapping[str, Source]
CellSources = Mapping[str, Mapping[str, Source]]  # with their templates filled in: by name, then by cell


def with_sources(
    lock: Lock,
    sources: Sources,
    refs: Mapping[str, str],
    cell_sources: CellSources | None = None,
    checkouts: Path | None = None,
) -> Lock:
    """Resolves the sources that the lock lacks. One that fails lands in `errors`, and does not stop the others.

    `refs` replace the configuration's, for every cell. `cell_sources` has the sources that can differ by cell.
    What has to be downloaded is kept for the builds that use the folder `checkouts`.
    """
    # A given lock follows today's `keep-git`, which serves today's Dockerfile.
    lock = lock.model_copy(deep=True)
    for key, locked in lock.sources.items():
        source = sources.get(source_name(key))
        if source and locked.git and locked.keep_git != source.keep_git:
            locked.keep_git, locked.tag = source.keep_git, None
    return _Resolver(lock, sources, refs, cell_sources or {}).complete(checkouts=checkouts)


def with_commit(lock: Lock, sources: Sources, name: str, commit: str | LockedSource) -> Lock:
    """One cell's lock with a source at another commit or version, and the sources that it pins following.

    The patches that the lock has are tried anew. If one conflicts, the source moves to `errors`.
    """
    moving = _moving(lock, sources, name)
    carried = {other: lock.sources[other].patches for other in moving if other in lock.sources}
    kept = {other: lock.sources[other] for other in moving[1:] if other in lock.sources}
    resolver = _Resolver(_without(lock, moving), as_locked(sources, lock), {name: commit}, {}, carried, kept)
    return resolver.complete(moving)


def as_locked(sources: Sources, view: Lock) -> dict[str, Source]:
    """The sources, with the index and the kind of wheel that one cell's lock was made with."""
    filled = dict(sources)
    for name in sources.keys() & view.sources.keys():
        source, locked = sources[name], view.sources[name]
        if locked.index and source.has_index_template:
            source = source.model_copy(update={"index": _with_login(locked.index, source)})
        if locked.wheel and source.wheel:
            wheel = Wheel(python=locked.wheel.python, platform=locked.wheel.platform)
            source = source.model_copy(update={"wheel": wheel})
        filled[name] = source
    return filled


def _with_login(index: str, source: Source) -> str:
    login, at, _ = urlsplit(source.index or "").netloc.rpartition("@")
    return index.replace("://", f"://{login}{at}", 1)


def with_ref(lock: Lock, sources: Sources, name: str, ref: str, cells: Collection[str]) -> Lock:
    """A night's lock in which these cells have a source at another ref, and its pins following.

    The changed sources take the patches that the configuration has now, and are no longer held.
    """

    @functools.cache
    def changed(*moving: str) -> Lock:
        return _Resolver(_without(lock, moving), sources, {name: ref}, {}).complete(moving)

    is_by_cell = _is_asked_by_cell(sources[name])
    result, warnings = lock.model_copy(), list(lock.warnings)
    for cell in cells:
        view = lock.for_cell(cell)
        own = with_commit(view, sources, name, ref) if is_by_cell else changed(*_moving(view, sources, name))
        result = result.with_cell(cell, own)
        warnings += own.warnings
    result.warnings = list(dict.fromkeys(warnings))
    return result


def _is_asked_by_cell(source: Source) -> bool:
    """Whether one version can be another file in each cell, as it is for a wheel or on another index."""
    return bool(source.wheel) or source.has_index_template


def followers(sources: Sources, name: str) -> list[str]:
    """The sources whose pins lie in this one, directly or not. One with a `ref` of its own follows no pin.

    Wheels of one index follow the first of them, since they have to fit it.
    """
    if (own := sources[name]).wheel:
        group = [other for other, source in sources.items() if source.wheel_group == own.wheel_group]
        return group[1:] if group[0] == name else []
    found = []
    for other, source in sources.items():
        has_fixed_ref = source.ref and "${{" not in source.ref
        if source.pinned_by and source.pinned_by.source == name and not has_fixed_ref:
            found += [other, *followers(sources, other)]
    return found


def _moving(view: Lock, sources: Sources, name: str) -> list[str]:
    """A source and its followers, less those to which this cell gives a ref of its own."""
    pinned = followers(sources, name)
    staying = set()
    for other in pinned:
        if other in view.sources and view.sources[other].unpinned:
            staying |= {other, *followers(sources, other)}
    return [name, *(other for other in pinned if other not in staying)]


def _without(lock: Lock, names: Collection[str]) -> Lock:
    """A copy of the lock that has nothing of these sources, in any cell."""
    cells = {cell: own.model_copy(deep=True) for cell, own in lock.cells.items()}
    for own in cells.values():
        for name in names:
            own.sources.pop(name, None)
            own.held.pop(name, None)
    lock = lock.with_cell_inputs(cells).model_copy(deep=True)
    for name in names:
        lock.sources.pop(name, None)
        lock.errors.pop(name, None)
        lock.held.pop(name, None)
    return lock


def differences_from_configuration(lock: Lock, sources: Sources, cell_sources: CellSources) -> Iterator[str]:
    """Says where a given lock, or --ref, overrides patches or refs in a way that is easy to miss."""
    for name, source in sources.items():
        entries = [locked for key, locked in lock.sources.items() if source_name(key) == name]
        if entries and not any(_same_patches(source, locked) for locked in entries):
            yield (
                f"{name}: the lock's patches are used, and the configuration has others; "
                f"`--ref {name}={entries[0].label}` takes those"
            )
        refs = {filled.ref or filled.version for filled in cell_sources.get(name, {}).values()}
        if name in lock.sources and len(refs) > 1:
            yield f"{name}: all cells take {lock.sources[name].label}, although the configuration gives them other refs"


def _same_patches(source: Source, locked: LockedSource) -> bool:
    try:
        now = [lock_file(patch.file).id if patch.file else patch.pick or patch.revert for patch in source.patches]
    except NightlyError:
        return False
    return now == [patch.id if patch.kind == "file" else patch.name for patch in locked.patches]


class _Lookup(NamedTuple):
    """One thing to resolve. Cells that make equal lookups share the answer."""

    name: str
    ref: str | None = None
    holder: "_Lookup | None" = None  # the source whose pin gives the ref
    entry: str | None = None  # the key under which the lock has it already
    group: str = ""  # names what is asked of a package index, for this source and the wheels that go with it

    @property
    def label(self) -> str:
        """What follows the @ in its key."""
        if self.holder:
            return self.holder.label
        return self.ref or (self.entry or "").partition("@")[2] or self.group or "HEAD"


@dataclass
class _Resolver:
    """Works out what each cell needs of each source, and resolves each distinct lookup once."""

    lock: Lock
    sources: Sources
    refs: Mapping[str, str | LockedSource]
    cell_sources: CellSources
    carried: Mapping[str, Sequence[LockedPatch]] = field(default_factory=dict)
    kept: Mapping[str, LockedSource] = field(default_factory=dict)  # wheels that stay if they still fit
    _answers: Once[Resolved] = field(default_factory=lambda: Once(keep_errors=True))
    _groups: dict[str, dict[str, "Wanted"]] = field(default_factory=dict)
    _wheels: Once[tuple[dict[str, LockedSource], list[str]]] = field(default_factory=lambda: Once(keep_errors=True))
    _downloads: Downloads = field(init=False)

    def complete(self, names: Collection[str] | None = None, checkouts: Path | None = None) -> Lock:
        """The lock with these sources, or with all."""
        with tempfile.TemporaryDirectory(prefix="nightly-") as scratch:
            self._downloads = Downloads(checkouts or Path(scratch))
            return self._complete(names)

    def _complete(self, names: Collection[str] | None) -> Lock:
        lock = self.lock.model_copy(deep=True)
        wanted = {name: self._lookups(name) for name in names or self.sources}
        needed = [lookup for lookups in wanted.values() for lookup in lookups if not lookup.entry]
        futures = {lookup: stop.spawn(functools.partial(self._answer, lookup)) for lookup in needed}
        for lookup, future in futures.items():
            name, cells = lookup.name, wanted[lookup.name][lookup]
            key = name
            if cells and (len(wanted[name]) > 1 or self._differs_already(name)):
                key = lock.free_key(name, lookup.label)
                for cell in cells:
                    lock.cells.setdefault(cell, CellInputs()).sources[name] = key
            self._enter(lock, key, lookup, future)
        lock.warnings = list(dict.fromkeys(lock.warnings))
        # Entries that failed before and have now been resolved under another key must go.
        new_cells, lock.cells = lock.cells, self.lock.cells
        return lock.with_cell_inputs(new_cells)

    def _differs_already(self, name: str) -> bool:
        return any(name in own.sources for own in self.lock.cells.values())

    def _enter(self, lock: Lock, key: str, lookup: _Lookup, future: Future[Resolved]) -> None:
        """Puts the answer to a lookup, or its error, into the lock."""
        lock.errors.pop(lookup.name, None)
        lock.errors.pop(key, None)
        try:
            answer = stop.result(future)
        except (NightlyError, ValidationError) as error:
            lock.errors[key] = redact(f"cannot resolve {key}: {error}")
            return
        has_own_ref = lookup.ref and lookup.name in self.cell_sources
        answer.locked.unpinned = bool(has_own_ref and self.sources[lookup.name].pinned_by)
        lock.sources[key] = answer.locked
        lock.warnings += [redact(f"{key}: {warning}") for warning in answer.warnings]

    def _lookups(self, name: str) -> dict[_Lookup, list[str]]:
        """Each distinct lookup for a source, with the cells that make it. With no cells, all make the same."""
        cells = self._cells(name)
        if cells is None:
            return {self._lookup(name, None): []}
        lookups: dict[_Lookup, list[str]] = {}
        for cell in cells:
            lookups.setdefault(self._lookup(name, cell), []).append(cell)
        return lookups

    def _cells(self, name: str) -> Collection[str] | None:
        """The cells that may differ in this source, by its own ref or by that of its pin's holder."""
        source = self.sources[name]
        if name in self.refs and source.git:
            return None
        if name in self.cell_sources:
            return self.cell_sources[name].keys()
        return self._cells(source.pinned_by.source) if source.pinned_by and not source.ref else None

    def _lookup(self, name: str, cell: str | None) -> _Lookup:
        source = self.sources[name]
        entry = self.lock.cells[cell].sources.get(name, name) if cell in self.lock.cells else name
        if entry in self.lock.sources:
            return _Lookup(name, entry=entry)
        if _is_asked_by_cell(source):
            return self._index_lookup(name, cell)
        ref = self._ref(name, cell)
        if not ref and source.pinned_by:
            return _Lookup(name, holder=self._lookup(source.pinned_by.source, cell))
        return _Lookup(name, ref.label if isinstance(ref, LockedSource) else ref)

    def _filled(self, name: str, cell: str | None) -> Source | None:
        """The source as a cell has it, or None if the cell does not use it."""
        return self.cell_sources[name].get(cell or "") if name in self.cell_sources else self.sources[name]

    def _ref(self, name: str, cell: str | None) -> str | LockedSource | None:
        source = self._filled(name, cell)
        ref = source and (source.ref or source.version)
        # With a template left, `_moving` has found that this cell follows another source.
        return self.refs.get(name) or (ref if ref and "${{" not in ref else None)

    def _index_lookup(self, name: str, cell: str | None) -> _Lookup:
        from nightly.resolve.wheels import Wanted  # its libraries are slow to import

        own, locked = self._filled(name, cell) or self.sources[name], self.lock.for_cell(cell or "").sources
        group = {}
        for other in self.sources if own.wheel else [name]:
            source = self._filled(other, cell)
            if source and source.wheel_group == own.wheel_group:
                group[other] = Wanted(source, locked.get(other) or self._ref(other, cell), self.kept.get(other))
        key = fingerprint(repr(group), 7)
        self._groups[key] = group
        return _Lookup(name, group=key)

    def _resolve_in_group(self, lookup: _Lookup) -> Resolved:
        from nightly.resolve import wheels

        name, group = lookup.name, self._groups[lookup.group]
        source = group[name].source
        if "${{" in f"{source.index}{source.wheel}":
            raise NightlyError("the lock does not say where to look; run the night again without --ref first")
        if source.wheel:
            chosen, warnings = self._wheels(lookup.group, lambda: wheels.choose(group, self.lock.time, self._downloads))
            found = Resolved(chosen[name].model_copy(), warnings if name == next(iter(group)) else [], {})
        else:
            found = resolve_sdist(source, group[name].ref, self.carried.get(name), self._downloads)
        found.locked.index = without_credentials(source.index or "") or None
        return found

    def _answer(self, lookup: _Lookup) -> Resolved:
        return self._answers(lookup, lambda: self._resolve(lookup))

    def _resolve(self, lookup: _Lookup) -> Resolved:
        if lookup.group:
            return self._resolve_in_group(lookup)
        name, source = lookup.name, self.sources[lookup.name]
        if source.pypi:
            return resolve_sdist(source, self.refs.get(name, lookup.ref), self.carried.get(name), self._downloads)
        all_pins = [other.pinned_by for other in self.sources.values()]
        pins = [pin.file for pin in all_pins if pin and pin.source == name]
        if lookup.entry:
            locked = self.lock.sources[lookup.entry]
            return resolve_git(source, locked, pins, locked.patches)
        pin = source.pinned_by
        if not (lookup.holder and pin):
            return resolve_git(source, self.refs.get(name, lookup.ref), pins, self.carried.get(name))
        try:
            holder = self._answer(lookup.holder)
        except NightlyError as error:
            raise NightlyError(f"its pin is in {pin.source}, which could not be resolved: {error}") from None
        try:
            text = holder.pins[pin.file]
            if isinstance(text, NightlyError):
                raise text
            return resolve_git(source, git_ref(text), pins, self.carried.get(name))
        except (ValueError, NightlyError) as error:
            where = f"{pin.file} in {pin.source} {holder.locked.short}"
            raise NightlyError(f"cannot follow the pin {where}: {error}") from None
