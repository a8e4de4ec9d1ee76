import json
from typing import Annotated, Literal

from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError

GITHUB_JOBS = 256
Format = Annotated[
    Literal["table", "json", "github"],
    Option("--format", help="`github` is a job matrix, with outputs `matrix`, `any` and `shards`."),
]


@o.command(example="--where os=ubuntu24.04", without=["registry", "no_push", "scope"])
def matrix(
    space: o.Space,
    *,
    cell: o.Cells = None,
    where: o.Where = None,
    changed_since: o.ChangedSince = None,
    form: Format = "table",
    as_json: o.Json = False,
) -> None:
    """List the cells. Needs no network and no engine."""
    from nightly.night.choosing import cell_names
    from nightly.night.request import Selection
    from nightly.report import github

    names = cell_names(space, Selection(cell, where, changed_since))
    cells = [cell for cell in space.project.cells if cell.name in names]
    if form == "github":
        if len(names) > GITHUB_JOBS:
            raise UsageError(f"{len(names)} cells, and GitHub runs at most {GITHUB_JOBS} jobs; split them with --where")
        # Names only: GitHub drops an output that holds any secret's text, such as a registry's user name.
        jobs = {"include": [{"cell": name} for name in dict.fromkeys(cell.name for cell in cells)]}
        count = max((image.shards.count for image in space.project.config.images.values() if image.shards), default=0)
        shards = [f"{index}/{count}" for index in range(count if cells else 0)]
        github.write_outputs({"matrix": json.dumps(jobs), "any": json.dumps(bool(cells)), "shards": json.dumps(shards)})
        console.out(json.dumps(jobs))
    elif as_json or form == "json":
        console.out_json([{"cell": cell.name, "variant": cell.variant, "matrix": cell.matrix} for cell in cells])
    else:
        rows = [(cell.name, cell.variant, _values(cell.matrix)) for cell in cells]
        console.table(("CELL", "VARIANT", "MATRIX"), rows)


def _values(values: dict[str, object]) -> str:
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())
