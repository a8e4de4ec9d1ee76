"""Locks a source's patches, and applies them: files with `git apply`, picks and reverts with git's own merge."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nightly.config.lock import LockedPatch
from nightly.config.model import Patch
from nightly.config.yamlfile import decode
from nightly.resolve import submodules, upstream
from nightly.support.errors import NightlyError, TransientError

if TYPE_CHECKING:
    from nightly.resolve.git import Git

MAX_FILE = 4 << 20
_FAILED_FILE = re.compile(r"error: ((?:(?!error:).)+?): (?:patch does not apply|No such file|already exists)")
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "nightly"), ("EMAIL", "nightly@localhost"), ("DATE", "2000-01-01T00:00:00Z"))
}


class Conflict(NightlyError):
    """A patch does not fit the source."""


class Tried(NamedTuple):
    """The patches, each marked with whether it was needed, and what the user should know about them."""

    patches: tuple[LockedPatch, ...]
    notes: list[str]


def lock_file(path: str) -> LockedPatch:
    """Reads a patch file. One that an editor or a shell saved with CRLF, a BOM or UTF-16 is read as git wrote it."""
    try:
        with open(path, "rb") as file:
            diff = file.read(MAX_FILE + 1)
    except OSError as error:
        raise NightlyError(f"cannot read the patch {path}: {error.strerror}") from None
    if len(diff) > MAX_FILE:
        raise NightlyError(f"the patch {path} is over {MAX_FILE >> 20} MiB; push it to a branch, and `pick` that")
    with contextlib.suppress(UnicodeError):  # a patch of Latin-1 sources stays as it is
        diff = decode(diff).encode()
    if diff.count(b"\r\n") == diff.count(b"\n"):  # even in a patch of CRLF files, git ends the headers with LF
        diff = diff.replace(b"\r\n", b"\n")
    diff = diff.removesuffix(b"\n") + b"\n"
    content = base64.b64encode(diff).decode()
    return LockedPatch(kind="file", name=Path(path).name, id=hashlib.sha256(diff).hexdigest(), content=content)


def lock(git: Git, patch: Patch, commit: str, only: str | None) -> LockedPatch:
    """Fixes what a patch of the source at `commit` stands for tonight. `only` is the filter for fetching history."""
    if patch.file:
        return lock_file(patch.file)
    name = patch.pick or patch.revert or ""
    try:
        tip = upstream.fetch(git, name, only).commit
    except upstream.NoSuchRef as error:
        raise NightlyError(f"cannot {'pick' if patch.pick else 'revert'} {name}: {error}") from None
    base = None
    if patch.pick and not tip.startswith(name.lower()):
        base = _fork_point(git, tip, commit, only)
    if not (base := base or _first_parent(git, tip)):
        raise NightlyError(f"{name} is the first commit of {git.url}, so it cannot be picked or reverted")
    return LockedPatch(kind="pick" if patch.pick else "revert", name=name, id=tip, base=base)


def _first_parent(git: Git, commit: str) -> str | None:
    found = re.search("^parent (.*)", git.cat_file("commit", commit).partition("\n\n")[0], re.MULTILINE)
    return found[1] if found else None


def _fork_point(git: Git, tip: str, commit: str, only: str | None) -> str | None:
    """Where a ref left the source's branch or the default one, whichever is later.

    So a pull request against the default branch brings only its own commits to a release.
    """
    branches = [commit]
    with contextlib.suppress(upstream.NoSuchRef):
        branches.append(upstream.fetch(git, "HEAD", only).commit)
    upstream.fetch_history_of(git, tip, *branches, only=only)
    before = [found for branch in branches if (found := _before_merge(git, tip, branch))]
    try:
        return str(git.merge_base(tip, *before)) if before else None
    except NightlyError:
        raise NightlyError(f"the pick {tip[:7]} has no history in common with {commit[:7]}") from None


def _before_merge(git: Git, tip: str, branch: str) -> str | None:
    """The branch as it was before `tip` was merged into it. None if `tip` is one of the branch's own commits."""
    if not _contains(git, branch, tip):
        return branch
    descendants = set(git.rev_list(f"{tip}..{branch}", ancestry_path=True).split())
    since = [other for other in git.rev_list(f"{tip}..{branch}", first_parent=True).split() if other in descendants]
    parent = _first_parent(git, since[-1]) if since else tip
    return None if parent == tip else parent


def _contains(git: Git, commit: str, ancestor: str) -> bool:
    return not git.rev_list(f"{commit}..{ancestor}", max_count=1)


def touched_paths(git: Git, patches: Sequence[LockedPatch]) -> set[str]:
    """The paths that the patch files read or write."""
    paths: set[str] = set()
    for patch in (patch for patch in patches if patch.kind == "file"):
        try:
            with _on_disk(patch) as file:
                rows = "".join(git.apply(file, numstat=True, z=True, reverse=back) for back in (False, True))
        except NightlyError as error:
            raise NightlyError(f"{patch} is not a patch as `git diff` writes one ({error})") from None
        paths.update(row.split("\t", 2)[2] for row in rows.split("\0") if row)
    return paths


