"""Lays locked sources out as folders that BuildKit can take as contexts."""

import contextlib
import functools
import itertools
import shutil
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from nightly.config.lock import LockedSource
from nightly.config.model import Source
from nightly.resolve import patches, upstream
from nightly.resolve.downloads import Downloads
from nightly.resolve.git import Git
from nightly.support import stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.files import write_atomic
from nightly.support.stop import Once

# A folder whose mark has another format may hold LFS pointers, and is laid out again.
_FORMAT = 2
# Git does not write a file again because one of these changed, nor does it drop a submodule.
_CHECKOUT_RULES = (":(glob)**/.gitattributes", ":(glob)**/.gitmodules")
_LAST_FETCHED = "refs/nightly/fetched"


class Checkouts:
    """The source folders of builds that run at the same time.

    A source's first folder has its name. Further commits of it get `NAME@2` and so on. All are kept for the next night.
    """

    def __init__(self, root: Path, sources: Mapping[str, Source]) -> None:
        self._root, self._sources = root, sources
        self._claims: dict[Path, tuple[str, str]] = {}  # each folder's source and content id
        self._claiming = threading.Lock()
        # A source that cannot be fetched fails all its builds at once.
        self._fetched: Once[Path] = Once(keep_errors=True)

    def prefetch(self, wanted: Iterable[tuple[str, LockedSource]]) -> None:
        """Starts fetching these sources. Those that are on disk already keep their folders."""
        for name, locked in sorted(wanted, key=lambda pair: not self._on_disk(*pair)):
            self._claim(name, locked)
            stop.spawn(functools.partial(self.folder, name, locked))

    def folder(self, name: str, locked: LockedSource) -> Path:
        """The folder with this source's files, once they are there."""
        folder = self._claim(name, locked)

        def fetch() -> Path:
            try:
                return check_out(self._sources[name], locked, folder)
            except NightlyError as error:
                raise NightlyError(f"cannot fetch {name} {locked.label}: {error}") from None

        return self._fetched(folder, fetch)

    def _on_disk(self, name: str, locked: LockedSource) -> list[Path]:
        folders = [self._root / name, *self._root.glob(f"{name}@*")]
        return [folder for folder in folders if _holds(folder, locked)]

    def _claim(self, name: str, locked: LockedSource) -> Path:
        claim, ready = (name, locked.content_id), self._on_disk(name, locked)
        numbered = (self._root / f"{name}@{number}" for number in itertools.count(2))
        with self._claiming:
            mine = [folder for folder, other in self._claims.items() if other == claim]
            candidates = itertools.chain(mine, ready, [self._root / name], numbered)
            folder = next(folder for folder in candidates if self._claims.get(folder, claim) == claim)
            self._claims[folder] = claim
            return folder


def _mark(folder: Path) -> Path:
    """The file that says what a folder holds. It exists only while the folder is whole."""
    return folder.with_name(f"{folder.name}.commit")


def _holds(folder: Path, locked: LockedSource) -> bool:
    with contextlib.suppress(OSError):
        return folder.is_dir() and _mark(folder).read_text() == f"{_FORMAT} {locked.content_id}"
    return False


def check_out(source: Source, locked: LockedSource, folder: Path) -> Path:
    """Puts a source in a folder. Last night's is moved forward, so that little is fetched or sent to the builder."""
    if _holds(folder, locked):
        return folder
    is_whole = _mark(folder).exists() and (folder / ".git").is_dir()
    _mark(folder).unlink(missing_ok=True)
    # A .git that the build sees must not hold what earlier nights fetched.
    if not (is_whole and locked.git and not locked.keep_git and _moved_forward(source, locked, folder)):
        shutil.rmtree(folder, ignore_errors=True)
        if locked.git:
            _check_out_commit(_open(source, locked, folder), locked)
        else:
            from nightly.resolve import index  # its libraries are slow to import

            index.download(source, locked, folder, Downloads(folder.parent))
            if locked.applied_patches:
                patches.apply_to_sdist(folder, locked, locked.applied_patches)
    _replace_dockerignore(folder, locked)
    write_atomic(_mark(folder), f"{_FORMAT} {locked.content_id}")
    return folder


def _open(source: Source, locked: LockedSource, folder: Path) -> Git:
    return upstream.create(folder, source.git or locked.git or "", sha256=len(locked.commit) == 64)


def _moved_forward(source: Source, locked: LockedSource, folder: Path) -> bool:
    """Says whether the old checkout could be turned into the same files as a new one."""
    try:
        git = _open(source, locked, folder)
        rules = functools.partial(git.ls_files, *_CHECKOUT_RULES, stage=True, recurse_submodules=True)
        before = rules()
        git.update_index("--no-skip-worktree", "--", *filter(None, [git.ls_files(".dockerignore")]))
        _check_out_commit(git, locked)
        git(c=["gc.auto=6700", "gc.autoDetach=false"]).gc(auto=True, quiet=True)
        return bool(rules() == before)
    except TransientError:
        raise
    except NightlyError:
        return False


def _check_out_commit(git: Git, locked: LockedSource) -> None:
    upstream.fetch(git, locked.commit)
    git.checkout(locked.commit, quiet=True, force=True, detach=True)
    # Git tells a server only of commits that a ref names. With none, each later fetch would bring every file again.
    git.update_ref(_LAST_FETCHED, locked.commit)
    git.clean("-ffdxq")
    modules = upstream.update_submodules(git)
    if locked.applied_patches:
        patches.apply(git, locked, locked.applied_patches)
        git.reset(locked.commit, soft=True)  # HEAD names the upstream's commit, with the patches as changes to it
        modules = upstream.update_submodules(git, discard_changes=False)
    for repository in (git, *modules):
        upstream.fetch_large_files(repository)
    if locked.keep_git:
        _prepare_for_build(git, locked)


def _prepare_for_build(git: Git, locked: LockedSource) -> None:
    """Makes `git describe` and `git status` answer as they would in a shallow clone."""
    git.update_ref(_LAST_FETCHED, d=True)
    if locked.tag:
        ref = f"refs/tags/{locked.tag}"
        with contextlib.suppress(upstream.NoSuchRef):
            if upstream.fetch(git, ref).commit == locked.commit:
                git.update_ref(ref, "FETCH_HEAD")  # an annotated tag stays one
        if not git.for_each_ref(ref):  # upstream has moved or deleted it since
            git.update_ref(ref, locked.commit)
    if git.ls_files(".dockerignore") == ".dockerignore":
        git.update_index(".dockerignore", skip_worktree=True)


def _replace_dockerignore(folder: Path, locked: LockedSource) -> None:
    """The upstream's own would hide tracked files from the build."""
    ignore = folder / ".dockerignore"
    if ignore.is_dir() and not ignore.is_symlink():
        shutil.rmtree(ignore)
    ignore.unlink(missing_ok=True)
    ignore.write_text(".dockerignore\n" if locked.keep_git else "**/.git\n.dockerignore\n")
