"""Where one run's logs go: files in the state folder, and copies in the registry."""

from dataclasses import dataclass
from pathlib import Path

from nightly.store.record import JobId
from nightly.store.records import in_scope
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support.failures import Warn, only_warning
from nightly.support.text import fingerprint


@dataclass(frozen=True)
class Logs:
    """The logs of one run."""

    store: Store
    state: State
    date: str
    run_id: str
    warn: Warn

    def path(self, job_id: JobId, name: str) -> Path:
        """A new path among the night's logs. The run's id is in it, so a second try overwrites nothing."""
        folder = self.state.night_logs(self.store.scope, self.date) / job_id.cell
        with only_warning(self.warn, "make a folder for logs"):
            folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{job_id.image.replace('/', '_')}.{self.run_id}.{name}"

    def append(self, log: Path, text: str) -> None:
        """Adds to a log. A full disk costs the log, and not the image."""
        with only_warning(self.warn, "write a log"), log.open("a", encoding="utf-8") as file:
            file.write(text)

    def upload(self, log: Path) -> str | None:
        """Copies a log to the registry, for machines that did not run the night, and gives its name there."""
        name = f"log-{self.date}-{fingerprint(str(log), 16)}"
        if self.store.in_registry:
            with only_warning(self.warn, "store a log"):
                self.store.records.save_log(name, log)
                return in_scope(self.store.scope, name)
        return None
