from collections.abc import Callable

import typer

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import NightlyError
from nightly.support.text import counted


def doctor(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    as_json: o.Json = False,
) -> None:
    from nightly.cli.workspace import Workspace
    from nightly.run.doctor import of_machine, of_project
    from nightly.support import stop

    space = Workspace(config, state, registry, no_push)
    codes = {0}

    def examine(name: str, examination: Callable[[], str]) -> dict[str, str]:
        try:
            return {"check": name, "status": "ok", "detail": examination()}
        except NightlyError as error:
            codes.add(error.exit_code)
            return {"check": name, "status": "failed", "detail": console.safe(str(error))}

    def upstreams() -> str:
        lock = space.lock_to_build(None, None, None)
        if lock.errors:
            raise NightlyError("\n".join(lock.errors.values()))
        return f"{counted(len(lock.sources), 'source')}, {counted(len(lock.bases), 'base')}"

    examinations = list(of_machine(space.state))
    loaded = examine("configuration", lambda: str(space.project and space.store))
    if loaded["status"] == "ok":
        examinations += [*of_project(space.planner, space.store), ("upstreams", upstreams)]
    findings = stop.in_parallel(lambda pair: examine(*pair), examinations) + [loaded] * (loaded["status"] != "ok")
    if as_json:
        console.out_json({"format": 1, "checks": findings})
    else:
        rows = ((f["check"], f["status"], line) for f in findings for line in f["detail"].split("\n"))
        console.table(("CHECK", "STATUS", "DETAIL"), rows)
    raise typer.Exit(max(codes))
