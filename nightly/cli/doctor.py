import typer

from nightly.cli import options as o
from nightly.report import console


@o.command(example="--registry ghcr.io/acme/ml", without=["scope"])
def doctor(space: o.Space, *, as_json: o.Json = False) -> None:
    """Try all that a night needs from this machine."""
    from nightly.operate.doctor import examine

    findings = examine(space)
    checks, rows = [], []
    for finding in findings:
        status, detail = "failed" if finding.exit_code else "ok", console.safe(finding.detail)
        checks.append({"check": finding.name, "status": status, "detail": detail})
        rows += [(finding.name, status, line) for line in detail.split("\n")]
    if as_json:
        console.out_json({"format": 1, "checks": checks})
    else:
        console.table(("CHECK", "STATUS", "DETAIL"), rows)
    raise typer.Exit(max(finding.exit_code for finding in findings))
