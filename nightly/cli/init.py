import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError

_PACKAGE = Path(__file__).parent.parent
_RECIPES = ("configurations", "dockerfiles", "kubernetes")
_WORKFLOW = Path(".github/workflows/nightly.yml")
_CHOICES = """\
  the quick start builds your extensions on tonight's official wheels, in minutes:
    nightly build -c configurations/wheels.yml
  or compile all from its sources, which takes hours:
    nightly build -c configurations/nightly.yml
  with the same options, `nightly matrix` lists the cells and `nightly doctor` tries this machine
  --registry publishes; with no GPU here, add -c configurations/no-gpu.yml after the first -c"""


@o.command(example="--github")
def init(
    *,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Default: here.")] = Path(),
    github: Annotated[bool, Option("--github", help="Also write a GitHub Actions workflow.")] = False,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
    as_json: o.Json = False,
) -> None:
    """Write a configuration and Dockerfiles to start from."""
    # A wheel has them inside the package, a checkout beside it.
    shipped = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
    is_set_up = (folder / "nightly.yml").exists() or (folder / "configurations/nightly.yml").exists()
    only_lacks_workflow = github and is_set_up and not force
    files: dict[Path, Path] = {}  # from where each one comes
    if not only_lacks_workflow:
        for path in sorted(path for part in _RECIPES for path in shipped.glob(f"{part}/**/*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[folder / path.relative_to(shipped)] = path
    if github:
        files[folder / _WORKFLOW] = shipped / "workflows/nightly.yml"

    new = [path for path in files if not path.is_file() or path.read_bytes() != files[path].read_bytes()]
    edited = [str(path) for path in new if path.exists()]
    if edited and not force:
        raise UsageError(f"nothing written, since these exist and differ: {', '.join(edited)}. --force replaces them")
    for path in new:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(files[path], path)
    if as_json:
        console.out_json({"format": 1, "written": list(map(str, new))})
    else:
        console.out("".join(f"wrote {path}\n" for path in new) or "all files are there already\n")
        console.out(f"next, in {folder.resolve()}:")
        console.out(_CHOICES)
        if github:
            console.out(f"  set the repository variables that the top of {_WORKFLOW} names")
