"""`nightly verdict`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nightly.cli import options as o


def verdict(
    lock_file: Annotated[Path, Option("--lock", metavar="FILE", help="The lock that the jobs built from.")],
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    scope: o.Scope = None,
    cell: o.Cells = None,
    where: o.Where = None,
    changed_since: o.ChangedSince = None,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Joins what the jobs of a workflow reported, tells the webhooks, and prints the record."""
    from nightly.cli.outcome import conclude
    from nightly.config.lock import Lock
    from nightly.night.choosing import cell_names, jobs_of
    from nightly.night.request import Selection
    from nightly.night.stages import judge
    from nightly.report import notify

    space = o.workspace(config, state, registry, scope=scope)
    plan = space.planner.plan(Lock.read(lock_file))
    jobs = jobs_of(plan, cell_names(space, Selection(cell, where, changed_since)), None)
    space.store.set_clock()
    record = judge(plan, jobs, space.store.records)
    notify.notify(space.project, space.store.records, record)
    conclude(space, record, as_json, summary)
