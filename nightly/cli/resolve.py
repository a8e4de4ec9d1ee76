from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import NightlyError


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
    from nightly.night.locking import resolve_lock
    from nightly.night.request import LockChoice
    from nightly.report import github, terminal

    space = o.workspace(config, state, registry)
    lock = resolve_lock(space, LockChoice(refs=ref, date=date, output=output, output_bases=not no_bases))
    github.publish_lock(lock)
    unresolved = [lock.errors[name] for name in space.project.config.sources if name in lock.errors]
    for error in lock.errors.values():
        if error not in unresolved:
            console.err(f"warning: {error}")
    if not as_json:
        terminal.print_lock(lock)
    if unresolved:
        raise NightlyError("\n".join(unresolved))
    if as_json:
        console.out_json(lock.model_dump(mode="json"))
