"""`nightly build`, and `nightly plan`, which stops short."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError

if TYPE_CHECKING:
    from nightly.night.request import Request
    from nightly.support.state import WhenHeld

_ONLY_TO_BUILD = ("shard", "jobs", "against", "rebaseline", "check_reproducible", "wait", "supersede")
Shared = Annotated[Literal["only", "never"] | None, Option(help="Build only, or never, the images that cells share.")]


@dataclass(frozen=True, kw_only=True)
class NightOptions:
    """The options of `build` and `plan`."""

    cell: o.Cells = None
    where: o.Where = None
    image: o.ImageNames = None
    failed: Annotated[bool, Option("--failed", help="Only what did not pass in the newest night, or --night.")] = False
    changed_since: o.ChangedSince = None
    shared: Shared = None
    shard: Annotated[str | None, Option(metavar="I/N", help="Only compile shard I (from 0) of N.")] = None
    lock_file: o.LockFile = None
    night: o.Night = None
    ref: o.Refs = None
    publish: o.Publish = False
    date: o.Date = None
    output: o.LockOutput = None
    no_bases: o.NoBases = False
    force: Annotated[bool, Option("--force", help="Build again what exists, and replace its dated tags.")] = False
    jobs: Annotated[int | None, Option("-j", "--jobs", min=1, metavar="N", help="Builds at once.")] = None
    against: Annotated[str | None, Option(metavar="IMAGE", help="Compare benchmarks with this image.")] = None
    rebaseline: Annotated[bool, Option("--rebaseline", help="Accept tonight's speeds and failed tests.")] = False
    check_reproducible: Annotated[bool, Option("--check-reproducible", help="Build twice and compare.")] = False
    wait: Annotated[bool, Option("--wait", help="Queue behind a run that holds the state folder.")] = False
    supersede: Annotated[bool, Option("--supersede", help="Cancel a run that holds the state folder.")] = False
    summary: o.Summary = None
    as_json: o.Json = False

    def request(self) -> "Request":
        """What these options ask of the night."""
        from nightly.attempt.model import Options
        from nightly.night.request import LockChoice, Request, Selection

        if self.wait and self.supersede:
            raise UsageError("give either --wait or --supersede")
        if self.rebaseline and self.against:
            raise UsageError("give either --rebaseline or --against")
        return Request(
            Selection(self.cell, self.where, self.changed_since, self.image, self.failed, self.shared, self._shard()),
            LockChoice(self.lock_file, self.night, self.ref, self.date, self.output, not self.no_bases, self.publish),
            Options(self.force, self.jobs, self.against, self.check_reproducible, self.rebaseline),
        )

    def _shard(self) -> tuple[int, int] | None:
        if self.shard is None:
            return None
        found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", self.shard)
        if not found or int(found[1]) >= int(found[2]):
            raise UsageError("--shard takes I/N, where I counts from 0 and is less than N, as in 0/8")
        if self.shared or self.force or self.check_reproducible:
            raise UsageError("--shard makes no image, so it does not go with --shared, --force or --check-reproducible")
        return int(found[1]), int(found[2])


@o.command(example="--changed-since origin/main")
@o.taking("given", NightOptions, without=_ONLY_TO_BUILD)
def plan(space: o.Space, given: NightOptions) -> None:
    """Say what `build` would do and why, and change nothing."""
    from nightly.night.night import plan_night
    from nightly.report import github, progress, terminal

    record = plan_night(space, given.request(), progress.PlainView())
    if given.summary:
        github.write_comment(given.summary, github.plan_markdown(record))
    if given.as_json:
        console.out_json(record.model_dump(mode="json"))
    else:
        terminal.print_plan(record)
    if any(result.status == "failed" for result in record.images):
        raise Exit(1)


@o.command(example="--night 26122505 --cell 'base-*'")
@o.taking("given", NightOptions)
def build(space: o.Space, given: NightOptions) -> None:
    """Run the night: resolve, build, check and tag."""
    from nightly.cli.outcome import conclude
    from nightly.night.night import run_night
    from nightly.night.run import NotStarted
    from nightly.notify import webhooks
    from nightly.report import progress

    request = given.request()
    when_held: WhenHeld = "wait" if given.wait else "fail"
    if given.supersede:
        when_held = "supersede"
    with progress.watching() as observer:
        try:
            record = run_night(space, request, observer, when_held)
        except NotStarted as error:
            webhooks.notify(space.project, space.store, error.record)
            raise
        if not request.selection.shard:
            webhooks.notify(space.project, space.store, record)
    conclude(space, record, given.summary, as_json=given.as_json)