@contextlib.contextmanager
def _on_disk(patch: LockedPatch) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(prefix="nightly-", suffix=".patch") as file:
        file.write(patch.diff)
        file.flush()
        yield file.name


def apply(
    git: Git, patches: Sequence[LockedPatch], commit: str | None, modules: Sequence[str] | None, only: str | None = None
) -> Tried:
    """Applies the patches in order to the files in git's folder, which is a checkout of `commit` or else an sdist.

    `modules` are the submodules that are checked out, or None for all. HEAD ends on a commit of the result.
    """
    tried, notes = [], []
    for patch in patches:
        if patch.kind == "file":
            applied, note = _apply_file(git, patch)
        else:
            applied, note = _merge(git, patch, commit or "", only)
            submodules.update(git, modules, discard_changes=False)
        if commit and applied:
            if patch.kind == "file":
                git.add(all=True, force=True)
            git.update_ref("HEAD", _commit(git, git.write_tree(), "HEAD"), no_deref=True)
        tried.append(patch.model_copy(update={"applied": applied}))
        notes += [note] if note else []
    return Tried(tuple(tried), notes)


class _Outcome(NamedTuple):
    applied: bool
    note: str = ""


def _taken(patch: LockedPatch) -> _Outcome:
    return _Outcome(False, f"upstream has taken the patch {patch}, so it is passed over and can go")


def _apply_file(git: Git, patch: LockedPatch) -> _Outcome:
    """A patch that applies backwards is in the source already. Like `patch`, this makes do with less context."""
    with _on_disk(patch) as file:
        failure = ""
        for context in ([], ["-C1"]):
            fits: dict[bool, tuple[int, int]] = {}
            for backwards in (False, True):
                try:
                    fits[backwards] = _misfit(git, file, [*context, *(["--reverse"] if backwards else [])])
                except NightlyError as error:
                    failure = failure or str(error)
            if True in fits and (False not in fits or fits[True] < fits[False]):
                return _taken(patch)
            if fits:
                git.apply(*context, file)
                return _Outcome(True, f"the lines round the patch {patch} have changed; refresh it" if context else "")
    if "promisor remote" in failure:
        raise NightlyError(failure)
    files = _FAILED_FILE.findall(failure)
    raise Conflict(f"the patch {patch} conflicts in {', '.join(dict.fromkeys(files)) or f'some file ({failure})'}")


def _misfit(git: Git, file: str, options: list[str]) -> tuple[int, int]:
    """Ranks a patch that fits in both directions: by how far its hunks moved, then by how little it had to find."""
    git.apply(*options, file, check=True)  # without --verbose, whose errors would quote the source
    _, counts, said = git.apply(*options, file, check=True, verbose=True, numstat=True, with_extended_output=True)
    moved = sum(int(lines) for lines in re.findall(r"\(offset -?(\d+) line", said))
    return moved, -sum(int(removed) for removed in re.findall(r"^\d+\t(\d+)", counts, re.MULTILINE))


def _merge(git: Git, patch: LockedPatch, commit: str, only: str | None) -> _Outcome:
    """Takes a pick's commits as one change, so that it is also recognised after upstream has squashed them."""
    for needed in (patch.id, patch.base or ""):
        upstream.fetch(git, needed, only)
    before, after = (patch.base, patch.id) if patch.kind == "pick" else (patch.id, patch.base)
    conflicts = ""
    try:
        git.cherry_pick(_commit(git, f"{after}^{{tree}}", before or ""), no_commit=True, env=_IDENTITY)
    except TransientError:
        raise
    except NightlyError:
        if not (conflicts := git.diff(name_only=True, diff_filter="U", z=True).strip("\0").replace("\0", ", ")):
            raise
        git.reset(hard=True, quiet=True)
    if not conflicts and git.write_tree() != git.rev_parse("HEAD^{tree}"):
        return _Outcome(True)
    if not conflicts and patch.kind == "pick":
        return _taken(patch)
    upstream.fetch_history_of(git, commit, only=only and upstream.COMMITS_ONLY)
    in_history = _contains(git, commit, patch.id)
    if patch.kind == "revert" and not in_history:
        return _Outcome(False, f"the commit {patch.name} is not in its history, so there is nothing to revert")
    if not conflicts or (patch.kind == "pick" and in_history):
        return _taken(patch)
    raise Conflict(f"the patch {patch} conflicts in {conflicts}")


def _commit(git: Git, tree: str, parent: str) -> str:
    return str(git.commit_tree(tree, "-p", parent, "-m", "patch", no_gpg_sign=True, env=_IDENTITY))
