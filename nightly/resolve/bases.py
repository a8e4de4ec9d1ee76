"""Adds the digests of base images to a lock."""

from collections.abc import Iterable

from nightly.config.lock import Lock
from nightly.registry.repository import Repository
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.reference import Reference


def with_bases(lock: Lock, references: Iterable[str]) -> Lock:
    """Looks up the bases that the lock lacks. One that cannot be found lands in `errors`."""
    lock = lock.model_copy(deep=True)

    def look_up(text: str) -> None:
        reference = Reference.parse(text)
        try:
            digest = Repository(text).digest(reference.digest or reference.tag)
            if not digest:
                mend = f"check the name and `docker login {reference.host}`"
                raise NightlyError(f"no such image, or it is private; {mend}")
            lock.bases[text] = digest
            lock.errors.pop(text, None)
        except NightlyError as error:
            lock.errors[text] = f"cannot look up the base {text}: {error}"

    stop.in_parallel(look_up, sorted(set(references) - set(lock.bases)), width=32)
    lock.bases = dict(sorted(lock.bases.items()))
    return lock


def with_engine_bases(lock: Lock, references: Iterable[str]) -> Lock:
    """Takes from the local engine the bases that no registry gave."""
    from nightly.engine.images import EngineImages  # the SDK is slow to import

    lock = lock.model_copy(deep=True)
    for text in set(references) - set(lock.bases):
        if image_id := EngineImages().id_of(text):
            lock.bases[text] = image_id
            lock.errors.pop(text, None)
    return lock
