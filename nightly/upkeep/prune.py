"""Runs `nightly prune`: lists what a project no longer keeps, and deletes it if asked to."""

import functools
import re
import shutil
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nightly.config.model import Retention
from nightly.config.project import Project
from nightly.publish.rescue import notice_names, rescue_all
from nightly.store.notes import PruneNotice
from nightly.store.records import digest_note, job_note, split_scope
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support.text import slug
from nightly.upkeep.deleting import Deleter
from nightly.upkeep.deletion import Deletion
from nightly.upkeep.inventory import DATED_NAME, Inventory
from nightly.upkeep.prune_caches import stale_caches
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
        rescue_all(store, store.records.warn)
    inventory = Inventory(project, store, keep)
    names = {*project.config.images, *(one.result.image for some in inventory.scopes.values() for one in some.dropped)}
    pruners = [ImagePruner(inventory, name, exact=yes) for name in sorted(names)]
    deletions = [deletion for pruner in pruners for deletion in pruner.deletions()]
    gone = {digest for pruner in pruners for digest in pruner.gone_digests}
    deletions += [*_of_caches(inventory), *_of_records(inventory, gone), *_of_logs(inventory, state)]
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


def _of_caches(inventory: Inventory) -> Iterator[Deletion]:
    own = [result for some in inventory.scopes.values() for result in (*some.kept, *(old for old, _ in some.dropped))]
    recorded = {result.job_id for result in own} | set(inventory.retired)
    built = {result.job_id for result in own if result.digest or result.spans}
    for cache in stale_caches(inventory.project, inventory.store, recorded, built, inventory.scope_is_over):
        yield Deletion("cache", cache.name, cache.why, cache.delete)


def _of_records(inventory: Inventory, gone_digests: set[str]) -> Iterator[Deletion]:
    records = inventory.store.records
    reasons = dict.fromkeys(inventory.spent_retags, "its tags have moved on")
    reasons |= {name: "its prune is long over" for name, counts in notice_names(records).items() if not counts}
    for job_id in inventory.retired:
        reasons |= {job_note(kind, job_id): f"{job_id.cell} has been retired" for kind in ("good", "forced")}
        if job_id.cell not in {cell.name for cell in inventory.project.cells}:
            reasons[f"cell-{slug(job_id.cell)}"] = f"{job_id.cell} has been retired"
    gone_passes = {digest_note("pass", digest) for digest in gone_digests}
    shared = {(split_scope(name)[0], run.lock.date) for name, run in inventory.foreign.items()}
    # A night's runs go last, since only they tell a later prune whose night it was.
    for name in sorted(records.names - inventory.foreign.keys(), key=lambda name: ("run-" in name, name)):
        scope, rest = split_scope(name)
        night = DATED_NAME.fullmatch(rest)
        if inventory.scope_is_over(scope) and (night or re.match(r"(pass|good|forced|trial)-", rest)):
            why = f"the scope {scope} is over"
        elif night and inventory.night_is_over(scope, night[1]) and name not in records.unreadable:
            if (scope, night[1]) in shared and not rest.startswith("run-"):
                continue
            why = f"nothing of night {night[1]} is kept"
        elif rest.rpartition("-")[0] in gone_passes:
            why = "its image goes"
        elif not (why := reasons.get(name, "")):
            continue
        yield Deletion("record", name, why, functools.partial(records.documents.delete, name))


def _of_logs(inventory: Inventory, state: State) -> Iterator[Deletion]:
    for folder in sorted(state.logs.glob("*/")):
        scope, date = split_scope(folder.name)
        over = inventory.scope_is_over(scope)
        if re.fullmatch(r"\d{8}", date) and (over or inventory.night_is_over(scope, date)):
            why = f"the scope {scope} is over" if over else f"nothing of night {date} is kept"
            yield Deletion("logs", str(folder), why, functools.partial(shutil.rmtree, folder))
