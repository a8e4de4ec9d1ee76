"""Where one run's logs go: files in the state folder, and copies in the registry."""

from dataclasses import dataclass
from pathlib import Path

from nightly.records.kinds import in_scope
from nightly.records.record import JobId
from nightly.records.store import Store
from nightly.support.log import only_warning
from nightly.support.state import State
from nightly.support.text import fingerprint


@dataclass(frozen=True)
class Logs:
    """The logs of one run."""

    store: Store
    state: State
    date: str
    run_id: str

    def path(self, job_id: JobId, name: str) -> Path:
        """A new path among the night's logs. The run's id is in it, so a second try overwrites nothing."""
        folder = self.state.logs / in_scope(self.store.scope, self.date) / job_id.cell
        with only_warning("make a folder for logs"):
            folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{job_id.image.replace('/', '_')}.{self.run_id}.{name}"

    def append(self, log: Path, text: str) -> None:
        """Adds to a log. A full disk costs the log, and not the image."""
        with only_warning("write a log"), log.open("a", encoding="utf-8") as file:
            file.write(text)

    def upload(self, log: Path) -> str | None:
        """Copies a log to the registry, for machines that did not run the night, and gives its name there."""
        if self.store.in_registry:
            with only_warning("store a log"):
                return self.store.records.save_log(f"{self.date}-{fingerprint(str(log), 16)}", log)
        return None
