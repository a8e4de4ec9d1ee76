"""How a night tells whoever watches it what is going on."""

from collections.abc import Sequence
from typing import Protocol

from nightly.records.record import JobId, Result


class Observer(Protocol):
    """Whoever shows a run to the user."""

    def say(self, text: str) -> None:
        """Shows a line of news."""

    def planned(self, job_id: JobId, needs: Sequence[JobId], last_seconds: float | None) -> None:
        """This image is part of the run. `last_seconds` is how long its last build took, if it is to be built."""

    def step(self, job_id: JobId, text: str, *, waiting: bool = False) -> None:
        """Work on this image has reached a new step, which may be to wait, as for a builder."""

    def finished(self, result: Result) -> None:
        """Work on this image has ended."""
