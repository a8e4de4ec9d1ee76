"""Gets an upstream's commits, files and submodules, fetching as little as its server allows."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from nightly.config.yamlfile import decode
from nightly.resolve.git import Git, GitFailed, NeedsAllFiles, NotGiven, NotShallow, OtherHash
from nightly.support.errors import NightlyError

R = TypeVar("R")

MAX_FILE = 4096
_COMMITS_ONLY = "tree:0"
# No files but those as short as a version or a pin, which saves connecting again for them.
_TINY_FILES = "blob:limit=80"
_WHOLE_HISTORY = 2**31 - 1  # as --unshallow, but also allowed in a repository that is not shallow
_DEFAULT_BRANCH = ("+HEAD:refs/all/default",)
_BRANCHES_AND_TAGS = ("+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_FILTER = ["filter.lfs.process=git-lfs filter-process", "filter.lfs.clean=git-lfs clean -- %f"]


class Commit(NamedTuple):
    """A commit's full id, and the first line of its message."""

    id: str
    subject: str


class Fetched(NamedTuple):
    """What a ref turned out to name."""

    commit: str
    tag: str | None = None  # if the ref is a tag


class NoSuchRef(NightlyError):
    """The upstream answered, and has nothing of that name."""


class UnusableFile(NightlyError):
    """The commit has no small text file at that path."""


def create(folder: Path, url: str, *, sha256: bool = False, timeout: float = 3600) -> Git:
    """Makes an empty repository whose `origin` is the upstream. One that is there already is kept."""
    folder.mkdir(parents=True, exist_ok=True)
    is_folder = url.startswith("/") and not Path(url).is_file()
    git = Git(folder, Path(url).as_uri() if is_folder else url, timeout)  # a plain path ignores --depth
    # Whatever happens to this folder, git must never act on the user's repository round it.
    git.update_environment(GIT_CEILING_DIRECTORIES=str(folder.parent))
    git.init("--template=", quiet=True, object_format="sha256" if sha256 else "sha1")
    git.config("remote.origin.url", git.url)
    if git.url.startswith("file:"):  # unless told, a folder sends every file where one commit's id is wanted
        git.config("remote.origin.uploadpack", "git -c uploadpack.allowFilter=true upload-pack")
    return git


@contextlib.contextmanager
def clone(url: str, *, sha256: bool = False, timeout: float = 3600) -> Iterator[Git]:
    """Yields an empty repository for the upstream, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="nightly-", ignore_cleanup_errors=True) as folder:
        yield create(Path(folder), url, sha256=sha256, timeout=timeout)


def in_clone(url: str, work: Callable[[Git], R], timeout: float) -> R:
    """Does work in a temporary partial clone, and again if the server turns out to need another kind of clone."""

    def with_hash(*, sha256: bool) -> R:
        with contextlib.suppress(NeedsAllFiles), clone(url, sha256=sha256, timeout=timeout) as git:
            git.partial = True
            return work(git)
        with clone(url, sha256=sha256, timeout=timeout) as git:
            return work(git)

    try:
        return with_hash(sha256=False)
    except OtherHash:
        return with_hash(sha256=True)


def fetch(git: Git, ref: str, *, for_files: bool = True) -> Fetched:
    """Fetches one commit, without its history if the server can do that. `for_files` says that some will be read."""
    objects = _TINY_FILES if for_files else _COMMITS_ONLY
    commit = _fetch_tip(git, ref, objects)
    if not commit:
        return Fetched(_find_in_history(git, ref))
    described = (git.folder / ".git/FETCH_HEAD").read_text(errors="replace").split("\t")[2]
    tag = re.match("tag '(.*)' of ", described)
    if not tag:
        return Fetched(commit)
    # Given a bare name, git takes the tag without a word, although the user may mean the branch.
    branch = _fetch_tip(git, f"refs/heads/{ref}", objects) if tag[1] == ref else None
    if branch and branch != commit:
        raise NightlyError(f"{ref} is both a tag and a branch; write refs/tags/{ref} or refs/heads/{ref}")
    return Fetched(commit, None if branch else tag[1])


def _fetch_tip(git: Git, ref: str, objects: str) -> str | None:
    """Gives None if the server gives nothing by that name."""
    try:
        _fetch_refs(git, ref, depth=1, objects=objects)
    except NotGiven:
        return None
    return str(git.rev_parse("FETCH_HEAD^{commit}", verify=True))


def _find_in_history(git: Git, ref: str) -> str:
    """A server gives no commit by a short id, and an old one none that is not the tip of a ref."""
    if ref == "HEAD":
        raise NoSuchRef(f"{git.url} has no default branch; name one with `ref`")
    found: list[str] = []
    if re.fullmatch(r"[0-9a-fA-F]{4,64}", ref):
        for refs in (_DEFAULT_BRANCH, _BRANCHES_AND_TAGS):  # a large project has thousands of branches
            with contextlib.suppress(NotGiven):
                _fetch_refs(git, *refs)
            found = [commit for commit in git.rev_list(all=True).split() if commit.startswith(ref.lower())]
            if found:
                break
    if len(found) != 1:
        raise NoSuchRef(f"{git.url} has no branch, tag or single commit {ref!r}")
    return found[0]


def _fetch_refs(git: Git, *refs: str, depth: int = _WHOLE_HISTORY, objects: str = _COMMITS_ONLY) -> None:
    """Runs `git fetch origin`. A server of plain files has no shallow fetch, so it gives the history too."""
    arguments = ["--quiet", "--no-tags", "--no-recurse-submodules", "origin", *refs]
    try:
        git.fetch(*arguments, depth=depth, filter=objects if git.partial else None)
    except NotShallow:
        if git.partial:  # the filter has made this a partial clone, and on such a server that never ends
            git.config("remote.origin.promisor", unset=True)
            git.config("remote.origin.partialclonefilter", unset=True)
        git.fetch(*arguments)


def fetch_history(git: Git, *commits: str) -> None:
    """Fetches the commits before these, also from a server that gives nothing by id."""
    try:
        _fetch_refs(git, *commits)
    except NotGiven as error:
        if "unadvertised object" not in str(error):
            raise
        _fetch_refs(git, *_BRANCHES_AND_TAGS)


def commits_between(url: str, old: str, new: str) -> list[Commit]:
    """The first-parent commits after `old` up to `new`, oldest first."""
    with clone(url, sha256=len(new) == 64) as git:
        git.partial = True
        fetch_history(git, old, new)
        log = git.log(f"{old}..{new}", first_parent=True, reverse=True, format="%H %s", stdout_as_string=False)
    rows = (row.partition(" ") for row in log.decode(errors="replace").split("\n") if row)
    return [Commit(commit, subject) for commit, _, subject in rows]


def read_file(git: Git, tree: str, path: str, short: str) -> str:
    """A small file's text, without the white space round it. `short` names the commit in an error."""
    path = str(PurePosixPath(path))
    where = f"{path} at {short}"
    entry, _, name = git.ls_tree(tree, "--", path, z=True).partition("\t")
    if name != f"{path}\0":
        raise UnusableFile(f"there is no {where}")
    mode, _, blob = entry.split()
    if mode not in ("100644", "100755"):
        raise UnusableFile(f"{where} is a link or folder, not a file")
    if int(git.cat_file(blob, s=True)) > MAX_FILE:
        raise UnusableFile(f"{where} is over {MAX_FILE} bytes, too long for a version or a pin")
    try:
        return decode(git.cat_file("blob", blob, stdout_as_string=False)).strip()
    except UnicodeDecodeError:
        raise UnusableFile(f"{where} is not text") from None


