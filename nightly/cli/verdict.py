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
    from nightly.cli.outcome import conclude
    from nightly.cli.workspace import Workspace
    from nightly.config.lock import Lock
    from nightly.report import notify, progress
    from nightly.run.verdict import judge

    space = Workspace(config, state, registry, scope=scope)
    plan = space.planner.plan(Lock.read(lock_file))
    record = judge(plan, space.chosen(plan, space.cells(cell, where, changed_since), None), space.store.records)
    if record.images:
        notify.notify(space.project, space.store.records, record, progress.Lines().warn)
    conclude(record, as_json, summary)
