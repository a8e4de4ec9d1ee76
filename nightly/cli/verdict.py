from pathlib import Path
from typing import Annotated

from typer import Option

from nightly.cli import options as o


@o.command(example="--lock lock.json", without=["no_push"])
def verdict(
    space: o.Space,
    *,
    lock_file: Annotated[Path, Option("--lock", metavar="FILE", help="The lock that the jobs built from.")],
    cell: o.Cells = None,
    where: o.Where = None,
    changed_since: o.ChangedSince = None,
    publish: o.Publish = False,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Judge a night that several jobs built."""
    from nightly.cli.outcome import conclude
    from nightly.config.lock import Lock
    from nightly.night.choosing import cell_names, jobs_of
    from nightly.night.night import judge
    from nightly.night.request import LockChoice, Selection
    from nightly.notify import webhooks

    plan = space.planner.plan(Lock.read(lock_file))
    jobs = jobs_of(plan, cell_names(space, Selection(cell, where, changed_since)), None)
    space.take_scope_of(LockChoice(lock_file, publish=publish))
    space.store.set_clock()
    record = judge(plan, jobs, space.store)
    webhooks.notify(space.project, space.store, record)
    conclude(space, record, summary, as_json=as_json)
