"""Puts tags on the images of an earlier night, safely beside a prune that may be deleting those images."""

import contextlib
import uuid
from collections.abc import Iterator

from nightly.config.lock import Lock
from nightly.publish.rescue import rescue_all
from nightly.store.record import Record, Result
from nightly.store.store import Store
from nightly.support.errors import UsageError
from nightly.support.failures import Warn


def require_image(store: Store, result: Result, date: str) -> str:
    """The digest of a result that passed. One that was pruned or withdrawn is an error."""
    where = f"{result.image} in {result.cell}"
    if store.records.is_withdrawn(result.digest):
        raise UsageError(f"a rollback has withdrawn {where} of night {date}; choose another night")
    if not (result.good and result.digest):
        raise UsageError(f"{where} was {result.status} in night {date}; choose a night in which it passed")
    if not store.images.digest(result.image, result.digest):
        raise UsageError(f"{where} of night {date} has been pruned; `nightly build --night {date}` builds it again")
    return result.digest


@contextlib.contextmanager
def announced(store: Store, lock: Lock, results: list[Result], warn: Warn) -> Iterator[None]:
    """Stores the results, whose `tags` the block will write, so that a prune keeps their images."""
    store.records.write(f"retag-{lock.date}-{uuid.uuid4().hex[:8]}", Record(lock=lock, images=results))
    yield
    store.records.refresh()
    rescue_all(store, warn)
