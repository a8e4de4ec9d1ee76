import shlex
from typing import Annotated

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError, unknown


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
    from nightly.config.links import commit_url
    from nightly.recover.bisect import Bisection, history
    from nightly.recover.trial import Trials
    from nightly.report import progress
    from nightly.store.records import BISECT_SCOPE
    from nightly.support.files import write_atomic

    space = o.workspace(config, state, registry, no_push)
    if cell not in (names := {known.name for known in space.project.cells}):
        raise UsageError("--cell: " + unknown("cell", cell, names))
    space.dates()
    symptom, nights = history(space.store.records, cell, image, check, night, good)
    ends = {"good": nights[0].lock.date, "bad": nights[-1].lock.date}
    with progress.watching() as observer, space.state.hold("fail", observer.say):
        observer.say(f"bisect: {symptom} in night {ends['bad']}; night {ends['good']} was good")
        if (newest := space.recorded_night(None).find(symptom.job_id)) and symptom.is_absent_from(newest):
            observer.warn("the newest run no longer has this failure")
        trials = Trials(space.planner, space.store, space.state, observer, symptom)
        blame = Bisection(space.planner, trials, symptom).blame(nights)

    lock_file = state / "bisect" / f"{cell}.lock.json"
    write_atomic(lock_file, blame.lock.model_dump_json(indent=2) + "\n")
    command = ["nightly", "build", *(word for path in config or () for word in ("-c", str(path)))]
    command += ["--no-push"] if no_push else ["--registry", registry] if registry else []
    command += ["--state", str(state)] if state != o.DEFAULT_STATE else []
    command += ["--lock", str(lock_file), "--cell", cell, "--image", symptom.job_id.image, "--scope", BISECT_SCOPE]
    command += ["--against", trials.baseline] if trials.baseline else []
    found = {
        "kind": blame.kind,
        "message": blame.message,
        "source": blame.source,
        "commit": blame.commit.id if blame.commit else None,
        "subject": blame.commit.subject if blame.commit else None,
        "link": commit_url(blame.lock.sources[blame.source]) if blame.source and blame.commit else None,
        "inputs": blame.inputs,
        "candidates": blame.candidates,
        "reproduce": shlex.join(command),
        "builds": trials.builds,
    }
    if as_json:
        console.out_json(
            {"format": 1, "cell": cell, "image": symptom.job_id.image, "check": symptom.check, **ends, **found}
        )
    else:
        details = [found["subject"], found["link"], *blame.candidates]
        console.out("\n".join([blame.message, *(f"  {detail}" for detail in details if detail)]))
        console.out(f"reproduce: {found['reproduce']}\nbuilds: {trials.builds}")
    raise typer.Exit(int(blame.kind == "unconfirmed"))
