"""From the options that all commands take to a project and its store."""

import functools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.config import load
from nightly.config.lock import Lock
from nightly.config.model import Config
from nightly.config.project import Project
from nightly.night.request import LockChoice
from nightly.plan.planner import Planner
from nightly.plan.select import project_jobs
from nightly.records.history import History
from nightly.records.home import find_store, require_own_records
from nightly.records.kinds import BISECT_SCOPE, SCOPE
from nightly.records.loading import load_history
from nightly.records.record import JobId, Record
from nightly.records.records import Records
from nightly.records.store import Store, registry_address
from nightly.records.words import cell_list
from nightly.support.errors import NightlyError, UsageError, logger
from nightly.support.state import State
from nightly.support.text import fingerprint


@dataclass
class Workspace:
    """A project's configuration, planner, state folder and store, each opened on first use."""

    configs: Sequence[Path] | None
    state_folder: Path
    registry: str | None = None
    no_push: bool = False
    scope: str | None = None
    publish: bool = False

    @functools.cached_property
    def state(self) -> State:
        """The state folder."""
        return State(self.state_folder.resolve())

    @functools.cached_property
    def project(self) -> Project:
        """The loaded configuration, with its cells."""
        project = load.load(load.find(self.configs or ()))
        for warning in project.warnings:
            logger.warning(warning)
        return project

    @property
    def has_project(self) -> bool:
        """Whether there is a configuration. Records can be read with nothing but a registry's address."""
        try:
            return bool(load.find(self.configs or ()))
        except UsageError:
            if self.registry or self.state.folder.exists():
                return False
            raise

    @property
    def jobs(self) -> list[JobId] | None:
        """The configuration's jobs, if there is one."""
        return project_jobs(self.project) if self.has_project else None

    def cell(self, given: str | None) -> str:
        """The cell that a command is about. A project's only cell need not be named."""
        if given:
            return given
        try:
            names = [cell.name for cell in self.project.cells]
        except UsageError as error:
            raise UsageError(f"name a CELL, or mend this: {error}") from None
        if len(names) != 1:
            raise UsageError(f"name a CELL; the project has {cell_list(names)}")
        return names[0]

    @functools.cached_property
    def planner(self) -> Planner:
        """What makes the project's plans."""
        return Planner(self.project, self.state.folder)

    @functools.cached_property
    def store(self) -> Store:
        """Where the project keeps its images, records and caches."""
        return self._store(local=self.no_push)

    def _store(self, *, local: bool) -> Store:
        config = self.project.config if self.has_project else Config.model_construct()
        written = self.registry or config.registry
        address = registry_address(written) if written else None
        if not address or local:
            from nightly.engine.images import EngineImages  # the SDK is slow to import

            return Store.of_machine(config.name, EngineImages(config.repositories), self.state, self._scope(), address)
        if not self.has_project:
            return find_store(address, self._scope())
        # The configured storage and mirrors belong to the configured registry.
        is_scratch = address != registry_address(config.registry or address)
        storage = registry_address(config.storage) if config.storage and not is_scratch else None
        store = Store.of_registry(config.name, address, self._scope(), storage, config.repositories)
        store.is_scratch = is_scratch
        return store

    def _scope(self) -> str:
        scope = self.scope or _pull_request_scope() or ("" if self.publish else _branch_scope())
        if scope and not SCOPE.fullmatch(scope):
            raise UsageError(f"--scope takes up to 20 lower-case letters, digits and '-', not {scope!r}")
        return scope

    def take_scope_of(self, choice: LockChoice, *, is_repair: bool = False) -> None:
        """Works in a trial's scope, unless there is a scope already or --publish is given."""
        self.publish = choice.publish
        trial = Lock.read(choice.file).scope if choice.file else ("" if is_repair else choice.trial)
        # That scope shares its layers with the real nights, so it takes no commit that a night could not.
        if self.store.scope == BISECT_SCOPE and (choice.refs or trial or not choice.file):
            raise UsageError(f"the scope {BISECT_SCOPE} is for the locks that `nightly bisect` writes; choose another")
        if choice.publish and self.store.scope:
            raise UsageError(f"--publish does not go with the scope {self.store.scope}")
        if trial and not (choice.publish or self.store.scope):
            self.scope, self.store = trial, self.store.scoped(trial)
            logger.warning(
                f"--ref makes this an experiment, in the scope {trial}; --publish lets it take the real tags"
            )

    def real_store(self, *, to_write: bool = True) -> Store:
        """The real nights' store, by the registry's clock, for a command that has no scopes."""
        if to_write and self.store.scope:
            raise UsageError(
                f"this run is in the scope {self.store.scope}, and may not change the real tags; "
                "run the command from the default branch"
            )
        store = self.store.scoped("")
        store.set_clock()
        require_own_records(store, to_write=False)
        return store

    def records_of(self, date: str | None) -> Records:
        """The records that hold this night, or any without a date. --no-push can replay one from the registry."""
        records = self.store.records
        if self.no_push and not (date in records.dates() if date else records.dates()):
            return self._store(local=False).records
        return records

    def recorded_night(self, date: str | None) -> Record:
        """The night of that date, or else the newest, with all its runs merged."""
        records = self.records_of(date)
        return records.night(date or self._with_nights(records).dates()[-1])

    def records(self) -> Records:
        """The records, for a command that reads nights. Having none is an error."""
        return self._with_nights(self.store.records)

    def history(self, *dates: str | None, recent: int = 1) -> History:
        """The history of all jobs, for a command that shows these nights, or the recent ones."""
        return load_history(self.store, dates=filter(None, dates), recent=recent)

    def _with_nights(self, records: Records) -> Records:
        if records.dates():
            return records
        where = f"{self.store.storage.registry}, or you are not logged in there" if self.store.storage else None
        raise NightlyError(f"no night is recorded in {where or self.state.folder}; `nightly build` runs one")


def _pull_request_scope() -> str:
    if not os.environ.get("GITHUB_EVENT_NAME", "").startswith(("pull_request", "merge_group")):
        return ""
    number = re.search(r"(?:pull/|pr-)(\d+)", os.environ.get("GITHUB_REF", ""))
    return f"pr-{number[1]}" if number else "pr"


def _branch_scope() -> str:
    """The scope of a GitHub run from a git tag, or from another branch than the default one, as no schedule is."""
    ref, event = os.environ.get("GITHUB_REF", ""), os.environ.get("GITHUB_EVENT_PATH")
    if (
        not (event and ref.startswith(("refs/heads/", "refs/tags/")))
        or os.environ.get("GITHUB_EVENT_NAME") == "schedule"
    ):
        return ""
    try:
        default = json.loads(Path(event).read_bytes())["repository"]["default_branch"]
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(
            f"GITHUB_EVENT_PATH, {event}, does not name the default branch; give --scope or --publish"
        ) from None
    branch = ref.removeprefix("refs/heads/")  # a tag keeps its prefix, and so differs from a branch of its name
    readable = re.sub("[^a-z0-9]+", "-", branch.removeprefix("refs/").lower())[:10].strip("-")
    return "" if branch == default else f"b-{readable}-{fingerprint(branch, 6)}"
