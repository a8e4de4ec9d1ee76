import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError
from nightly.support.text import counted

if TYPE_CHECKING:
    from nightly.operate.deletions import Deletion


@o.command(example="--keep-last 7", without=["scope"])
def prune(
    space: o.Space,
    *,
    keep_last: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep each cell's last N nights and N good ones.")
    ] = None,
    keep_days: Annotated[
        int | None, Option(min=1, max=36500, metavar="N", help="Keep the nights of the last N days.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Delete. Without it, nothing changes.")] = False,
    if_configured: Annotated[bool, Option("--if-configured", help="With no rule to go by, do nothing.")] = False,
    as_json: o.Json = False,
) -> None:
    """List old images, caches, records and logs; delete them with --yes."""
    from nightly.config.model import Retention
    from nightly.operate import prune as pruning

    rules = space.project.config.retention.model_dump(by_alias=True)
    rules["keep-last"] = keep_last or rules["keep-last"]
    rules["keep-days"] = keep_days or rules["keep-days"]
    keep = Retention.model_validate(rules)
    if not (keep.keep_last or keep.keep_days):
        if not if_configured:
            raise UsageError("say what to keep: --keep-last N, --keep-days N, or the same under `retention`")
        deletions, done = pruning.PruneResult([], set())
    else:
        with space.state.hold("fail", console.err) if yes else contextlib.nullcontext():
            store = space.real_store(to_write=yes)
            deletions, done = pruning.prune(space.project, store, space.state, keep, console.err, yes=yes)
    _show(deletions, done, as_json=as_json, yes=yes)
    if yes and len(done) < len(deletions):
        raise Exit(1)


def _show(deletions: list["Deletion"], done: set["Deletion"], *, as_json: bool, yes: bool) -> None:
    if as_json:
        entries = [{"kind": d.kind, "name": d.name, "why": d.why, "deleted": d in done} for d in deletions]
        console.out_json({"format": 1, "deletions": entries})
    else:
        rows: list[tuple[str, str, str]] = [(d.kind, d.name, d.why) for d in deletions if d.kind != "record"]
        # Records are only counted: their names would bury the images.
        for why, count in Counter(d.why for d in deletions if d.kind == "record").items():
            rows.append(("record", counted(count, "document"), why))
        if rows:
            console.table(("KIND", "NAME", "WHY"), rows)
        console.out(f"deleted {len(done)} of {len(deletions)}" if yes else f"{len(deletions)} to delete; --yes does it")
