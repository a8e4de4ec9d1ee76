"""`nightly init`."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError

_PACKAGE = Path(__file__).parent.parent
_WORKFLOW = Path(".github/workflows/nightly.yml")


def init(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Default: here.")] = Path(),
    github: Annotated[bool, Option("--github", help="Also write a GitHub Actions workflow.")] = False,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
    as_json: o.Json = False,
) -> None:
    """Copies the shipped configuration, Dockerfiles and workflow into a folder."""
    # A wheel has them inside the package, a checkout beside it.
    shipped = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
    files = {
        folder / path.relative_to(shipped): path
        for top in ("configurations", "dockerfiles")
        for path in sorted((shipped / top).rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    workflow = {folder / _WORKFLOW: shipped / "workflows/nightly.yml"} if github else {}
    if workflow and not force and (folder / "nightly.yml").exists() | (folder / "configurations/nightly.yml").exists():
        files = {}  # the project is set up, and only lacks its workflow
    files |= workflow
    new = {to: origin for to, origin in files.items() if not (to.is_file() and to.read_bytes() == origin.read_bytes())}
    if not force and (edited := [str(path) for path in new if path.exists()]):
        raise UsageError(f"nothing written, since these exist and differ: {', '.join(edited)}. --force replaces them")
    for target, origin in new.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(origin, target)
    if as_json:
        console.out_json({"format": 1, "written": list(map(str, new))})
    else:
        console.out("".join(f"wrote {path}\n" for path in new) or "all files are there already\n")
        console.out(f"next, in {folder.resolve()}:")
        console.out("  `nightly matrix` lists the cells, `nightly doctor` tries this machine, `nightly build` runs")
        if github:
            console.out(f"  set the repository variables that the top of {_WORKFLOW} names")
