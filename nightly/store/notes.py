"""The small documents that are stored beside the nights' records."""

from pydantic import AwareDatetime, ConfigDict

from nightly.config.lock import Lock, Stored, Versioned
from nightly.store.record import CheckResult, Record, Result


class Pass(Versioned):
    """A check's passing verdict for one digest."""

    outcome: CheckResult


class CellState(Versioned):
    """What the webhooks were last told of a cell."""

    failing: bool
    date: str
    held: list[str] = []
    culprits: list[str] = []


class Forced(Versioned):
    """A job's last forced build that passed. Later builds start from its layers, and not from older ones."""

    cache_bust: str
    date: str
    digest: str
    written: AwareDatetime


class Withdrawal(Versioned):
    """Says that `nightly rollback` took a digest back."""

    written: AwareDatetime


class NightBundle(Versioned):
    """A copy of a finished night's lock and runs, which saves a request for each run."""

    lock: Lock
    runs: dict[str, Record]


class DoomedImage(Stored):
    """An image that a prune is about to delete or untag."""

    model_config = ConfigDict(frozen=True)

    image: str
    digest: str
    keys: frozenset[str] = frozenset()
    own_tags: tuple[str, ...] = ()

    def is_used_by(self, result: Result) -> bool:
        """Whether the result names this image, may yet come to, or is built on it."""
        if result.inputs.needs.get(self.image) in self.keys:
            return True
        return result.image == self.image and (result.digest == self.digest or result.key in self.keys)


class PruneNotice(Versioned):
    """What a prune is about to delete, with all that it takes to undo that for a run that it did not know of."""

    known_runs: set[str]
    images: list[DoomedImage]
    backups: dict[str, list[str]]  # by reference; an index's children come first
