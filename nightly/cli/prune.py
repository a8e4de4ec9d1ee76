import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError
from nightly.support.text import counted

if TYPE_CHECKING:
    from nightly.upkeep.deleting import Deletion


def prune(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    keep_last: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep each cell's last N nights and N good ones.")
    ] = None,
    keep_days: Annotated[int | None, Option(min=1, metavar="N", help="Keep the nights of the last N days.")] = None,
    yes: Annotated[bool, Option("--yes", help="Delete. Without it, nothing changes.")] = False,
    as_json: o.Json = False,
) -> None:
    """Lists what is no longer kept, and deletes it with --yes."""
    from nightly.upkeep import prune as pruning

    space = o.workspace(config, state, registry, no_push)
    given = {"keep_last": keep_last, "keep_days": keep_days}
    keep = space.project.config.retention.model_copy(update={rule: n for rule, n in given.items() if n})
    if not (keep.keep_last or keep.keep_days):
        raise UsageError("say what to keep: --keep-last N, --keep-days N, or the same under `retention`")
    with space.state.hold("fail", console.err) if yes else contextlib.nullcontext():
        store = space.store.scoped("")
        store.set_clock()
        deletions, done = pruning.prune(space.project, store, space.state, keep, yes, console.err)
    if as_json:
        entries = [{"kind": d.kind, "name": d.name, "why": d.why, "deleted": d in done} for d in deletions]
        console.out_json({"format": 1, "deletions": entries})
    else:
        if deletions:
            console.table(("KIND", "NAME", "WHY"), _rows(deletions))
        console.out(f"deleted {len(done)} of {len(deletions)}" if yes else f"{len(deletions)} to delete; --yes does it")
    raise typer.Exit(int(yes and len(done) < len(deletions)))


def _rows(deletions: "list[Deletion]") -> list[tuple[str, str, str]]:
    """Records are only counted: their names would bury the images."""
    records = Counter(deletion.why for deletion in deletions if deletion.kind == "record")
    named = [(deletion.kind, deletion.name, deletion.why) for deletion in deletions if deletion.kind != "record"]
    return named + [("record", counted(count, "document"), why) for why, count in records.items()]
