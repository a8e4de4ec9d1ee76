"""Carries out what prune has listed, beside nights that may be running on other machines."""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from nightly.publish.rescue import rescue, unknown_runs
from nightly.records import kinds
from nightly.records.notes import DoomedImage, PruneNotice
from nightly.records.record import Result
from nightly.records.store import Store
from nightly.registry.repository import DeletionRefused
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import CannotRun, LoginRefused, NightlyError, TransientError
from nightly.support.log import only_warning


@dataclass(frozen=True)
class Deletion:
    """What to delete, why, and how."""

    kind: str
    name: str
    why: str
    do: Callable[[], object]
    engine_copies: tuple[str, ...] = ()  # what builds and checks may have left of it in the local engine
    images: tuple[DoomedImage, ...] = ()  # it is called off if a run has begun to use one of these


_LOOK_EVERY = timedelta(seconds=2)


class Deleter:
    """Deletes in order. After a failure the records stay, since they alone show that what is left is nightly's."""

    def __init__(self, store: Store, notice: PruneNotice, say: Callable[[str], None]) -> None:
        self._store, self._notice, self._say = store, notice, say
        self.done: set[Deletion] = set()
        self.called_off: set[Deletion] = set()  # since a run that the listing did not know of uses them
        self._failed = self._hopeless = False
        self._in_use: list[Result] = []
        self._next_look: datetime | None = None

    def delete(self, deletions: list[Deletion]) -> None:
        """Announces the deletions, makes them, and then undoes any that another machine's run came to need."""
        records = self._store.records
        announced = self._store.in_registry and self._notice.images
        if announced:
            name = records.write(kinds.PRUNE, f"{now():%y%m%d%H}-{uuid.uuid4().hex[:8]}", self._notice)
        for deletion in deletions:
            stop.check()
            self._delete(deletion)
        if announced:
            with only_warning("look for nights that ran meanwhile; the next night or prune will"):
                records.refresh()
                if not rescue(self._store, self._notice) and not self._hopeless:
                    records.documents.delete(name)
        if copies := [copy for deletion in self.done for copy in deletion.engine_copies]:
            _remove_from_engine(copies)

    def _delete(self, deletion: Deletion) -> None:
        if (self._hopeless and deletion.kind != "logs") or (self._failed and deletion.kind == "record"):
            return
        try:
            if self._is_in_use(deletion) or (self.called_off and deletion.kind == "record"):
                self.called_off.add(deletion)
            else:
                deletion.do()
                self.done.add(deletion)
        except NightlyError as error:
            self._hopeless = isinstance(error, DeletionRefused | LoginRefused | TransientError)
            if self._hopeless:
                self._say(f"error: {error}; the rest stays, and the registry's own retention rules can remove it")
            elif not self._failed:
                self._say(f"error: {error}; going on with what can be deleted")
            self._failed = True

    def _is_in_use(self, deletion: Deletion) -> bool:
        if deletion.images and not (self._next_look and now() < self._next_look):
            started = now()
            self._store.records.refresh()
            runs = unknown_runs(self._store.records, self._notice.known_runs).values()
            self._in_use = [result for run in runs for result in run.images]
            self._next_look = now() + max(_LOOK_EVERY, now() - started)  # so looking takes half the time at most
        if deletion.kind == "tag" and not any(doomed.own_tags for doomed in deletion.images):
            return any(deletion.name in result.tags for result in self._in_use)
        return any(doomed.is_used_by(result) for doomed in deletion.images for result in self._in_use)


def _remove_from_engine(references: list[str]) -> None:
    from nightly.engine.images import EngineImages  # the SDK is slow to import

    engine = EngineImages()
    with contextlib.suppress(CannotRun):
        for reference in references:
            if engine.id_of(reference):
                with contextlib.suppress(NightlyError):  # a container uses it
                    engine.remove(reference)
