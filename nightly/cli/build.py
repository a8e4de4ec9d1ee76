"""`nightly build`, and `nightly plan`, which takes the same options and stops short."""

import contextlib
from enum import StrEnum
from typing import Annotated

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError


class Shared(StrEnum):
    only = "only"
    never = "never"


def build(
    context: typer.Context,
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    scope: o.Scope = None,
    cell: o.Cells = None,
    where: o.Where = None,
    image: o.ImageNames = None,
    failed: Annotated[bool, Option("--failed", help="Only what did not pass in the newest night, or --night.")] = False,
    changed_since: o.ChangedSince = None,
    shared: Annotated[Shared | None, Option(help="Build only, or never, the images that cells share.")] = None,
    lock_file: o.LockFile = None,
    night: o.Night = None,
    ref: o.Refs = None,
    date: o.Date = None,
    output: o.LockOutput = None,
    no_bases: o.NoBases = False,
    force: Annotated[bool, Option("--force", help="Build again what exists, and replace its dated tags.")] = False,
    jobs: Annotated[int | None, Option("-j", "--jobs", min=1, metavar="N", help="Builds at once.")] = None,
    against: Annotated[str | None, Option(metavar="IMAGE", help="Compare benchmarks with this image.")] = None,
    check_reproducible: Annotated[bool, Option("--check-reproducible", help="Build twice and compare.")] = False,
    wait: Annotated[bool, Option("--wait", help="Queue behind a run that holds the state folder.")] = False,
    supersede: Annotated[bool, Option("--supersede", help="Cancel a run that holds the state folder.")] = False,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    from nightly.cli.outcome import conclude
    from nightly.cli.workspace import Workspace
    from nightly.config.lock import Lock
    from nightly.report import notify, progress, terminal
    from nightly.run.context import Options, Run
    from nightly.run.night import run_night, shared_keys
    from nightly.run.survey import Survey
    from nightly.store.record import Record, now
    from nightly.support import stop
    from nightly.support.files import write_atomic

    if (lock_file and night) or (wait and supersede):
        raise UsageError(f"give either {'--lock or --night' if lock_file and night else '--wait or --supersede'}")
    only_plan = context.info_name == "plan"
    space = Workspace(config, state, registry, no_push, scope)
    cells = space.cells(cell, where, changed_since)
    offline = space.planner.offline()
    for job in space.chosen(offline, cells, image):
        offline.baseline(against, job.cell)
    given, store = Lock.read(lock_file) if lock_file else None, space.store
    if not cells:
        console.err(f"no cell differs from {changed_since}")
        conclude(Record(lock=given or Lock.at(now())), as_json, summary)

    with contextlib.ExitStack() as stack:
        observer = stack.enter_context(progress.watching())
        if not only_plan:
            stack.enter_context(
                space.state.hold("wait" if wait else "supersede" if supersede else "fail", observer.say)
            )
        earlier = space.recorded_night(given.date if given else night) if night or failed else None
        lock = space.lock_to_build(given or (earlier.lock if earlier else None), ref, date)
        if output:
            write_atomic(output, lock.model_copy(update={"bases": {}} if no_bases else {}).model_dump_json(indent=2))
        plan = space.planner.plan(lock)
        chosen = space.chosen(plan, cells, image)
        if earlier and failed:
            unfinished = {result.place for result in earlier.images if not result.good}
            chosen = [job for job in chosen if job.place in unfinished]
        common = shared_keys(plan.jobs.values())
        if shared is Shared.only:
            chosen = [
                job for job in plan.with_needs({job.place for job in chosen}) if job.build and job.build.key in common
            ]
        left_to_others = common if shared is Shared.never else set()
        forced = frozenset(job.build.key for job in chosen if force and job.build) - left_to_others
        settings = Options(jobs, forced, against, check_reproducible)
        run = Run(plan, plan.with_needs({job.place for job in chosen}), store, space.state, observer, settings)
        if only_plan:
            record = Record(lock=lock, images=list(Survey(run).preview().values()))
        else:
            commits = "".join(f", {name} {source.label}" for name, source in lock.sources.items())
            observer.say(f"night {lock.date}{f' in scope {store.scope}' if store.scope else ''}{commits}")
            record = run_night(run, left_to_others) if run.jobs else Record(lock=lock)
            if record.images and not stop.requested():
                notify.notify(space.project, store.records, record, observer.warn)
    if not only_plan:
        conclude(record, as_json, summary)
    if as_json:
        console.out_json(record.model_dump(mode="json"))
    else:
        terminal.print_plan(record)
    raise typer.Exit(int(any(result.status == "failed" for result in record.images)))
