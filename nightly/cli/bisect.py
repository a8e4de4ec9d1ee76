import shlex
from typing import Annotated

from typer import Exit, Option

from nightly.cli import options as o
from nightly.report import console


@o.command(example="--cell base-cuda13.2.1-ubuntu24.04", without=["scope"])
def bisect(
    space: o.Space,
    *,
    cell: Annotated[str | None, Option(metavar="NAME", help="The cell that broke. Default: the only one.")] = None,
    image: Annotated[str | None, Option(metavar="NAME", help="Default: the first that failed.")] = None,
    check: Annotated[str | None, Option(metavar="NAME", help="A check or benchmark. Default: the first.")] = None,
    night: Annotated[str | None, Option(metavar="DATE", help="The bad night. Default: the newest.")] = None,
    good: Annotated[str | None, Option(metavar="DATE", help="The good night. Default: the last before it.")] = None,
    as_json: o.Json = False,
) -> None:
    """Find the upstream commit that broke a cell."""
    from nightly.night.symptoms import Question
    from nightly.operate.bisect import run_bisect
    from nightly.records.kinds import BISECT_SCOPE
    from nightly.report import progress

    cell = space.cell(cell)
    with progress.watching() as observer:
        answer = run_bisect(space, Question(cell, image, check, night, good), observer)

    symptom, culprit = answer.symptom, answer.blame.culprit()
    command = ["nightly", "build", "--lock", str(answer.lock_file), "--cell", cell, "--image", symptom.job_id.image]
    command += o.same_workspace(space, BISECT_SCOPE)
    if answer.baseline:
        command += ["--against", answer.baseline]
    if as_json:
        asked = {"cell": cell, "image": symptom.job_id.image, "check": symptom.check}
        ends = {"good": answer.good_night, "bad": answer.bad_night}
        rest = {"inputs": answer.blame.inputs, "reproduce": shlex.join(command), "builds": answer.builds}
        console.out_json({"format": 1, **asked, **ends, **culprit.model_dump(), **rest})
    else:
        console.out("\n  ".join(culprit.lines()))
        console.out(f"reproduce: {shlex.join(command)}\nbuilds: {answer.builds}")
    if culprit.kind == "unconfirmed":
        raise Exit(1)
