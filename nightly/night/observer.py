"""How a night tells whoever watches it what is going on."""

from collections.abc import Sequence
from typing import Protocol

from nightly.store.record import JobId, Result
from nightly.support.secrets import redact


class Observer(Protocol):
    """Whoever shows a run to the user."""

    def say(self, text: str) -> None:
        """Shows a line of news."""

    def warn(self, text: str) -> None:
        """Shows a warning."""

    def planned(self, job_id: JobId, needs: Sequence[JobId], last_seconds: float | None) -> None:
        """This image is part of the run. `last_seconds` is how long its last build took, if it is to be built."""

    def step(self, job_id: JobId, text: str) -> None:
        """Work on this image has reached a new step."""

    def finished(self, result: Result) -> None:
        """Work on this image has ended."""


class Warnings:
    """Shows each warning of a run once, and keeps it for the record."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.texts: list[str] = []

    def __call__(self, text: str) -> None:
        if (text := redact(text)) not in self.texts:
            self.texts.append(text)
            self._observer.warn(text)
