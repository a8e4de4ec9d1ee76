"""Reads an upstream's commits and small files, fetching as little as its server allows."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from nightly.config.yamlfile import decode
from nightly.support.errors import NightlyError, TransientError

if TYPE_CHECKING:
    from nightly.resolve.git import Git

R = TypeVar("R")

MAX_FILE = 4096
COMMITS_ONLY = "tree:0"
# No files but those as short as a version or a pin, which saves connecting again for them.
TINY_FILES = "blob:limit=80"
COMMIT_ID = re.compile(r"[0-9a-fA-F]{4,64}")
_WHOLE_HISTORY = 2**31 - 1  # as --unshallow, but also allowed in a repository that is not shallow
_DEFAULT_BRANCH = ("+HEAD:refs/all/default",)
_BRANCHES_AND_TAGS = ("+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*")
_NOT_GIVEN = re.compile(r"not our ref|find remote ref|unadvertised object")


class Commit(NamedTuple):
    """A commit's full id, and the first line of its message."""

    id: str
    subject: str


class Fetched(NamedTuple):
    """What a ref turned out to name."""

    commit: str
    tag: str | None = None  # if the ref is a tag
    warning: str = ""


class NoSuchRef(NightlyError):
    """The upstream answered, and has nothing of that name."""


def create(folder: Path, url: str, sha256: bool = False, timeout: float = 3600) -> Git:
    """Makes an empty repository whose `origin` is the upstream. One that is there already is kept."""
    from nightly.resolve.git import Git

    folder.mkdir(parents=True, exist_ok=True)
    is_folder = url.startswith("/") and not Path(url).is_file()
    git = Git(folder, Path(url).as_uri() if is_folder else url, timeout)  # a plain path ignores --depth
    # Whatever happens to this folder, git must never act on the user's repository round it.
    git.update_environment(GIT_CEILING_DIRECTORIES=str(folder.parent))
    git.init("--template=", quiet=True, object_format="sha256" if sha256 else "sha1")
    git.config("remote.origin.url", git.url)
    return git


