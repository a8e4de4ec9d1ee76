"""Runs `nightly prune`, beside nights that may be running on other machines."""

import contextlib
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from nightly.config.model import Config, Retention
from nightly.config.project import Project
from nightly.engine.images import EngineImages
from nightly.operate.deletions import Deletion, ImagePruner, RecordPruner, of_caches, of_lanes, of_logs, of_mirrors
from nightly.operate.inventory import Inventory
from nightly.publish.restore import restore_from_notice, restore_pruned, unknown_runs
from nightly.records import kinds
from nightly.records.kinds import PruneNotice
from nightly.records.record import Result
from nightly.records.store import Store
from nightly.registry.repository import DeletionRefused
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import CannotRun, LoginRefused, NightlyError, TransientError, only_warning
from nightly.support.state import State

_REREAD_EVERY = timedelta(seconds=2)


class PruneResult(NamedTuple):
    """What a prune listed, and what of that it deleted."""

    deletions: list[Deletion]
    done: set[Deletion]


def prune(
    project: Project, store: Store, state: State, keep: Retention, say: Callable[[str], None], *, yes: bool
) -> PruneResult:
    """Lists the deletions, and with `yes` makes them. Records come last, since they show which tags are nightly's."""
    if yes:
        restore_pruned(store, project.config)
    inventory = Inventory(project, store, keep)
    notice = PruneNotice(known_runs=inventory.known_runs, images=[], backups={})
    deletions: list[Deletion] = []
    gone_digests: set[str] = set()
    present_digests: set[str] = set()
    for image in sorted({*project.config.images, *(entry.job_id.image for entry in inventory.dropped)}):
        pruner = ImagePruner(inventory, image, exact=yes)
        deletions += pruner.deletions()
        gone_digests |= pruner.gone_digests
        present_digests.update(pruner.digests.values())
        notice.backups |= pruner.backups
    notice.images = list(dict.fromkeys(doomed for deletion in deletions for doomed in deletion.images))
    deletions += [*of_caches(inventory, state), *of_lanes(inventory, state), *of_mirrors(inventory)]
    deletions += [*RecordPruner(inventory, gone_digests, present_digests).deletions(), *of_logs(inventory, state)]
    return _Deleter(store, project.config, notice, say).delete(deletions) if yes else PruneResult(deletions, set())


class _Deleter:
    """Deletes in order. After a failure the records stay, since they alone show that what is left is nightly's."""

    def __init__(self, store: Store, config: Config, notice: PruneNotice, say: Callable[[str], None]) -> None:
        self._store, self._config, self._notice, self._say = store, config, notice, say
        self._done: set[Deletion] = set()
        self._called_off: set[Deletion] = set()  # since a run that the listing did not know of uses them
        self._failed = False
        self._gave_up = False  # the registry would fail the same way for all the rest
        self._in_use: list[Result] = []
        self._reread_at = datetime.min.replace(tzinfo=UTC)

    def delete(self, deletions: list[Deletion]) -> PruneResult:
        """Announces the deletions, makes them, and then undoes any that another machine's run came to need."""
        records, notice_name = self._store.records, None
        if self._store.in_registry and self._notice.images:
            notice_name = records.write(kinds.PRUNE, f"{now():%y%m%d%H}-{uuid.uuid4().hex[:8]}", self._notice)
        for deletion in deletions:
            stop.check()
            self._delete(deletion)
        if notice_name:
            with only_warning("look for nights that ran meanwhile; the next night or prune will"):
                records.refresh()
                still_needed = restore_from_notice(self._store, self._config, self._notice)
                if not still_needed and not self._gave_up:
                    records.documents.delete(notice_name)
        if copies := [copy for deletion in self._done for copy in deletion.engine_copies]:
            _remove_from_engine(copies)
        if self._called_off:
            self._say("some images stay, since a night that began meanwhile uses them")
        return PruneResult([deletion for deletion in deletions if deletion not in self._called_off], self._done)

    def _delete(self, deletion: Deletion) -> None:
        if (self._gave_up and deletion.kind != "logs") or (self._failed and deletion.kind == "record"):
            return
        try:
            if self._is_in_use(deletion) or (self._called_off and deletion.kind == "record"):
                self._called_off.add(deletion)
            else:
                deletion.do()
                self._done.add(deletion)
        except NightlyError as error:
            self._gave_up = isinstance(error, DeletionRefused | LoginRefused | TransientError)
            if self._gave_up:
                self._say(f"error: {error}; the rest stays, and the registry's own retention rules can remove it")
            elif not self._failed:
                self._say(f"error: {error}; going on with what can be deleted")
            self._failed = True

    def _is_in_use(self, deletion: Deletion) -> bool:
        started = now()
        if deletion.images and started >= self._reread_at:
            self._store.records.refresh()
            runs = unknown_runs(self._store.records, self._notice.known_runs).values()
            self._in_use = [result for run in runs for result in run.results]
            self._reread_at = now() + max(_REREAD_EVERY, now() - started)  # so reading takes half the time at most
        if deletion.kind == "tag" and not any(doomed.own_tags for doomed in deletion.images):
            return any(deletion.name in result.tags for result in self._in_use)
        return any(doomed.is_used_by(result) for doomed in deletion.images for result in self._in_use)


def _remove_from_engine(references: list[str]) -> None:
    engine = EngineImages()
    with contextlib.suppress(CannotRun):
        for reference in references:
            if engine.id_of(reference):
                with contextlib.suppress(NightlyError):  # a container uses it
                    engine.remove(reference)
