from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import NightlyError


def bake(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    cell: o.Cells = None,
    where: o.Where = None,
    image: o.ImageNames = None,
    lock_file: o.LockFile = None,
    night: o.Night = None,
    ref: o.Refs = None,
    date: o.Date = None,
    as_json: o.Json = True,
) -> None:
    from nightly.cli.workspace import Workspace
    from nightly.config.lock import Lock
    from nightly.report.bake import bake_file

    space = Workspace(config, state, registry, no_push)
    cells = space.cells(cell, where, None)
    given = Lock.read(lock_file) if lock_file else space.recorded_night(night).lock if night else None
    plan = space.planner.plan(space.lock(given, ref, date))
    jobs = plan.with_needs({job.place for job in space.chosen(plan, cells, image)})
    if errors := dict.fromkeys(job.error for job in jobs if job.error):
        raise NightlyError("\n".join(errors))
    console.out_json(bake_file(plan, jobs, space.store))
