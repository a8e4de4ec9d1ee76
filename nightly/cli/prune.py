import contextlib
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import NightlyError, UsageError

if TYPE_CHECKING:
    from nightly.run.prune import Deletion


def prune(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    keep_last: Annotated[int | None, Option(min=1, metavar="N", help="Keep each cell's last N good nights.")] = None,
    keep_days: Annotated[int | None, Option(min=1, metavar="N", help="Keep the nights of the last N days.")] = None,
    yes: Annotated[bool, Option("--yes", help="Delete. Without it, nothing changes.")] = False,
    as_json: o.Json = False,
) -> None:
    from nightly.cli.workspace import Workspace
    from nightly.run.prune import Pruner

    space = Workspace(config, state, registry, no_push)
    keep = space.project.config.retention
    if keep_last or keep_days:
        keep = keep.model_copy(
            update={"keep_last": keep_last or keep.keep_last, "keep_days": keep_days or keep.keep_days}
        )
    if not (keep.keep_last or keep.keep_days):
        raise UsageError("say what to keep: --keep-last N, --keep-days N, or the same under `retention`")
    with space.state.hold("fail", console.err) if yes else contextlib.nullcontext():
        deletions = Pruner(space.project, space.store.scoped(""), space.state, keep).deletions()
        done = _delete(deletions) if yes else set()
    if as_json:
        entries = [{"kind": d.kind, "name": d.name, "why": d.why, "deleted": d in done} for d in deletions]
        console.out_json({"format": 1, "deletions": entries})
    else:
        if deletions:
            console.table(("KIND", "NAME", "WHY"), ((d.kind, d.name, d.why) for d in deletions))
        console.out(f"deleted {len(done)} of {len(deletions)}" if yes else f"{len(deletions)} to delete; --yes does it")
    raise typer.Exit(int(yes and len(done) < len(deletions)))


def _delete(deletions: "list[Deletion]") -> "set[Deletion]":
    """Stops asking the registry at its first refusal, which keeps the records of what is still there."""
    from nightly.engine.containers import Containers
    from nightly.support import stop

    done: set[Deletion] = set()
    refused = False
    for deletion in deletions:
        stop.check()
        if not refused or deletion.kind == "logs":
            try:
                deletion.do()
                done.add(deletion)
            except NightlyError as error:
                refused = True
                console.err(f"error: {error}; the rest stays, and the registry's own retention rules can remove it")
    if copies := [copy for deletion in done for copy in deletion.engine_copies]:
        with contextlib.suppress(NightlyError):
            engine = Containers("prune")
            for copy in copies:
                engine.forget(copy)
    return done
