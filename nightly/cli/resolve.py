"""`nightly resolve`."""

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import NightlyError
from nightly.support.log import logger


def resolve(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    ref: o.Refs = None,
    date: o.Date = None,
    output: o.LockOutput = None,
    no_bases: o.NoBases = False,
    as_json: o.Json = False,
) -> None:
    """Makes a lock, and prints it."""
    from nightly.night.locking import resolve_lock
    from nightly.night.request import LockChoice
    from nightly.report import github, terminal

    space = o.workspace(config, state, registry)
    lock = resolve_lock(space, LockChoice(refs=ref, date=date, output=output, output_bases=not no_bases))
    github.publish_lock(lock)
    for text in lock.errors.values():
        if text not in lock.source_errors:
            logger.warning(text)
    if not as_json:
        terminal.print_lock(lock)
    if lock.source_errors:
        raise NightlyError("\n".join(lock.source_errors))
    if as_json:
        console.out_json(lock.model_dump(mode="json"))