@contextlib.contextmanager
def clone(url: str, sha256: bool = False, timeout: float = 3600) -> Iterator[Git]:
    """Yields an empty repository for the upstream, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="nightly-", ignore_cleanup_errors=True) as folder:
        yield create(Path(folder), url, sha256, timeout)


def in_clone(url: str, work: Callable[[Git, bool], R], timeout: float = 3600) -> R:
    """Does work in a temporary clone, and again if the server turns out to need another kind of clone.

    The work is told whether it may leave files out of a fetch, for git to get when they are read.
    """
    sha256, partial = False, True
    while True:
        try:
            with clone(url, sha256, timeout) as git:
                return work(git, partial)
        except TransientError:
            raise
        except NightlyError as error:
            if not sha256 and re.search("mismatched algorithms|object format|pack is corrupted", str(error)):
                sha256 = True
            elif partial and re.search("promisor remote|unadvertised object", str(error)):
                partial = False
            else:
                raise


def fetch(git: Git, ref: str, only: str | None = None) -> Fetched:
    """Fetches one commit, without its history if the server can do that. `only` is git's --filter.

    As in `git clone --branch`, a branch wins over a tag of the same name.
    """
    try:
        commit = _fetch_one(git, ref, only)
    except NoSuchRef:
        if not COMMIT_ID.fullmatch(ref):
            raise
        return Fetched(_find_in_history(git, ref, only and COMMITS_ONLY))
    described = (git.folder / ".git/FETCH_HEAD").read_text(errors="replace").split("\t")[2]
    tag = re.match("tag '(.*)' of ", described)
    if tag and tag[1] == ref:
        with contextlib.suppress(NoSuchRef):
            branch = _fetch_one(git, f"refs/heads/{ref}", only)
            return Fetched(branch, None, f"{ref} is both a branch and a tag; the branch is taken, not refs/tags/{ref}")
    return Fetched(commit, tag[1] if tag else None)


def _fetch_one(git: Git, ref: str, only: str | None) -> str:
    try:
        fetch_refs(git, ref, depth=1, filter=only)
    except TransientError:
        raise
    except NightlyError as error:
        if not _NOT_GIVEN.search(str(error)):
            raise
        if ref == "HEAD":
            raise NoSuchRef(f"{git.url} has no default branch; name one with `ref`") from None
        raise _no_such_ref(git, ref) from None
    return str(git.rev_parse("FETCH_HEAD^{commit}", verify=True))


def _no_such_ref(git: Git, ref: str) -> NoSuchRef:
    return NoSuchRef(f"{git.url} has no branch, tag or single commit {ref!r}")


def _find_in_history(git: Git, commit: str, only: str | None) -> str:
    """A server gives no commit by a short id, and an old one none that is not the tip of a ref."""
    found: list[str] = []
    for refs in (_DEFAULT_BRANCH, _BRANCHES_AND_TAGS):  # a large project has thousands of branches
        try:
            fetch_history(git, *refs, only=only)
        except NightlyError as error:
            if not _NOT_GIVEN.search(str(error)):
                raise
        if found := [other for other in git.rev_list(all=True).split() if other.startswith(commit.lower())]:
            break
    if len(found) != 1:
        raise _no_such_ref(git, commit)
    return str(found[0])


def fetch_refs(git: Git, *refs: str, **options: Any) -> None:
    """Runs `git fetch origin`. A server of plain files has no shallow fetch, so it gives the history too."""
    try:
        git.fetch("origin", *refs, quiet=True, no_tags=True, no_recurse_submodules=True, **options)
    except NightlyError as error:
        if not options or "does not support shallow" not in str(error):
            raise
        if options.get("filter"):  # which has made this a partial clone, and on such a server that never ends
            git.config("remote.origin.promisor", unset=True)
            git.config("remote.origin.partialclonefilter", unset=True)
        fetch_refs(git, *refs)


def fetch_history(git: Git, *refs: str, only: str | None = None) -> None:
    """Fetches these refs with all the commits before them."""
    fetch_refs(git, *refs, filter=only, depth=_WHOLE_HISTORY)


def fetch_history_of(git: Git, *commits: str, only: str | None = None) -> None:
    """Fetches the commits before these, also from a server that gives nothing by id."""
    try:
        fetch_history(git, *commits, only=only)
    except NightlyError as error:
        if "unadvertised object" not in str(error):
            raise
        fetch_history(git, *_BRANCHES_AND_TAGS, only=only)


def read_files(git: Git, tree: str, paths: Sequence[str], short: str) -> dict[str, str | NightlyError]:
    """Each file's text without the white space round it, or why it cannot be had. `short` names the commit."""
    normal = {path: str(PurePosixPath(path)) for path in paths}
    listed = git.ls_tree(tree, "--", *normal.values(), z=True) if paths else ""
    entries = {name: head.split() for head, _, name in (row.partition("\t") for row in listed.split("\0"))}
    blobs = {name: entry[2] for name, entry in entries.items() if entry and entry[0] in ("100644", "100755")}

    def read(path: str) -> str | NightlyError:
        where = f"{path} at {short}"
        if path not in blobs:
            return NightlyError(
                f"{where} is a link or folder, not a file" if path in entries else f"there is no {where}"
            )
        if int(git.cat_file(blobs[path], s=True)) > MAX_FILE:
            return NightlyError(f"{where} is over {MAX_FILE} bytes, too long for a version or a pin")
        try:
            return decode(git.cat_file("blob", blobs[path], stdout_as_string=False)).strip()
        except UnicodeDecodeError:
            return NightlyError(f"{where} is not text")

    return {path: read(normal[path]) for path in paths}


def commits_between(url: str, old: str, new: str) -> list[Commit]:
    """The first-parent commits after `old` up to `new`, oldest first."""
    with clone(url, sha256=len(new) == 64) as git:
        fetch_history_of(git, old, new, only=COMMITS_ONLY)
        log = git.log(f"{old}..{new}", first_parent=True, reverse=True, format="%H %s", stdout_as_string=False)
    rows = (row.partition(" ") for row in log.decode(errors="replace").split("\n") if row)
    return [Commit(commit, subject) for commit, _, subject in rows]
