"""What the parts of one run share."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nightly.config.model import Config
from nightly.plan.model import Job, Plan
from nightly.store.record import Place, Result
from nightly.store.records import in_scope
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support.errors import NightlyError
from nightly.support.secrets import redact
from nightly.support.text import fingerprint


class Observer(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def step(self, place: Place, text: str) -> None:
        """Work on this image has reached a new step."""

    def finished(self, result: Result) -> None: ...


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    force: frozenset[str] = frozenset()  # keys to build although they exist
    against: str | None = None
    check_reproducible: bool = False


@dataclass
class Run:
    plan: Plan
    jobs: list[Job]
    store: Store
    state: State
    observer: Observer
    options: Options = field(default_factory=Options)
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    warnings: list[str] = field(default_factory=list)

    @property
    def config(self) -> Config:
        return self.plan.project.config

    def warn(self, text: str) -> None:
        if (text := redact(text)) not in self.warnings:
            self.warnings.append(text)
            self.observer.warn(text)

    def file(self, place: Place, name: str) -> Path:
        """A path among this night's logs. The run's id is in it, so a second try overwrites nothing."""
        folder = self.state.night_logs(self.store.scope, self.plan.lock.date) / place[0]
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{place[1].replace('/', '_')}.{self.id}.{name}"

    def attempt(self, what: str, work: Callable[[], object]) -> bool:
        """For work whose failure should not fail an image."""
        try:
            work()
        except (NightlyError, OSError) as error:
            self.warn(f"could not {what}: {error}")
            return False
        return True

    def store_log(self, log: Path) -> str | None:
        """Copies a log to the registry, for machines that did not run the night."""
        name = f"log-{self.plan.lock.date}-{fingerprint(str(log), 16)}"
        if self.store.registry and self.attempt("store a log", lambda: self.store.records.save_log(name, log)):
            return in_scope(self.store.scope, name)
        return None
