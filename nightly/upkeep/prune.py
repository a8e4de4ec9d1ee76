"""Runs `nightly prune`: lists what a project no longer keeps, and deletes it if asked to."""

import functools
import re
import shutil
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nightly.cache.prune import CachePruner
from nightly.config.model import Retention
from nightly.config.project import Project
from nightly.publish.rescue import NOTICE_LIFE, rescue_all
from nightly.records import kinds
from nightly.records.kinds import split_scope
from nightly.records.notes import PruneNotice
from nightly.records.store import Store
from nightly.support.clock import now
from nightly.support.state import State
from nightly.support.text import slug
from nightly.upkeep.deleting import Deleter, Deletion
from nightly.upkeep.inventory import Inventory
from nightly.upkeep.prune_images import ImagePruner


class Pruned(NamedTuple):
    """What a prune listed, and what of that it deleted."""

    deletions: list[Deletion]
    done: set[Deletion]


def prune(
    project: Project, store: Store, state: State, keep: Retention, yes: bool, say: Callable[[str], None]
) -> Pruned:
    """Lists the deletions, and with `yes` makes them. Records come last, since they show which tags are nightly's."""
    if yes:
        rescue_all(store)
    inventory = Inventory(project, store, keep)
    names = {*project.config.images, *(one.result.image for some in inventory.scopes.values() for one in some.dropped)}
    pruners = [ImagePruner(inventory, name, exact=yes) for name in sorted(names)]
    deletions = [deletion for pruner in pruners for deletion in pruner.deletions()]
    gone = {digest for pruner in pruners for digest in pruner.gone_digests}
    deletions += [*_of_caches(inventory, state), *_of_records(inventory, gone), *_of_logs(inventory, state)]
    if not yes:
        return Pruned(deletions, set())
    notice = PruneNotice(
        known_runs=inventory.known_runs,
        images=list(dict.fromkeys(doomed for deletion in deletions for doomed in deletion.images)),
        backups={reference: backups for pruner in pruners for reference, backups in pruner.backups.items()},
    )
    deleter = Deleter(store, notice, say)
    deleter.delete(deletions)
    if deleter.called_off:
        say("some images stay, since a night that began meanwhile uses them")
    return Pruned([deletion for deletion in deletions if deletion not in deleter.called_off], deleter.done)


def _of_caches(inventory: Inventory, state: State) -> Iterator[Deletion]:
    own = [result for some in inventory.scopes.values() for result in (*some.kept, *(old for old, _ in some.dropped))]
    recorded = {result.job_id for result in own} | set(inventory.retired)
    built = {result.job_id for result in own if result.digest or result.spans}
    pruner = CachePruner(inventory.project, inventory.store, recorded, built, inventory.scope_is_over)
    for cache in pruner.stale(state):
        yield Deletion("cache", cache.name, cache.why, cache.delete)


def _of_records(inventory: Inventory, gone_digests: set[str]) -> Iterator[Deletion]:
    records = inventory.store.records
    rules = _RecordRules(inventory, gone_digests)
    # A night's runs go last, since only they tell a later prune whose night it was.
    names = sorted(records.names - inventory.foreign.keys(), key=lambda name: (kinds.parse(name)[1] is kinds.RUN, name))
    for name in names:
        if why := rules.why_it_goes(name):
            yield Deletion("record", name, why, functools.partial(records.documents.delete, name))


class _RecordRules:
    """Applies the column `pruned` of the table of kinds."""

    def __init__(self, inventory: Inventory, gone_digests: set[str]) -> None:
        self._inventory = inventory
        self._gone_images = {kinds.digest_id(digest) for digest in gone_digests}
        self._retired_jobs = {kinds.job_id(job_id): job_id.cell for job_id in inventory.retired}
        retired_cells = set(self._retired_jobs.values()) - {cell.name for cell in inventory.project.cells}
        self._retired_cells = {slug(cell): cell for cell in retired_cells}
        self._shared_nights = {(split_scope(name)[0], run.lock.date) for name, run in inventory.foreign.items()}

    def why_it_goes(self, name: str) -> str:
        """Returns the reason to delete a document, or nothing if it stays."""
        inventory, rule = self._inventory, kinds.Pruned
        scope, kind, document_id = kinds.parse(name)
        night = kinds.night_of(name)
        if not kind:
            return ""
        goes_with_scope = night or kind.pruned in (rule.WITH_IMAGE, rule.WITH_JOB, rule.WITH_SCOPE)
        if goes_with_scope and inventory.scope_is_over(scope):
            return f"the scope {scope} is over"
        match kind.pruned:
            case rule.WITH_NIGHT if night and inventory.night_is_over(scope, night):
                # Of a night that another project shares, only the runs are known to be this project's.
                is_ours = kind is kinds.RUN or (scope, night) not in self._shared_nights
                if is_ours and name not in inventory.store.records.unreadable:
                    return f"nothing of night {night} is kept"
            case rule.WITH_IMAGE if document_id.partition("-")[0] in self._gone_images:
                return "its image goes"
            case rule.WITH_JOB if not scope and document_id in self._retired_jobs:
                return f"{self._retired_jobs[document_id]} has been retired"
            case rule.WITH_CELL if not scope and document_id in self._retired_cells:
                return f"{self._retired_cells[document_id]} has been retired"
            case rule.WITH_TAGS if name in inventory.spent_retags:
                return "its tags have moved on"
            case rule.AFTER_A_WEEK if document_id < f"{now() - NOTICE_LIFE:%y%m%d%H}":
                return "it is over a week old"
        return ""


def _of_logs(inventory: Inventory, state: State) -> Iterator[Deletion]:
    for folder in sorted(state.logs.glob("*/")):
        scope, date = split_scope(folder.name)
        over = inventory.scope_is_over(scope)
        if re.fullmatch(r"\d{8}", date) and (over or inventory.night_is_over(scope, date)):
            why = f"the scope {scope} is over" if over else f"nothing of night {date} is kept"
            yield Deletion("logs", str(folder), why, functools.partial(shutil.rmtree, folder))
