"""Chooses cells and images."""

import fnmatch
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from nightly.config import load, shipped
from nightly.config.matrix import matches
from nightly.config.project import Project
from nightly.config.template import Cell, matrix_value
from nightly.plan.model import Plan
from nightly.plan.planner import Planner
from nightly.records.record import JobId
from nightly.support.errors import NightlyError, UsageError, unknown


def project_jobs(project: Project) -> list[JobId]:
    """The jobs that the configuration has today."""
    return list(dict.fromkeys(JobId(cell.name, image) for cell in project.cells for image in project.images_of(cell)))


def choose_cells(cells: Sequence[Cell], globs: Sequence[str], where: Sequence[str]) -> list[Cell]:
    """A cell must fit one of the globs, and one of the values given for each key."""
    named = names_that_fit([cell.name for cell in cells], globs)
    chosen = [cell for cell in cells if cell.name in named]
    for key, values in _conditions(where).items():
        _require_known(cells, key, values)
        chosen = _having(chosen, key, values)
    if not chosen:
        raise UsageError(f"no cell fits --where {' '.join(where)}; `nightly matrix` lists the cells")
    return chosen


def names_that_fit(names: Collection[str], globs: Sequence[str]) -> set[str]:
    """The cells' names that `--cell` chooses. Without a glob, that is all."""
    if not globs:
        return set(names)
    fitting: set[str] = set()
    for glob in globs:
        found = fnmatch.filter(names, glob)
        if not found:
            raise UsageError("--cell: " + unknown("cell", glob, names))
        fitting.update(found)
    return fitting


def _conditions(where: Sequence[str]) -> dict[str, list[str]]:
    wanted: dict[str, list[str]] = {}
    for condition in where:
        key, equals, value = condition.partition("=")
        if not equals:
            raise UsageError(f"--where takes KEY=VALUE, not {condition!r}")
        wanted.setdefault(key.removeprefix("matrix."), []).append(value)
    return wanted


def _having(cells: Sequence[Cell], key: str, values: Sequence[str]) -> list[Cell]:
    return [cell for cell in cells if any(matches(value, _value(cell, key)) for value in values)]


def _require_known(cells: Sequence[Cell], key: str, values: Sequence[str]) -> None:
    present = {str(value) for cell in cells if (value := _value(cell, key)) is not None}
    if not present:
        keys = {"variant"}.union(*(cell.matrix for cell in cells))
        raise UsageError("--where: " + unknown("key", key, keys))
    if not _having(cells, key, values):
        raise UsageError("--where: " + unknown(key, values[0], present - {""}))


def _value(cell: Cell, key: str) -> object:
    try:
        return matrix_value(cell.matrix, re.sub(r"\[(\d+)\]", r".\1", key).split("."))
    except KeyError:
        return cell.variant if key == "variant" else None


def changed_cells(plan: Plan, files: Sequence[Path], ref: str, state: Path) -> set[str]:
    """The cells that differ from a revision's. `plan` is offline, so what upstreams did meanwhile plays no part."""
    from nightly.resolve.git import Git  # GitPython is slow to import

    git = Git(files[0].resolve().parent)
    try:
        top = Path(git.rev_parse(show_toplevel=True)).resolve()
        commit = git.rev_parse("--end-of-options", f"{ref}^{{commit}}", verify=True)
    except NightlyError as error:
        problem = f"cannot find {ref!r} in the configuration's repository ({error})"
        raise UsageError(f"--changed-since: {problem}; fetch it first") from None
    git = Git(top)
    # An override file that git does not know is this machine's, and applies to both sides.
    tracked = {top / name for name in git.ls_files(z=True).split("\0")}
    untracked = {file.resolve() for file in files[1:]} - tracked
    with tempfile.TemporaryDirectory(prefix="nightly-") as scratch:
        then = Path(scratch).resolve() / "tree"
        git.update_environment(GIT_INDEX_FILE=f"{scratch}/index")  # the user's own index stays as it is
        git.read_tree(commit)
        git.checkout_index(all=True, prefix=f"{then}/")

        def relocate(path: Path) -> Path:
            path = path.resolve()
            is_installed = shipped.contains(path) and top != shipped.ROOT  # as in a virtual environment
            moves = path.is_relative_to(top) and path not in untracked and not is_installed
            return then / path.relative_to(top) if moves else path

        try:
            before = _signatures(Planner(load.load(files, relocate), state).offline())
        except UsageError:  # no valid configuration then, so all is new
            before = {}
    return {cell for cell, signature in _signatures(plan).items() if before.get(cell) != signature}


def _signatures(plan: Plan) -> dict[str, dict[object, object]]:
    """For each cell, the keys of its images and the settings of their checks."""
    cells: dict[str, dict[object, object]] = {}
    for job in plan.jobs.values():
        signature = cells.setdefault(job.cell.name, {})
        signature[job.name] = job.key
        for check in job.checks:
            settings = check.spec.model_dump(exclude={"files"})  # whose path differs between the two trees
            signature[job.name, check.is_benchmark, check.name] = check.definition, settings
    return cells
