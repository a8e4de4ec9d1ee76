from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import NightlyError


@o.command(example="> docker-bake.json", without=["scope"])
def bake(
    space: o.Space,
    *,
    cell: o.Cells = None,
    where: o.Where = None,
    image: o.ImageNames = None,
    lock_file: o.LockFile = None,
    night: o.Night = None,
    ref: o.Refs = None,
    date: o.Date = None,
    as_json: o.Json = True,  # a script may give it to every command
) -> None:
    """Print the plan as a `docker buildx bake` file."""
    from nightly.night.request import LockChoice, Options, Request, Selection
    from nightly.night.stages import choose_cells, lock_and_plan
    from nightly.report.bake import bake_file

    request = Request(Selection(cell, where, images=image), LockChoice(lock_file, night, ref, date), Options())
    space.take_scope_of(request.lock, is_repair=request.is_repair)
    [work] = lock_and_plan(space, request, choose_cells(space, request))
    errors = dict.fromkeys(job.error for job in work.jobs if job.error)
    if errors:
        raise NightlyError("\n".join(errors))
    console.out_json(bake_file(work.plan, work.jobs, space.store))
