"""Locks one source: finds its commit or sdist, tries its patches, and reads its version and the pins in it."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nightly.config.lock import VERSION, LockedPatch, LockedSource
from nightly.config.model import Source
from nightly.resolve import patches, submodules, upstream
from nightly.support.errors import NightlyError
from nightly.support.secrets import without_credentials

if TYPE_CHECKING:
    from nightly.resolve.git import Git

TIMEOUT = 300


class Resolved(NamedTuple):
    """A locked source, the pin files that were read from it, and what the user should know."""

    locked: LockedSource
    files: dict[str, str | NightlyError]
    warnings: list[str]

    def text(self, path: str) -> str:
        """The text of one of `files`, or else the reason why it could not be read is raised."""
        if isinstance(content := self.files[path], NightlyError):
            raise content
        return content


def resolve(
    source: Source, ref: str | LockedSource | None, pins: Sequence[str], carried: Sequence[LockedPatch] | None = None
) -> Resolved:
    """Locks the source at a ref or version, or at what another lock had. None stands for the newest.

    `carried` are patches that are locked already, to be tried in place of those in the configuration.
    """
    if not source.git:
        return _resolve_sdist(source, ref, carried)
    name = ref.commit if isinstance(ref, LockedSource) else ref or "HEAD"
    found = upstream.in_clone(
        source.git, lambda git, partial: _resolve_git(git, partial, source, name, pins, carried), TIMEOUT
    )
    if isinstance(ref, LockedSource) and source.keep_git:
        found.locked.tag = ref.tag
    return found


def _resolve_git(
    git: Git, partial: bool, source: Source, ref: str, pins: Sequence[str], carried: Sequence[LockedPatch] | None
) -> Resolved:
    paths = [source.version_file, *pins] if source.version_file else pins
    needs_files = paths or (source.patches if carried is None else carried)
    only = (upstream.TINY_FILES if needs_files else upstream.COMMITS_ONLY) if partial else None
    commit, tag, warning = upstream.fetch(git, ref, only)
    if carried is None:
        carried = [patches.lock(git, patch, commit, only and upstream.COMMITS_ONLY) for patch in source.patches]
    tried = _try_patches(git, commit, carried, only) if carried else patches.Tried((), [])
    # Read from the patched files, so that reverting the move of a pin also moves the pinned source back.
    files = upstream.read_files(git, "HEAD" if carried else commit, paths, commit[:7])
    locked = LockedSource(
        git=without_credentials(source.git or ""),
        commit=commit,
        patches=tried.patches,
        keep_git=source.keep_git,
        tag=tag if source.keep_git else None,
    )
    found = Resolved(locked, files, [*filter(None, [warning]), *tried.notes])
    if source.version_file:
        if not VERSION.fullmatch(version := found.text(source.version_file)):
            raise NightlyError(
                f"{source.version_file} at {commit[:7]} holds {version[:60]!r}, which is not one word like 1.2.0a0"
            )
        locked.version = version
    return found


def _try_patches(git: Git, commit: str, wanted: Sequence[LockedPatch], only: str | None) -> patches.Tried:
    """Checks out only the files and submodules that the patches touch, which takes seconds however large the source."""
    touched = patches.touched_paths(git, wanted)
    entries = (row.partition("\t") for row in git.ls_tree(commit, r=True, z=True).split("\0"))
    links = [path for head, _, path in entries if head.startswith("160000")]
    modules = [link for link in links if any(path.startswith(f"{link}/") for path in touched)]
    patterns = "".join(
        "/" + re.sub(r"([\\*?\[ ])", r"\\\1", path) + "\n" for path in (".gitmodules", *touched, *modules)
    )
    (git.folder / ".git/info").mkdir(exist_ok=True)
    (git.folder / ".git/info/sparse-checkout").write_text(patterns, errors="surrogateescape")
    git.config("core.sparseCheckout", "true")
    git.config("core.sparseCheckoutCone", "false")
    git.update_environment(GIT_LFS_SKIP_SMUDGE="1")
    git.checkout(commit, quiet=True, detach=True)
    submodules.update(git, modules)
    try:
        return patches.apply(git, wanted, commit, modules, only)
    except patches.Conflict as error:
        raise NightlyError(f"at {commit[:7]}, {error}; refresh the patch, or remove it") from None


def _resolve_sdist(source: Source, ref: str | LockedSource | None, carried: Sequence[LockedPatch] | None) -> Resolved:
    from nightly.resolve import index  # its libraries are slow to import

    locked, warnings = (ref, []) if isinstance(ref, LockedSource) else index.resolve(source, ref)
    if carried is None:
        carried = [patches.lock_file(patch.file or "") for patch in source.patches]
    tried = patches.Tried((), [])
    if carried:
        with tempfile.TemporaryDirectory(prefix="nightly-") as folder:
            index.download(source, locked, Path(folder))
            try:
                tried = patch_sdist(Path(folder), carried)
            except patches.Conflict as error:
                raise NightlyError(f"at {locked.label}, {error}; refresh the patch, or remove it") from None
    return Resolved(locked.model_copy(update={"patches": tried.patches}), {}, warnings + tried.notes)


def patch_sdist(folder: Path, wanted: Sequence[LockedPatch]) -> patches.Tried:
    """Applies patch files to an unpacked sdist."""
    from nightly.resolve.git import Git

    git = Git(folder)
    git.update_environment(GIT_DIR="/nonexistent")  # neither a repository round the folder nor one in it counts
    patches.touched_paths(git, wanted)  # refuses a file that is no patch
    return patches.apply(git, wanted, None, ())
