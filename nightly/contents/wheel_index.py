"""Lays wheels out as a simple package index (PEP 503), which any web server can serve and pip can read."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from pypi_simple import RepositoryPage

from nightly.config.lock import file_name
from nightly.contents.export import ExportedFile, export, output_folder
from nightly.contents.layers import Layer
from nightly.registry.repository import digest_of
from nightly.support.errors import UsageError, logger
from nightly.support.files import write_atomic
from nightly.support.state import State

_PAGE = "index.html"


@dataclass(frozen=True)
class _Listed:
    """A wheel on its project's page."""

    name: str
    sha256: str
    night: str  # the newest that it was exported from; empty for a file that somebody else put there

    @property
    def but_for_commit(self) -> tuple[object, ...]:
        """Equal for the wheels that differ only in the commit that ends their version."""
        _, version, _, tags = parse_wheel_filename(self.name)
        return re.sub(r"[+.]git[0-9a-f]+$", "", str(version)), tags


def add_to_index(layers: Sequence[Layer], path: str, night: str, index: Path, state: State) -> list[ExportedFile]:
    """Adds the wheels that an image has below a path, and gives those that are new. No wheel is ever replaced."""
    import filelock

    with output_folder(index) as scratch:
        copies = [scratch / file.path for file in export(layers, path, scratch, state)]
        wheels = [file for file in copies if not file.is_symlink() and _project_of(file)]
        if not wheels:
            raise UsageError(f"the image has no wheel in {path}; name another folder with --path")
        with filelock.FileLock(index / ".lock"):  # each cell's job may add its own
            added = [_add(wheel, night, index / str(_project_of(wheel))) for wheel in wheels]
            projects = sorted(page.parent.name for page in index.glob(f"*/{_PAGE}"))
            _write_page(index, (f'<a href="{quote(name)}/">{html.escape(name)}</a>' for name in projects))
    return [ExportedFile(str(file.relative_to(index)), file.stat().st_size) for file in added if file]


def _project_of(file: Path) -> str | None:
    try:
        return parse_wheel_filename(file.name)[0]
    except InvalidWheelFilename as error:
        if file.suffix == ".whl":
            logger.warning(f"pip would not read {file.name}, so it is left out: {error}")
        return None


def _add(wheel: Path, night: str, folder: Path) -> Path | None:
    """Gives the wheel's place, or None if the index had it."""
    folder.mkdir(exist_ok=True)
    listed, sha256 = _listed_in(folder), _hash(wheel)
    if known := next((entry for entry in listed.values() if entry.sha256 == sha256), None):
        name, night, added = known.name, max(night, known.night), None
    else:
        name = _free_name(wheel.name, night, folder)
        added = wheel.rename(folder / name)
    listed[name] = _Listed(name, sha256, night)
    _write_page(folder, (_link(listed[name], listed.values()) for name in sorted(listed)))
    return added


def _listed_in(folder: Path) -> dict[str, _Listed]:
    """Every wheel in a project's folder. The page saves reading those that it lists."""
    page = folder / _PAGE
    links = RepositoryPage.from_html(page.read_bytes()).links if page.exists() else []
    by_name = {file_name(link.url): link for link in links}
    if elsewhere := [link.url for link in links if not _is_own_wheel(link.url)]:
        raise UsageError(f"{page} links to {elsewhere[0]}, which a new page would lose; choose another -o")
    listed = {}
    for file in filter(_project_of, folder.glob("*.whl")):
        link = by_name.get(file.name)
        stated = re.fullmatch("sha256=([0-9a-f]{64})", urlsplit(link.url).fragment) if link else None
        night = str(link.attrs.get("data-night", "")) if link else ""
        listed[file.name] = _Listed(file.name, stated[1] if stated else _hash(file), night)
    return listed


def _is_own_wheel(link: str) -> bool:
    """Whether a link is to a wheel beside its page."""
    path = urlsplit(link).path.removeprefix("./")
    return path.endswith(".whl") and "/" not in path


def _free_name(name: str, night: str, folder: Path) -> str:
    """Somebody may have pinned a file's hash. So another build of its version gets a build tag, which pip prefers."""
    parts, count = name.split("-"), 0
    while (folder / name).exists():
        count += 1
        name = "-".join([*parts[:2], f"{night}{count:02}", *parts[-3:]])
    return name


def _link(wheel: _Listed, others: Iterable[_Listed]) -> str:
    # pip would take the commit that sorts last for the newest. It gives a yanked one only to who asks for it.
    is_superseded = any(other.night > wheel.night and other.but_for_commit == wheel.but_for_commit for other in others)
    yanked = ' data-yanked="a later night has a newer build"' if wheel.night and is_superseded else ""
    address = f"{quote(wheel.name)}#sha256={wheel.sha256}"
    return f'<a href="{address}" data-night="{html.escape(wheel.night)}"{yanked}>{html.escape(wheel.name)}</a>'


def _write_page(folder: Path, links: Iterable[str]) -> None:
    rows = "".join(f"{link}<br>\n" for link in links)
    write_atomic(
        folder / _PAGE, f"<!DOCTYPE html>\n<html><head><title>Wheels</title></head><body>\n{rows}</body></html>\n"
    )


def _hash(file: Path) -> str:
    return digest_of(file).removeprefix("sha256:")
