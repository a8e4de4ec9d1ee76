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
    from nightly.attempt.model import Options
    from nightly.night.night import choose_cells, lock_and_plan
    from nightly.night.request import LockChoice, Request, Selection
    from nightly.report.bake import bake_file

    request = Request(Selection(cell, where, images=image), LockChoice(lock_file, night, ref, date), Options())
    space.take_scope_of(request.lock, is_repair=request.is_repair)
    [(plan, chosen)] = lock_and_plan(space, request, choose_cells(space, request))
    jobs = plan.with_needs(chosen)
    errors = dict.fromkeys(job.error for job in jobs if job.error)
    if errors:
        raise NightlyError("\n".join(errors))
    console.out_json(bake_file(plan, jobs, space.store))
