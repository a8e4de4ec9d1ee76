"""Locks a source's patches, and applies them: files with `git apply`, picks and reverts with git's own merge."""

import base64
import contextlib
import hashlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nightly.config.lock import LockedPatch, LockedSource
from nightly.config.model import Patch
from nightly.config.yamlfile import decode
from nightly.resolve import diffs, upstream
from nightly.resolve.git import Git, GitFailed
from nightly.support.errors import NightlyError

MAX_FILE = 4 << 20
_TAKEN = "upstream has taken the patch {}, so it is passed over and can go"
_FAILED_FILE = re.compile(r"error: ((?:(?!error:).)+?): (?:patch does not apply|No such file|already exists)")
# A fixed author and time, so that the same patches make the same commits.
_AUTHOR = {"NAME": "nightly", "EMAIL": "nightly@localhost", "DATE": "2000-01-01T00:00:00Z"}
_IDENTITY = {f"GIT_{role}_{field}": value for role in ("AUTHOR", "COMMITTER") for field, value in _AUTHOR.items()}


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
    if problem := diffs.what_git_would_misread(diff):
        raise NightlyError(f"the patch {path} {problem}")
    content = base64.b64encode(diff).decode()
    return LockedPatch(kind="file", name=Path(path).name, id=hashlib.sha256(diff).hexdigest(), content=content)


def lock(git: Git, patch: Patch, commit: str) -> LockedPatch:
    """Fixes what a patch of the source at `commit` stands for tonight."""
    if patch.file:
        return lock_file(patch.file)
    name = patch.pick or patch.revert or ""
    try:
        tip = upstream.fetch(git, name, for_files=False).commit
    except upstream.NoSuchRef as error:
        raise NightlyError(f"cannot {'pick' if patch.pick else 'revert'} {name}: {error}") from None
    picks_a_ref = patch.pick and not tip.startswith(name.lower())
    base = _fork_point(git, tip, commit) if picks_a_ref else None
    base = base or _first_parent(git, tip)
    if not base:
        raise NightlyError(f"{name} is the first commit of {git.url}, so it cannot be picked or reverted")
    return LockedPatch(kind="pick" if patch.pick else "revert", name=name, id=tip, base=base)


def _first_parent(git: Git, commit: str) -> str | None:
    found = re.search("^parent (.*)", git.cat_file("commit", commit).partition("\n\n")[0], re.MULTILINE)
    return found[1] if found else None


def _fork_point(git: Git, tip: str, commit: str) -> str | None:
    """Where a ref left the source's branch or the default one, whichever is later.

    So a pull request against the default branch brings only its own commits to a release.
    """
    branches = [commit]
    with contextlib.suppress(upstream.NoSuchRef):
        branches.append(upstream.fetch(git, "HEAD", for_files=False).commit)
    upstream.fetch_history(git, tip, *branches)
    before = list(filter(None, (_before_merge(git, tip, branch) for branch in branches)))
    if not before:
        return None
    try:
        base = str(git.merge_base(tip, *before))
    except GitFailed:
        raise NightlyError(f"the pick {tip[:7]} has no history in common with {commit[:7]}") from None
    is_on_default_branch = len(before) < len(branches) and not _contains(git, commit, tip)
    if is_on_default_branch and base != _first_parent(git, tip):
        raise NightlyError(
            f"the pick {tip[:7]} is on the default branch now, so nothing tells its commits from those before them; "
            "pick each by its id"
        )
    return base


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
    for patch in patches:
        if patch.kind != "file":
            continue
        try:
            with _on_disk(patch.diff) as file:
                rows = "".join(git.apply(file, numstat=True, z=True, reverse=back) for back in (False, True))
        except GitFailed as error:
            raise NightlyError(f"{patch} is not a patch as `git diff` writes one ({error})") from None
        paths.update(row.split("\t", 2)[2] for row in rows.split("\0") if row)
    return paths


@contextlib.contextmanager
def _on_disk(diff: bytes) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(prefix="nightly-", suffix=".patch") as file:
        file.write(diff)
        file.flush()
        yield file.name


class Tried(NamedTuple):
    """The patches, each marked with whether it was needed, and what the user should know about them."""

    patches: list[LockedPatch]
    warnings: list[str]


def apply(git: Git, source: LockedSource, wanted: Sequence[LockedPatch], modules: Sequence[str] | None = None) -> Tried:
    """Applies patches in order to the source's files in git's folder. HEAD ends on a commit of the result.

    `modules` are the submodules that are checked out, or None for all.
    """
    tried = Tried([], [])
    for patch in wanted:
        patch = patch.model_copy()
        if patch.kind == "file":
            patch.applied, warning = _apply_file(git, source, patch)
        else:
            patch.applied, warning = _merge(git, source, patch)
            upstream.update_submodules(git, modules, discard_changes=False)
        if patch.applied and source.git:
            if patch.kind == "file":
                git.add(all=True, force=True)
            git.update_ref("HEAD", _commit(git, git.write_tree(), "HEAD"), no_deref=True)
        tried.patches.append(patch)
        if warning:
            tried.warnings.append(warning)
    return tried


