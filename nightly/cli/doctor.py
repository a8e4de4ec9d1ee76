import typer

from nightly.cli import options as o
from nightly.report import console


def doctor(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    as_json: o.Json = False,
) -> None:
    from nightly.upkeep.doctor import examine

    found = examine(o.workspace(config, state, registry, no_push))
    findings = [
        {"check": one.name, "status": "failed" if one.exit_code else "ok", "detail": console.safe(one.detail)}
        for one in found
    ]
    if as_json:
        console.out_json({"format": 1, "checks": findings})
    else:
        rows = ((f["check"], f["status"], line) for f in findings for line in f["detail"].split("\n"))
        console.table(("CHECK", "STATUS", "DETAIL"), rows)
    raise typer.Exit(max(one.exit_code for one in found))
