"""Locks one source: finds its commit or sdist, tries its patches, and reads its version and the pins in it."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nightly.config.lock import VERSION, LockedPatch, LockedSource
from nightly.config.model import Source
from nightly.resolve import patches, upstream
from nightly.resolve.downloads import Downloads
from nightly.resolve.git import Git
from nightly.support.errors import NightlyError
from nightly.support.secrets import without_credentials

TIMEOUT = 300


class Resolved(NamedTuple):
    """A locked source, what the user should know, and the pin files that were read from it."""

    locked: LockedSource
    warnings: list[str]
    pins: dict[str, str | NightlyError]  # each file's text, or why it cannot be had, which fails only its follower


def resolve_git(
    source: Source, ref: str | LockedSource | None, pins: Sequence[str], carried: Sequence[LockedPatch] | None
) -> Resolved:
    """Locks the source at a ref, or at what another lock had. None stands for the default branch.

    `carried` are patches that are locked already, to be tried in place of those in the configuration.
    """
    assert source.git
    name = ref.commit if isinstance(ref, LockedSource) else ref or "HEAD"
    found = upstream.in_clone(source.git, lambda git: _resolve_in_clone(git, source, name, pins, carried), TIMEOUT)
    if isinstance(ref, LockedSource) and source.keep_git:
        found.locked.tag = ref.tag
    return found


def _resolve_in_clone(
    git: Git, source: Source, ref: str, pins: Sequence[str], carried: Sequence[LockedPatch] | None
) -> Resolved:
    is_patched = bool(source.patches if carried is None else carried)
    commit, tag = upstream.fetch(git, ref, for_files=bool(is_patched or source.version_file or pins))
    locked = LockedSource(git=without_credentials(source.git or ""), commit=commit, keep_git=source.keep_git)
    locked.tag = tag if source.keep_git else None
    found = Resolved(locked, [], {})
    if is_patched:
        wanted = carried or [patches.lock(git, patch, commit) for patch in source.patches]
        tried = _try_patches(git, locked, wanted)
        locked.patches = tuple(tried.patches)
        found.warnings.extend(tried.warnings)
    # Read from the patched files, so that reverting the move of a pin also moves the pinned source back.
    tree = "HEAD" if is_patched else commit
    for path in pins:
        try:
            found.pins[path] = upstream.read_file(git, tree, path, locked.short)
        except upstream.UnusableFile as error:
            found.pins[path] = error
    if source.version_file:
        locked.version = version = upstream.read_file(git, tree, source.version_file, locked.short)
        if not VERSION.fullmatch(version):
            where = f"{source.version_file} at {locked.short}"
            raise NightlyError(f"{where} holds {version[:60]!r}, which is not one word like 1.2.0a0")
    return found


def _try_patches(git: Git, locked: LockedSource, wanted: Sequence[LockedPatch]) -> patches.Tried:
    """Checks out only the files and submodules that the patches touch, which takes seconds however large the source."""
    touched = patches.touched_paths(git, wanted)
    every_module = upstream.submodule_paths(git.ls_tree(locked.commit, r=True, z=True))
    modules = [module for module in every_module if any(path.startswith(f"{module}/") for path in touched)]
    patterns = ["/" + re.sub(r"([\\*?\[ ])", r"\\\1", path) + "\n" for path in (".gitmodules", *touched, *modules)]
    (git.folder / ".git/info").mkdir(exist_ok=True)
    (git.folder / ".git/info/sparse-checkout").write_text("".join(patterns), errors="surrogateescape")
    git.config("core.sparseCheckout", "true")
    git.config("core.sparseCheckoutCone", "false")
    git.update_environment(GIT_LFS_SKIP_SMUDGE="1")
    git.checkout(locked.commit, quiet=True, detach=True)
    upstream.update_submodules(git, modules)
    return patches.apply(git, locked, wanted, modules)


def resolve_sdist(
    source: Source, ref: str | LockedSource | None, carried: Sequence[LockedPatch] | None, downloads: Downloads
) -> Resolved:
    """Locks an sdist in the same way. `ref` is a version or a range."""
    from nightly.resolve import index  # its libraries are slow to import

    locked, warnings = (
        (ref.model_copy(), []) if isinstance(ref, LockedSource) else index.resolve(source, ref, downloads)
    )
    if carried is None:
        carried = [patches.lock_file(patch.file or "") for patch in source.patches]
    tried = patches.Tried([], [])
    if carried:
        with tempfile.TemporaryDirectory(prefix="nightly-") as folder:
            index.download(source, locked, Path(folder), downloads)
            tried = patches.apply_to_sdist(Path(folder), locked, carried)
    locked.patches = tuple(tried.patches)
    return Resolved(locked, warnings + tried.warnings, {})
