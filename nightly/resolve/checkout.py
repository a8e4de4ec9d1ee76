"""Lays a locked source out as a folder that BuildKit can take as a context."""

import shutil
from pathlib import Path

from nightly.config.lock import LockedSource
from nightly.config.model import Source
from nightly.resolve import upstream
from nightly.resolve.git import CHECKOUT_TIMEOUT, Git
from nightly.support.errors import NightlyError, TransientError
from nightly.support.files import write_atomic

# Replaces the upstream's own, which would hide tracked files from the build.
_IGNORE = "**/.git\n.dockerignore\n"


def check_out(source: Source, locked: LockedSource, folder: Path) -> Path:
    """Moves last night's tree forward, so that little is fetched and little is sent to the builder."""
    done = folder.with_name(f"{folder.name}.commit")
    previous = done.read_text() if done.exists() and folder.exists() else None
    if previous == locked.commit:
        return folder
    done.unlink(missing_ok=True)
    if previous and locked.git and (folder / ".git").exists():
        try:
            _git_tree(source, locked, folder)
        except TransientError:
            raise
        except NightlyError:
            _afresh(source, locked, folder)
    else:
        _afresh(source, locked, folder)
    ignore = folder / ".dockerignore"
    if ignore.is_dir() and not ignore.is_symlink():
        shutil.rmtree(ignore)
    ignore.unlink(missing_ok=True)
    ignore.write_text(_IGNORE)
    write_atomic(done, locked.commit)
    return folder


def _afresh(source: Source, locked: LockedSource, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if locked.git:
        _git_tree(source, locked, folder)
    else:
        from nightly.resolve import index

        index.download(source, locked, folder)


def _git_tree(source: Source, locked: LockedSource, folder: Path) -> None:
    git = Git.create(folder, source.git or locked.git or "")
    upstream.fetch(git, locked.commit)
    git("checkout", "--quiet", "--force", "--detach", locked.commit, timeout=CHECKOUT_TIMEOUT)
    git("clean", "-ffdxq")
    git("-c", "gc.auto=6700", "-c", "gc.autoDetach=false", "gc", "--auto", "--quiet", timeout=CHECKOUT_TIMEOUT)
    if (folder / ".gitmodules").exists():
        git("submodule", "sync", "--quiet", "--recursive")
        update = ("submodule", "update", "--quiet", "--init", "--force", "--recursive", "--checkout", "--jobs=8")
        git(*update, "--depth=1", timeout=CHECKOUT_TIMEOUT)
        git("submodule", "foreach", "--quiet", "--recursive", "git clean -ffdxq")
