"""`nightly bisect`."""

import shlex
from typing import Annotated

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console


def bisect(
    cell: Annotated[str, Option(metavar="NAME", help="The cell that broke.")],
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    image: Annotated[str | None, Option(metavar="NAME", help="Default: the first that failed.")] = None,
    check: Annotated[str | None, Option(metavar="NAME", help="A check or benchmark. Default: the first.")] = None,
    night: Annotated[str | None, Option(metavar="DATE", help="The bad night. Default: the newest.")] = None,
    good: Annotated[str | None, Option(metavar="DATE", help="The good night. Default: the last before it.")] = None,
    as_json: o.Json = False,
) -> None:
    """Finds the commit that broke a cell, and prints it with a command that reproduces the failure."""
    from nightly.records.kinds import BISECT_SCOPE
    from nightly.recover.bisect import Question, run_bisect
    from nightly.report import progress

    space = o.workspace(config, state, registry, no_push)
    with progress.watching() as observer:
        answer = run_bisect(space, Question(cell, image, check, night, good), observer)

    symptom, culprit = answer.symptom, answer.blame.culprit()
    command = ["nightly", "build", *(word for path in config or () for word in ("-c", str(path)))]
    command += ["--no-push"] if no_push else ["--registry", registry] if registry else []
    command += ["--state", str(state)] if state != o.DEFAULT_STATE else []
    command += ["--lock", str(answer.lock_file), "--cell", cell, "--image", symptom.job_id.image]
    command += ["--scope", BISECT_SCOPE, *(["--against", answer.baseline] if answer.baseline else [])]
    if as_json:
        asked = {"cell": cell, "image": symptom.job_id.image, "check": symptom.check}
        ends = {"good": answer.good_night, "bad": answer.bad_night}
        rest = {"inputs": answer.blame.inputs, "reproduce": shlex.join(command), "builds": answer.builds}
        console.out_json({"format": 1, **asked, **ends, **culprit.model_dump(), **rest})
    else:
        details = [culprit.subject, culprit.link, *culprit.candidates, *culprit.packages]
        console.out("\n".join([culprit.message, *(f"  {detail}" for detail in details if detail)]))
        if culprit.revert:
            console.out(f"to carry on past it, add to the patches of {culprit.source}: {culprit.revert}")
        console.out(f"reproduce: {shlex.join(command)}\nbuilds: {answer.builds}")
    raise typer.Exit(int(culprit.kind == "unconfirmed"))