def apply_to_sdist(folder: Path, source: LockedSource, wanted: Sequence[LockedPatch]) -> Tried:
    """Applies patch files to an unpacked sdist."""
    git = Git(folder)
    git.update_environment(GIT_DIR="/nonexistent")  # neither a repository round the folder nor one in it counts
    touched_paths(git, wanted)  # refuses a file that is no patch
    return apply(git, source, wanted)


def _conflict(source: LockedSource, patch: LockedPatch, files: str) -> NightlyError:
    return NightlyError(f"at {source.label}, the patch {patch} conflicts in {files}; refresh the patch, or remove it")


def _apply_file(git: Git, source: LockedSource, patch: LockedPatch) -> tuple[bool, str]:
    """Gives whether the patch was needed, and any warning. Of several commits in one file, upstream may have some."""
    commits = diffs.commits_in(diffs.with_line_ends_of(git.folder, patch.diff))
    # The later ones of those that it has may change the lines of the earlier, so they are looked for together.
    taken = next((count for count in range(len(commits), 0, -1) if _is_taken(git, b"".join(commits[:count]))), 0)
    if taken == len(commits):
        return False, _TAKEN.format(patch)
    warning = ""
    for number, diff in enumerate(commits[taken:]):
        if number and _is_taken(git, diff):
            taken += 1
        elif _apply_diff(git, source, patch, diff):
            warning = f"the lines round the patch {patch} have changed; refresh it"
    return True, warning or (f"upstream has taken {taken} of the commits in the patch {patch}" if taken else "")


def _is_taken(git: Git, diff: bytes) -> bool:
    """Whether the source has the change. A line or two that stand elsewhere in the file do not show that."""
    with _on_disk(diff) as file:
        backwards = _fit(git, file, ["--reverse"])
        if not backwards and diffs.has_usual_context(diff) and diffs.adds_everywhere(diff):
            backwards = _fit(git, file, ["--reverse", "--unidiff-zero"])  # what was a file's edge need not be now
            return bool(backwards) and not _fit(git, file, [])
        if not backwards or (backwards[0] and not diffs.has_usual_context(diff)):
            return False
        forwards = _fit(git, file, [])
        return not forwards or backwards < forwards


def _apply_diff(git: Git, source: LockedSource, patch: LockedPatch, diff: bytes) -> bool:
    """Like `patch`, this makes do with less context, and says whether it had to."""
    with _on_disk(diff) as file:
        try:
            git.apply(file)
            return False
        except GitFailed as error:
            failure = str(error)
        forwards, backwards = _fit(git, file, ["-C1"]), _fit(git, file, ["-C1", "--reverse"])
        if forwards and not (backwards and backwards < forwards):
            git.apply("-C1", file)
            return True
    files = ", ".join(dict.fromkeys(_FAILED_FILE.findall(failure)))
    raise _conflict(source, patch, files or f"some file ({failure})")


def _fit(git: Git, file: str, options: list[str]) -> tuple[int, int] | None:
    """Ranks a patch that fits in both directions: by how far its hunks moved, then by how little it had to find."""
    try:
        git.apply(*options, file, check=True)  # without --verbose, whose errors would quote the source
    except GitFailed:
        return None
    _, counts, said = git.apply(*options, file, check=True, verbose=True, numstat=True, with_extended_output=True)
    moved = sum(map(int, re.findall(r"\(offset -?(\d+) line", said)))
    return moved, -sum(map(int, re.findall(r"^\d+\t(\d+)", counts, re.MULTILINE)))


def _merge(git: Git, source: LockedSource, patch: LockedPatch) -> tuple[bool, str]:
    """Takes a pick's commits as one change, so that it is also recognised after upstream has squashed them."""
    conflicts = _cherry_pick(git, patch)
    if not conflicts and git.write_tree() != git.rev_parse("HEAD^{tree}"):
        return True, ""
    # Only the history tells a real conflict from a patch that is no longer needed.
    if patch.kind == "revert" and not _is_in_history(git, source, patch):
        return False, f"the commit {patch.name} is not in its history, so there is nothing to revert"
    if not conflicts or (patch.kind == "pick" and _is_in_history(git, source, patch)):
        return False, _TAKEN.format(patch)
    raise _conflict(source, patch, conflicts)


def _cherry_pick(git: Git, patch: LockedPatch) -> str:
    """Stages a pick or a revert. If it conflicts, nothing is changed, and the files are named."""
    base = str(patch.base)
    upstream.fetch(git, patch.id)
    upstream.fetch(git, base)
    before, after = (base, patch.id) if patch.kind == "pick" else (patch.id, base)
    try:
        git.cherry_pick(_commit(git, f"{after}^{{tree}}", before), no_commit=True, env=_IDENTITY)
    except GitFailed:
        conflicts: str = git.diff(name_only=True, diff_filter="U", z=True).strip("\0").replace("\0", ", ")
        if not conflicts:
            raise
        git.reset(hard=True, quiet=True)
        return conflicts
    return ""


def _is_in_history(git: Git, source: LockedSource, patch: LockedPatch) -> bool:
    upstream.fetch_history(git, source.commit)
    return _contains(git, source.commit, patch.id)


def _commit(git: Git, tree: str, parent: str) -> str:
    return str(git.commit_tree(tree, "-p", parent, "-m", "patch", no_gpg_sign=True, env=_IDENTITY))
