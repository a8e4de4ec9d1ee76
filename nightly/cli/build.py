"""`nightly build`, and `nightly plan`, which takes the same options and stops short."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError

if TYPE_CHECKING:
    from nightly.night.request import Request
    from nightly.support.state import WhenHeld


class Shared(StrEnum):
    """The values of --shared."""

    only = "only"
    never = "never"


@dataclass(frozen=True)
class NightOptions:
    """The options of `build` and `plan`."""

    config: o.Configs = None
    state: o.StateFolder = o.DEFAULT_STATE
    registry: o.Registry = None
    no_push: o.NoPush = False
    scope: o.Scope = None
    cell: o.Cells = None
    where: o.Where = None
    image: o.ImageNames = None
    failed: Annotated[bool, Option("--failed", help="Only what did not pass in the newest night, or --night.")] = False
    changed_since: o.ChangedSince = None
    shared: Annotated[Shared | None, Option(help="Build only, or never, the images that cells share.")] = None
    lock_file: o.LockFile = None
    night: o.Night = None
    ref: o.Refs = None
    date: o.Date = None
    output: o.LockOutput = None
    no_bases: o.NoBases = False
    force: Annotated[bool, Option("--force", help="Build again what exists, and replace its dated tags.")] = False
    jobs: Annotated[int | None, Option("-j", "--jobs", min=1, metavar="N", help="Builds at once.")] = None
    against: Annotated[str | None, Option(metavar="IMAGE", help="Compare benchmarks with this image.")] = None
    check_reproducible: Annotated[bool, Option("--check-reproducible", help="Build twice and compare.")] = False
    wait: Annotated[bool, Option("--wait", help="Queue behind a run that holds the state folder.")] = False
    supersede: Annotated[bool, Option("--supersede", help="Cancel a run that holds the state folder.")] = False
    summary: o.Summary = None
    as_json: o.Json = False

    def request(self) -> "Request":
        """What these options ask of the night."""
        from nightly.night.request import LockChoice, Options, Request, Selection

        if self.wait and self.supersede:
            raise UsageError("give either --wait or --supersede")
        return Request(
            Selection(self.cell, self.where, self.changed_since, self.image, self.failed, self.shared),
            LockChoice(self.lock_file, self.night, self.ref, self.date, self.output, not self.no_bases),
            Options(self.force, self.jobs, self.against, self.check_reproducible),
        )


@o.taking(NightOptions)
def build(given: NightOptions) -> None:
    """Runs the night and its recovery, tells the webhooks, and prints the record."""
    from nightly.cli.outcome import conclude
    from nightly.night.stages import run_night
    from nightly.recover.after_night import after_night
    from nightly.report import notify, progress

    space = o.workspace(given.config, given.state, given.registry, given.no_push, given.scope)
    with progress.watching() as observer:
        request = given.request()
        when_held: WhenHeld = "wait" if given.wait else "supersede" if given.supersede else "fail"
        record = run_night(space, request, observer, when_held, partial(after_night, space, request, observer))
        notify.notify(space.project, space.store.records, record)
    conclude(space, record, given.as_json, given.summary)


@o.taking(NightOptions)
def plan(given: NightOptions) -> None:
    """Prints what `build` would do."""
    from nightly.night.stages import plan_night
    from nightly.report import progress, terminal

    space = o.workspace(given.config, given.state, given.registry, given.no_push, given.scope)
    record = plan_night(space, given.request(), progress.PlainView())
    if given.as_json:
        console.out_json(record.model_dump(mode="json"))
    else:
        terminal.print_plan(record)
    raise typer.Exit(int(any(result.status == "failed" for result in record.images)))