def submodule_paths(listing: str) -> list[str]:
    """The submodules in the output of `git ls-tree -z` or `git ls-files --stage -z`."""
    return [row.partition("\t")[2] for row in listing.split("\0") if row.startswith("160000")]


def update_submodules(git: Git, only: Collection[str] | None = None, *, discard_changes: bool = True) -> list[Git]:
    """Checks submodules out as `git clone --recursive` does, but without their history. Gives them all."""
    chosen = [path for path in _cloned_submodules(git) if only is None or path in only]
    if not chosen:
        return []
    git.submodule("sync", "--quiet")
    options = ["--quiet", "--init", "--checkout", "--jobs=8", *(["--force"] if discard_changes else [])]
    try:
        git.submodule("update", "--depth=1", *options, "--", *(f":(literal){path}" for path in chosen))
    except GitFailed:
        for path in chosen:
            _update_submodule(git, path, [*options, "--", f":(literal){path}"])
    found = []
    for module in map(git.below, chosen):
        if discard_changes:
            module.clean("-ffdxq")
        found += [module, *update_submodules(module, discard_changes=discard_changes)]
    return found


def _cloned_submodules(git: Git) -> list[str]:
    """Those that a recursive clone fetches: all in `.gitmodules` but those marked `update = none`."""
    if not (git.folder / ".gitmodules").is_file():
        return []
    rows = (row.partition("\n") for row in git.config(file=".gitmodules", list=True, z=True).split("\0"))
    settings = {key: value for key, _, value in rows}
    wanted = set()
    for key, value in settings.items():
        if key.endswith(".path") and settings.get(key.removesuffix("path") + "update") != "none":
            wanted.add(value.rstrip("/"))
    return [path for path in submodule_paths(git.ls_files(stage=True, z=True)) if path in wanted]


def _update_submodule(git: Git, path: str, arguments: list[str]) -> None:
    """Some servers give a commit behind a branch's tip only with its history, and some never give less."""
    with contextlib.suppress(GitFailed):
        git.submodule("update", "--depth=1", *arguments)
        return
    try:
        if (git.folder / path / ".git").exists():
            _fetch_refs(git.below(path), "+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
        git.submodule("update", "--no-recommend-shallow", *arguments)
    except GitFailed as error:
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
