"""Fills in the sources that a lock lacks, all at once, and changes one source of a lock with its pins following."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ValidationError

from nightly.config.lock import CellInputs, Lock, LockedPatch, LockedSource, source_name
from nightly.config.model import Source
from nightly.config.values import git_ref
from nightly.registry.repository import Repository
from nightly.resolve.patches import lock_file
from nightly.resolve.source import Resolved, resolve
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.once import Once
from nightly.support.reference import Reference
from nightly.support.secrets import redact

Sources = Mapping[str, Source]
CellRefs = Mapping[str, Mapping[str, str]]  # by source, then by cell


def with_sources(lock: Lock, sources: Sources, refs: Mapping[str, str], cell_refs: CellRefs | None = None) -> Lock:
    """Resolves the sources that the lock lacks. One that fails lands in `errors`, and does not stop the others.

    `refs` replace the configuration's, for every cell. `cell_refs` has the sources whose ref is a template.
    """
    return _Resolver(_with_keep_git(lock, sources), sources, refs, cell_refs or {}).complete()


def with_commit(lock: Lock, sources: Sources, name: str, commit: str | LockedSource) -> Lock:
    """One cell's lock with a source at another commit or sdist, and the sources that it pins following.

    The patches that the lock has are tried anew. If one conflicts, the source moves to `errors`.
    """
    moving = _moving(lock, sources, name)
    carried = {other: lock.sources[other].patches for other in moving if other in lock.sources}
    return _Resolver(_without(lock, moving), sources, {name: commit}, {}, carried).complete(moving)


def with_ref(lock: Lock, sources: Sources, name: str, ref: str, cells: Collection[str] | None = None) -> Lock:
    """A night's lock with a source at another ref and its pins following: for these cells, or else for all.

    The changed sources take the patches that the configuration has now, and are no longer held.
    """

    @functools.cache
    def changed(*moving: str) -> Lock:
        return _Resolver(_without(lock, moving), sources, {name: ref}, {}).complete(moving)

    if cells is None and not any(source.unpinned for source in lock.sources.values()):
        return changed(name, *followers(sources, name))
    result, warnings = lock, list(lock.warnings)
    for cell in lock.cells if cells is None else cells:
        own = changed(*_moving(lock.for_cell(cell), sources, name))
        result = result.with_cell(cell, own)
        warnings += own.warnings
    return result.model_copy(update={"warnings": list(dict.fromkeys(warnings))})


def followers(sources: Sources, name: str) -> list[str]:
    """The sources whose pins lie in this one, directly or not. One with a `ref` of its own follows no pin."""
    pinned = [
        other
        for other, source in sources.items()
        if source.pinned_by and source.pinned_by.source == name and (not source.ref or "${{" in source.ref)
    ]
    return [follower for other in pinned for follower in (other, *followers(sources, other))]


def _moving(view: Lock, sources: Sources, name: str) -> list[str]:
    """A source and its followers, less those to which this cell gives a ref of its own."""
    pinned = followers(sources, name)
    own_ref = [other for other in pinned if other in view.sources and view.sources[other].unpinned]
    staying = {fixed for other in own_ref for fixed in (other, *followers(sources, other))}
    return [name, *(other for other in pinned if other not in staying)]


def _without(lock: Lock, names: Collection[str]) -> Lock:
    def rest(entries: Mapping[str, object]) -> dict[str, object]:
        return {key: entry for key, entry in entries.items() if key not in names}

    cells = {
        cell: own.model_copy(update={"sources": rest(own.sources), "held": rest(own.held)})
        for cell, own in lock.cells.items()
    }
    lock = lock.with_cell_inputs(cells)
    return lock.model_copy(update={"sources": rest(lock.sources), "errors": rest(lock.errors), "held": rest(lock.held)})


def _with_keep_git(lock: Lock, sources: Sources) -> Lock:
    """A given lock follows today's `keep-git`, which serves today's Dockerfile."""
    changed = {
        key: locked.model_copy(update={"keep_git": source.keep_git, "tag": None})
        for key, locked in lock.sources.items()
        if (source := sources.get(source_name(key))) and locked.git and locked.keep_git != source.keep_git
    }
    return lock.model_copy(update={"sources": lock.sources | changed})


def differences_from_configuration(lock: Lock, sources: Sources, cell_refs: CellRefs) -> Iterator[str]:
    """Says where a given lock, or --ref, overrides patches or refs in a way that is easy to miss."""
    for name, source in sources.items():
        entries = [locked for key, locked in lock.sources.items() if source_name(key) == name]
        if entries and not any(_same_patches(source, locked) for locked in entries):
            yield (
                f"{name}: the lock's patches are used, and the configuration has others; "
                f"`--ref {name}={entries[0].label}` takes those"
            )
        if name in lock.sources and len(set(cell_refs.get(name, {}).values())) > 1:
            yield f"{name}: all cells take {lock.sources[name].label}, although the configuration gives them other refs"


def _same_patches(source: Source, locked: LockedSource) -> bool:
    with contextlib.suppress(NightlyError):
        now = [lock_file(patch.file).id if patch.file else patch.pick or patch.revert for patch in source.patches]
        return now == [patch.id if patch.kind == "file" else patch.name for patch in locked.patches]
    return False


class _Request(NamedTuple):
    """One thing to resolve. Cells that make equal requests share the answer."""

    name: str
    ref: str | None = None
    holder: "_Request | None" = None  # the source whose pin gives the ref
    entry: str | None = None  # the key under which the lock has it already

    @property
    def label(self) -> str:
        return self.holder.label if self.holder else self.ref or (self.entry or "").partition("@")[2] or "HEAD"


@dataclass
class _Resolver:
    """Works out what each cell needs of each source, and resolves each distinct request once."""

    lock: Lock
    sources: Sources
    refs: Mapping[str, str | LockedSource]
    cell_refs: CellRefs
    carried: Mapping[str, Sequence[LockedPatch]] = field(default_factory=dict)
    _answers: Once[Resolved] = field(default_factory=lambda: Once(keep_errors=True))

    def complete(self, names: Collection[str] | None = None) -> Lock:
        """The lock with these sources, or with all."""
        lock = self.lock.model_copy(deep=True)
        wanted = {name: self._requests(name) for name in names or self.sources}
        futures = {
            request: stop.spawn(functools.partial(self._answer, request))
            for requests in wanted.values()
            for request in requests
            if not request.entry
        }
        for request, future in futures.items():
            cells, name = wanted[request.name][request], request.name
            key = name
            if len(wanted[name]) > 1 or any(name in own.sources for own in self.lock.cells.values()):
                key = lock.free_key(name, request.label) if cells else name
            for stale in (name, key):
                lock.errors.pop(stale, None)
            try:
                answer = stop.result(future)
                lock.sources[key] = answer.locked
                answer.locked.unpinned = bool(request.ref and name in self.cell_refs and self.sources[name].pinned_by)
                lock.warnings += [redact(f"{key}: {warning}") for warning in answer.warnings]
            except (NightlyError, ValidationError) as error:
                lock.errors[key] = redact(f"cannot resolve {key}: {error}")
            for cell in cells if key != name else ():
                lock.cells.setdefault(cell, CellInputs()).sources[name] = key
        lock.warnings = list(dict.fromkeys(lock.warnings))
        # Entries that failed before and have now been resolved under another key must go.
        return lock.model_copy(update={"cells": self.lock.cells}).with_cell_inputs(lock.cells)

    def _requests(self, name: str) -> dict[_Request, list[str]]:
        """Each distinct request for a source, with the cells that make it. With no cells, all make the same."""
        if (cells := self._cells(name)) is None:
            return {self._request(name, None): []}
        requests: dict[_Request, list[str]] = {}
        for cell in cells:
            requests.setdefault(self._request(name, cell), []).append(cell)
        return requests

    def _cells(self, name: str) -> Collection[str] | None:
        source = self.sources[name]
        if name in self.refs:
            return None
        if name in self.cell_refs:
            return self.cell_refs[name].keys()
        return self._cells(source.pinned_by.source) if source.pinned_by and not source.ref else None

    def _request(self, name: str, cell: str | None) -> _Request:
        source = self.sources[name]
        entry = self.lock.cells[cell].sources.get(name, name) if cell in self.lock.cells else name
        if entry in self.lock.sources:
            return _Request(name, entry=entry)
        if ref := self.refs.get(name):
            return _Request(name, ref if isinstance(ref, str) else ref.label)
        ref = self.cell_refs[name].get(cell or "") if name in self.cell_refs else source.ref or source.version
        if "${{" in (ref or ""):  # `_moving` has found that this cell follows the pin
            ref = None
        if not ref and source.pinned_by:
            return _Request(name, holder=self._request(source.pinned_by.source, cell))
        return _Request(name, ref or None)

    def _answer(self, request: _Request) -> Resolved:
        return self._answers(request, lambda: self._resolve(request))

    def _resolve(self, request: _Request) -> Resolved:
        name, source = request.name, self.sources[request.name]
        pins = [pin.file for other in self.sources.values() if (pin := other.pinned_by) and pin.source == name]
        if request.entry:
            locked = self.lock.sources[request.entry]
            return resolve(source, locked, pins, locked.patches)
        if not (request.holder and (pin := source.pinned_by)):
            return resolve(source, self.refs.get(name, request.ref), pins, self.carried.get(name))
        try:
            holder = self._answer(request.holder)
        except NightlyError as error:
            raise NightlyError(f"its pin is in {pin.source}, which could not be resolved: {error}") from None
        try:
            return resolve(source, git_ref(holder.text(pin.file)), pins, self.carried.get(name))
        except (ValueError, NightlyError) as error:
            where = f"{pin.file} in {pin.source} {holder.locked.short}"
            raise NightlyError(f"cannot follow the pin {where}: {error}") from None


def with_engine_bases(lock: Lock, references: Iterable[str]) -> Lock:
    """Takes from the local engine the bases that no registry gave."""
    from nightly.engine.images import EngineImages  # the SDK is slow to import

    found = {text: local for text in set(references) - set(lock.bases) if (local := EngineImages().id_of(text))}
    errors = {name: error for name, error in lock.errors.items() if name not in found}
    return lock.model_copy(update={"bases": lock.bases | found, "errors": errors})


def with_bases(lock: Lock, references: Iterable[str]) -> Lock:
    """Looks up the bases that the lock lacks. One that cannot be found lands in `errors`."""
    bases, errors = dict(lock.bases), dict(lock.errors)

    def look_up(text: str) -> None:
        reference = Reference.parse(text)
        try:
            digest = Repository(text).digest(reference.digest or reference.tag)
            if not digest:
                raise NightlyError(
                    f"no such image, or it is private; check the name and `docker login {reference.host}`"
                )
            bases[text] = digest
            errors.pop(text, None)
        except NightlyError as error:
            errors[text] = f"cannot look up the base {text}: {error}"

    stop.in_parallel(look_up, sorted(set(references) - set(bases)), width=32)
    return lock.model_copy(update={"bases": dict(sorted(bases.items())), "errors": errors})
