"""From the common options to a project, its store, a lock and a choice of jobs."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from nightly.config import load
from nightly.config.lock import Lock
from nightly.config.project import Project
from nightly.config.values import git_ref
from nightly.plan.model import Job, Plan
from nightly.plan.planner import Planner
from nightly.plan.select import changed_cells, choose_cells
from nightly.report import console
from nightly.resolve.lock import with_bases, with_engine_bases, with_sources
from nightly.store.record import Record, now
from nightly.store.records import SCOPE
from nightly.store.state import State
from nightly.store.store import Store, registry_address
from nightly.support.errors import NightlyError, UsageError, unknown


@dataclass
class Workspace:
    configs: Sequence[Path] | None
    state_folder: Path
    registry: str | None = None
    no_push: bool = False
    scope: str | None = None

    @functools.cached_property
    def state(self) -> State:
        return State(self.state_folder.resolve())

    @functools.cached_property
    def project(self) -> Project:
        project = load.load(load.find(self.configs or ()))
        for warning in project.warnings:
            console.err(f"warning: {warning}")
        return project

    @property
    def has_project(self) -> bool:
        """Records can be read with nothing but a registry's address."""
        try:
            return bool(load.find(self.configs or ()))
        except UsageError:
            if self.registry or self.state.folder.exists():
                return False
            raise

    @functools.cached_property
    def planner(self) -> Planner:
        return Planner(self.project, self.state.folder)

    @functools.cached_property
    def store(self) -> Store:
        return self._store(local=self.no_push)

    def _store(self, local: bool) -> Store:
        config = self.project.config if self.has_project else None
        address = self.registry or (config and config.registry)
        scope = self.scope or _pull_request_scope()
        if scope and not SCOPE.fullmatch(scope):
            raise UsageError(f"--scope takes up to 20 lower-case letters, digits and '-', not {scope!r}")
        registry = registry_address(address) if address else None
        return Store(config.name if config else "nightly", registry, self.state, scope, push=not local)

    def recorded_night(self, date: str | None) -> Record:
        """The newest without a date. --no-push can replay a night from the registry, too."""
        records = self.store.records
        if self.no_push and not (date in records.dates() if date else records.dates()):
            records = self._store(local=False).records
        return records.night(date or self.dates(records.dates())[-1])

    def dates(self, found: list[str] | None = None) -> list[str]:
        if dates := found or self.store.records.dates():
            return dates
        where = f"{self.store.registry.registry}, or you are not logged in there" if self.store.registry else None
        raise NightlyError(f"no night is recorded in {where or self.state.folder}; `nightly build` runs one")

    def lock(self, given: Lock | None, refs: Sequence[str] | None, date: str | None, bases: bool = True) -> Lock:
        """Resolves whatever a given lock lacks; everything, with none."""
        if given and (refs or date):
            raise UsageError("--ref and --date make a new lock, so they do not go with --lock, --night or --failed")
        wanted = self._refs(refs or ())
        lock = with_sources(given or Lock.at(_time(date)), self.project.config.sources, wanted)
        if date and lock.time > now() + timedelta(days=1):
            console.err(f"warning: --date {date} is in the future, and will count as the newest night until then")
        lock.vars = self.project.top_level_vars(lock)
        return with_bases(lock, self.planner.plan(lock, stand_in=True).base_references) if bases else lock

    def lock_to_build(self, given: Lock | None, refs: Sequence[str] | None, date: str | None) -> Lock:
        """Where images stay in the engine, a base may be one that only the engine has."""
        lock = self.lock(given, refs, date)
        if self.store.registry:
            return lock
        completed = with_engine_bases(lock, lock.errors.keys() - self.project.config.sources.keys())
        for base in completed.bases.keys() - lock.bases.keys():
            console.err(f"warning: no registry gave {base}, so the engine's own is used")
        return completed

    def _refs(self, texts: Sequence[str]) -> dict[str, str]:
        refs, sources = {}, self.project.config.sources
        for name, _, ref in (text.partition("=") for text in texts):
            if name not in sources or not ref:
                raise UsageError(
                    "--ref takes SOURCE=REF" + ("" if name in sources else ": " + unknown("source", name, sources))
                )
            try:
                refs[name] = git_ref(ref) if sources[name].git else ref
            except ValueError as error:
                raise UsageError(f"--ref: {error}") from None
        return refs

    def cells(self, globs: Sequence[str] | None, where: Sequence[str] | None, changed_since: str | None) -> set[str]:
        names = {cell.name for cell in choose_cells(self.project.cells, globs or (), where or ())}
        if changed_since is not None:
            files = load.find(self.configs or ())
            names &= changed_cells(self.planner.offline(), files, changed_since, self.state.folder)
        return names

    def chosen(self, plan: Plan, cells: set[str], images: Sequence[str] | None) -> list[Job]:
        """Without what they need."""
        known = self.project.config.images
        for name in images or ():
            if name not in known:
                raise UsageError("--image: " + unknown("image", name, known))
        jobs = [job for job in plan.jobs.values() if job.cell.name in cells and job.name in (images or known)]
        if cells and not jobs:
            raise UsageError("the chosen cells make no such image; see `images` and their `variants`")
        return jobs


def _time(text: str | None) -> datetime:
    try:
        time = datetime.fromisoformat(text) if text else now()
        if not 2000 <= time.year <= 2099:
            raise ValueError
    except ValueError:
        raise UsageError(
            f"--date takes a time such as 2026-12-25T05:00Z, not {text!r}; --night replays a night"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _pull_request_scope() -> str:
    if not os.environ.get("GITHUB_EVENT_NAME", "").startswith(("pull_request", "merge_group")):
        return ""
    number = re.search(r"(?:pull/|pr-)(\d+)", os.environ.get("GITHUB_REF", ""))
    return f"pr-{number[1]}" if number else "pr"
