"""Checks submodules and Git LFS files out as `git clone --recursive` does, but without their history."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection
from typing import TYPE_CHECKING

from nightly.resolve import upstream
from nightly.support.errors import NightlyError, TransientError

if TYPE_CHECKING:
    from nightly.resolve.git import Git

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_FILTER = ["filter.lfs.process=git-lfs filter-process", "filter.lfs.clean=git-lfs clean -- %f"]


def paths(git: Git) -> list[str]:
    """The submodules that a recursive clone fetches: all in `.gitmodules` but those marked `update = none`."""
    if not (git.folder / ".gitmodules").is_file():
        return []
    rows = (row.partition("\n") for row in git.config(file=".gitmodules", list=True, z=True).split("\0"))
    settings = {key: value for key, _, value in rows}
    wanted = {
        value.rstrip("/")
        for key, value in settings.items()
        if key.endswith(".path") and settings.get(key.removesuffix("path") + "update") != "none"
    }
    entries = (row.partition("\t") for row in git.ls_files(stage=True, z=True).split("\0"))
    return [path for head, _, path in entries if head.startswith("160000") and path in wanted]


def update(git: Git, only: Collection[str] | None = None, discard_changes: bool = True) -> list[Git]:
    """Brings the submodules, and theirs in turn, to the commits that the index names. Gives them all."""
    chosen = [path for path in paths(git) if only is None or path in only]
    if not chosen:
        return []
    git.submodule("sync", "--quiet")
    options = ["--quiet", "--init", "--checkout", "--jobs=8", *(["--force"] if discard_changes else [])]
    literal = [f":(literal){path}" for path in chosen]
    try:
        git.submodule("update", *options, "--depth=1", "--", *literal)
    except TransientError:
        raise
    except NightlyError:
        for path, pattern in zip(chosen, literal, strict=True):
            _update_one(git, path, [*options, "--", pattern])
    found = []
    for module in map(git.below, chosen):
        if discard_changes:
            module.clean("-ffdxq")
        found += [module, *update(module, discard_changes=discard_changes)]
    return found


def _update_one(git: Git, path: str, arguments: list[str]) -> None:
    """Some servers give a commit behind a branch's tip only with its history, and some never give less."""
    with contextlib.suppress(NightlyError):
        git.submodule("update", "--depth=1", *arguments)
        return
    try:
        if (git.folder / path / ".git").exists():
            refs = ("+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
            upstream.fetch_history(git.below(path), *refs)
        git.submodule("update", "--no-recommend-shallow", *arguments)
    except TransientError:
        raise
    except NightlyError as error:
        raise NightlyError(f"its submodule {path}: {str(error).replace(git.url + ' does', 'it does')}") from None


def fetch_large_files(git: Git) -> None:
    """Replaces Git LFS pointers with their files, also where nobody has run `git lfs install`."""
    if os.environ.get("GIT_LFS_SKIP_SMUDGE", "").lower() in ("1", "true", "yes", "on"):
        return
    for path in filter(None, git.ls_files(":(attr:filter=lfs)", z=True).split("\0")):
        file = git.folder / path
        if file.is_symlink() or not file.is_file() or file.stat().st_size > 1024:
            continue
        if file.read_bytes().startswith(_LFS_POINTER):
            if not shutil.which("git-lfs"):
                raise NightlyError(
                    f"{path} is stored with Git LFS, and git-lfs is not on PATH; install it, or set "
                    "GIT_LFS_SKIP_SMUDGE=1 if the build needs none of the LFS files"
                )
            try:
                git(c=_LFS_FILTER).lfs("pull", "origin")
            except NightlyError as error:
                raise NightlyError(f"Git LFS cannot fetch its files, such as {path}: {error}") from None
            return
