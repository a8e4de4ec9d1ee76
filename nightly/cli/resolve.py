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
    from nightly.cli.workspace import Workspace
    from nightly.report import github, terminal
    from nightly.support.files import write_atomic

    space = Workspace(config, state, registry)
    if not no_bases:
        space.planner.offline()
    lock = space.lock(None, ref, date, bases=not no_bases)
    # What did resolve is still handed on, so that a build can make the images that do not use the rest.
    if output:
        write_atomic(output, lock.model_dump_json(indent=2) + "\n")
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
