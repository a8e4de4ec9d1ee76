"""Reads all records, and works out from them what a prune has to keep."""

import re
from datetime import timedelta

from nightly.config.model import Retention
from nightly.config.project import Project
from nightly.night.ownership import foreign_runs
from nightly.plan.select import project_jobs
from nightly.store.record import PRESUMED_DEAD, Record, Result, now
from nightly.store.records import in_scope, split_scope
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.reference import tag_of
from nightly.upkeep.retention import Retained, apply_retention, days_kept, retired_jobs

DATED_NAME = re.compile(r"(?:lock|run|log|night|spent|case)-(\d{8})(?:-[0-9a-f-]+)?")


class Inventory:
    """A project's records as one listing shows them. Another project's runs in the same repository are all kept."""

    def __init__(self, project: Project, store: Store, keep: Retention) -> None:
        self.project, self.store = project, store
        records = store.records
        runs = {scope: self._read_runs(scope) for scope in sorted(records.scopes())}
        everyones = [run for named in runs.values() for run in named.values()]
        foreign = set(map(id, foreign_runs(project, everyones)))
        self.foreign = {name: run for named in runs.values() for name, run in named.items() if id(run) in foreign}
        own = {scope: [run for run in named.values() if id(run) not in foreign] for scope, named in runs.items()}

        configured = project_jobs(project)
        self.retired = retired_jobs(own[""], configured, keep, now())
        last_good = records.all_last_good()
        self.scopes = {
            scope: apply_retention(own[scope], last_good, keep, now(), scope, self.retired, records.is_withdrawn)
            for scope in runs
        }
        self.spent_retags = self._keep_retagged()
        self._mentioned = self._keep_unreadable(keep)

        self.kept = [result for retained in self.scopes.values() for result in retained.kept]
        self.kept += [result for run in self.foreign.values() for result in run.images]
        self.kept_keys = {key for r in self.kept for key in (r.key, *r.inputs.needs.values()) if key} | self._mentioned
        # A run that is still going can come to use what is not kept, so it is read again before anything is deleted.
        ended = {name for named in runs.values() for name, run in named.items() if not run.is_alive(now())}
        self.known_runs = ended | set(self.spent_retags) | set(records.unreadable)

    def _read_runs(self, scope: str) -> dict[str, Record]:
        records = self.store.records.scoped(scope)
        nights = stop.in_parallel(records.named_runs, records.dates())
        return {in_scope(scope, name): run for night in nights for name, run in night.items()}

    def _keep_retagged(self) -> list[str]:
        """Keeps the images that a promotion's or a rollback's tags still name, and gives the records that name none."""
        records, images, spent = self.store.records, self.store.images, []

        def still_named(result: Result) -> bool:
            return any(images.digest(result.image, tag_of(tag)) == result.digest for tag in result.tags)

        for name, retag in records.read_all(Record, records.named("retag-")).items():
            young = now() - retag.updated < PRESUMED_DEAD  # its tags may be yet to come
            if kept := [result for result in retag.images if young or still_named(result)]:
                self.scopes[""].kept += kept
                self.scopes[""].kept_dates.add(retag.lock.date)
            else:
                spent.append(name)
        return spent

    def _keep_unreadable(self, keep: Retention) -> set[str]:
        """Keeps the nights of records that cannot be read, and gives all that looks like a key or digest in them."""
        self.has_blind_spot = False
        mentioned: set[str] = set()
        for name, data in self.store.records.unreadable.items():
            scope, rest = split_scope(name)
            dates = self.scopes[scope].kept_dates
            if night := DATED_NAME.fullmatch(rest):
                young = night[1] >= f"{now() - timedelta(days=days_kept(keep, scope)):%y%m%d%H}"
                if not young and (scope or night[1] < min(dates, default="")):
                    continue
                dates.add(night[1])
            self.has_blind_spot = True
            mentioned.update(re.findall(r"(?:sha256:)?[0-9a-f]{32,}", data.decode(errors="replace")))
        return mentioned

    def kept_digests(self, image: str) -> set[str]:
        """The digests of one image that must stay, whatever becomes of their tags."""
        kept = {result.digest for result in self.kept if result.image == image and result.digest}
        return kept | {digest for digest in self._mentioned if digest.startswith("sha256:")}

    def scope_is_over(self, scope: str) -> bool:
        """Whether nothing is kept of a scope. The real nights are never over."""
        in_use = any(split_scope(name)[0] == scope for name in self.foreign)
        return bool(scope) and not in_use and not self.scopes.get(scope, Retained()).kept_dates

    def night_is_over(self, scope: str, date: str) -> bool:
        """Whether nothing is kept of a night. One that is newer than all that were read may be starting right now."""
        kept = self.scopes.get(scope, Retained()).kept_dates
        return date not in kept and date < max(kept, default="")
