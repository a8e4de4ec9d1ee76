import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError

_WORKFLOW = Path(".github/workflows/nightly.yml")
Recipe = Annotated[
    Literal["wheels", "source", "empty"] | None,
    Option(help="Build on upstream's wheels (the default, minutes), from source (hours), or on your own Dockerfiles."),
]


@o.command(example="--recipe source --github")
def init(
    *,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Default: here.")] = Path(),
    recipe: Recipe = None,
    copy: Annotated[bool, Option("--copy", help="Also copy the recipes. No upgrade changes a copy.")] = False,
    github: Annotated[bool, Option("--github", help="Also write a GitHub Actions workflow.")] = False,
    kubernetes: Annotated[bool, Option("--kubernetes", help="Also write a CronJob, its image and its role.")] = False,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
    as_json: o.Json = False,
) -> None:
    """Write a nightly.yml to start from."""
    from nightly.config import shipped

    files: dict[Path, bytes] = {}
    # The recipes for Kubernetes name its templates.
    parts = ["configurations", "dockerfiles"] * copy + ["kubernetes"] * (copy or kubernetes)
    origins = _files_in(shipped.ROOT, parts)
    if github:
        origins[_WORKFLOW] = shipped.ROOT / "workflows/nightly.yml"
    only_adds = origins and not recipe and _configuration_in(folder)
    if not only_adds:
        starter = shipped.RECIPES / "starters" / f"{recipe or 'wheels'}.yml"
        files[Path("nightly.yml")] = _starter(starter, folder, copy=copy, force=force)
    files |= {name: _with_package(origin.read_bytes()) for name, origin in origins.items()}

    written = _write(folder, files, force=force)
    for name, origin in origins.items():
        (folder / name).chmod(shipped.mode_of(origin))
    if as_json:
        console.out_json({"format": 1, "written": list(map(str, written))})
        return
    console.out("".join(f"wrote {path}\n" for path in written) or "all files are there already\n")
    console.out(_next_steps(folder, is_new=not only_adds, copy=copy, github=github))


def _files_in(root: Path, folders: list[str]) -> dict[Path, Path]:
    """Each file by its place in a project."""
    found = sorted(path for folder in folders for path in root.glob(f"{folder}/**/*") if path.is_file())
    names = {path.relative_to(root): path for path in found}
    return {name: path for name, path in names.items() if not {"__pycache__", "starters"}.intersection(name.parts)}


def _with_package(content: bytes) -> bytes:
    """Fills in where the workflow and the CronJob's image find this very nightly."""
    from nightly.config.origin import installed_from

    return re.sub(
        rb'(NIGHTLY_ORIGIN[:=] ?)""', lambda found: b'%s"%s"' % (found[1], installed_from().encode()), content
    )


def _configuration_in(folder: Path) -> Path | None:
    from nightly.config.load import DEFAULT_FILES

    return next((folder / name for name in DEFAULT_FILES if (folder / name).exists()), None)


def _starter(path: Path, folder: Path, *, copy: bool, force: bool) -> bytes:
    present = _configuration_in(folder)
    if present and present != folder / "nightly.yml" and not force:
        raise UsageError(f"nothing written, since a nightly.yml would be read in place of {present}. --force writes it")
    if copy:
        return re.sub(rb"(?m)^extends: (\w+)", rb"extends: ./configurations/\1.yml", path.read_bytes())
    return path.read_bytes()


def _write(folder: Path, files: dict[Path, bytes], *, force: bool) -> list[Path]:
    """Writes all the files that are missing or differ, or none."""
    wanted = {folder / name: content for name, content in files.items()}
    new = [path for path in wanted if not path.is_file() or path.read_bytes() != wanted[path]]
    edited = [str(path) for path in new if path.exists()]
    if edited and not force:
        raise UsageError(f"nothing written, since these exist and differ: {', '.join(edited)}. --force replaces them")
    for path in new:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(wanted[path])
    return new


def _next_steps(folder: Path, *, is_new: bool, copy: bool, github: bool) -> str:
    steps = [f"next, in {folder.resolve()}:"]
    if is_new:
        steps.append("  edit nightly.yml, which says what to fill in")
    elif copy:
        steps.append("  to use the copy, give `extends` its path, such as ./configurations/wheels.yml")
    if github:
        steps.append(f"  set the repository variables that the top of {_WORKFLOW} names")
    steps.append("  `nightly doctor` tries this machine, and `nightly build` runs a night")
    return "\n".join(steps)
