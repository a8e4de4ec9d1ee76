"""Carries out what prune has listed."""

import contextlib
from collections.abc import Callable

from nightly.store.registry import DeletionRefused
from nightly.support import stop
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.failures import CannotRun
from nightly.upkeep.prune import Deletion


def delete(deletions: list[Deletion], say: Callable[[str], None]) -> set[Deletion]:
    """Deletes in order, and gives what went. After a failure the records stay: they alone show what is nightly's."""
    done: set[Deletion] = set()
    failed = hopeless = False
    for deletion in deletions:
        stop.check()
        if (hopeless and deletion.kind != "logs") or (failed and deletion.kind == "record"):
            continue
        try:
            deletion.do()
            done.add(deletion)
        except NightlyError as error:
            hopeless = isinstance(error, DeletionRefused | LoginRefused | TransientError)
            if hopeless:
                say(f"error: {error}; the rest stays, and the registry's own retention rules can remove it")
            elif not failed:
                say(f"error: {error}; going on with what can be deleted")
            failed = True
    if copies := [copy for deletion in done for copy in deletion.engine_copies]:
        _remove_from_engine(copies)
    return done


def _remove_from_engine(references: list[str]) -> None:
    from nightly.engine.images import EngineImages  # the SDK is slow to import

    engine = EngineImages()
    with contextlib.suppress(CannotRun):
        for reference in references:
            if engine.id_of(reference):
                with contextlib.suppress(NightlyError):  # a container uses it
                    engine.remove(reference)
