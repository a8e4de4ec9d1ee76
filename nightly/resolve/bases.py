"""Locks the digests of base images."""

from collections.abc import Iterable

from nightly.config.lock import Lock
from nightly.store.registry import Repository
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.reference import Reference


def with_engine_bases(lock: Lock, references: Iterable[str]) -> Lock:
    """Takes from the local engine the bases that no registry gave."""
    from nightly.engine.images import EngineImages  # the SDK is slow to import

    found = {text: local for text in set(references) - set(lock.bases) if (local := EngineImages().id_of(text))}
    errors = {name: error for name, error in lock.errors.items() if name not in found}
    return lock.model_copy(update={"bases": lock.bases | found, "errors": errors})


def with_bases(lock: Lock, references: Iterable[str]) -> Lock:
    """Looks up the bases that the lock lacks. One that cannot be found lands in `errors`."""
    bases, errors = dict(lock.bases), dict(lock.errors)

    def look_up(text: str) -> None:
        reference = Reference.parse(text)
        try:
            digest = Repository(text).digest(reference.digest or reference.tag)
            if not digest:
                raise NightlyError(
                    f"no such image, or it is private; check the name and `docker login {reference.host}`"
                )
            bases[text] = digest
            errors.pop(text, None)
        except NightlyError as error:
            errors[text] = f"cannot look up the base {text}: {error}"

    stop.in_parallel(look_up, sorted(set(references) - set(bases)), width=32)
    return lock.model_copy(update={"bases": dict(sorted(bases.items())), "errors": errors})
