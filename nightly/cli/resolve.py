from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import NightlyError, logger


@o.command(example="--ref pytorch=v2.14.1 -o lock.json", without=["registry", "no_push", "scope"])
def resolve(
    space: o.Space,
    *,
    ref: o.Refs = None,
    publish: o.Publish = False,
    date: o.Date = None,
    output: o.LockOutput = None,
    no_bases: o.NoBases = False,
    as_json: o.Json = False,
) -> None:
    """Freeze sources and bases into a lock."""
    from nightly.night.locking import resolve_lock
    from nightly.night.request import LockChoice
    from nightly.report import github, terminal

    lock = resolve_lock(
        space, LockChoice(refs=ref, date=date, output=output, output_bases=not no_bases, publish=publish)
    )
    github.publish_lock(lock)
    source_errors = lock.source_errors(space.project.config.sources)
    for text in lock.errors.values():
        if text not in source_errors:  # a base, which a build looks up again
            logger.warning(text)
    if not as_json:
        terminal.print_lock(lock)
    if source_errors:
        raise NightlyError("\n".join(source_errors))
    if as_json:  # only here, since an error has a document of its own
        console.out_json(lock.model_dump(mode="json"))
