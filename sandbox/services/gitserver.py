"""Git repositories, served on loopback the way a forge serves them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sandbox.host.process import Daemon, free_port, listening, run

_SETTINGS = {
    "user.name": "Sandbox",
    "user.email": "sandbox@example.invalid",
    "uploadpack.allowFilter": "true",
    "uploadpack.allowAnySHA1InWant": "true",
    "gc.auto": "0",  # a detached gc would outlive the sandbox
}


def _environment() -> dict[str, str]:
    """Without the user's signing and hooks, or the GIT_DIR of a hook that we may be running in."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return kept | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


@dataclass(frozen=True)
class Repo:
    """A repository with a work tree, and the URL that it is served at."""

    path: Path
    url: str

    def create(self, *options: str) -> None:
        """Make it, empty. The options are those of `git init`."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main", *options)
        for name, value in _SETTINGS.items():
            self.git("config", name, value)

    def git(self, *args: str) -> str:
        """Standard output, stripped."""
        return run("git", *args, cwd=self.path, env=_environment()).strip()

    def commit(self, files: Mapping[str, str | None], message: str = "change") -> str:
        """Write these files (None deletes one), commit the whole work tree and return the commit's id."""
        for name, text in files.items():
            file = self.path / name
            if text is None:
                file.unlink()
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)
        return self.git("rev-parse", "HEAD")

    def add_submodule(self, path: str, url: str, commit: str, **settings: str) -> None:
        """Stage a submodule at this commit, or move it there, without fetching it."""
        for key, value in {"path": path, "url": url, **settings}.items():
            self.git("config", "--file=.gitmodules", f"submodule.{path}.{key}", value)
        (self.path / path).mkdir(parents=True, exist_ok=True)
        self.git("update-index", "--add", "--cacheinfo", f"160000,{commit},{path}")


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Serve every repository under `folder`, and yield the URL of that folder."""
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port(folder / ".port")
    options = ["--export-all", "--reuseaddr", "--listen=127.0.0.1", f"--port={port}", f"--base-path={folder}"]
    daemon = Daemon(["git", "daemon", *options], folder / ".log", env=_environment())
    try:
        daemon.wait_until(lambda: listening(port))
        yield f"git://127.0.0.1:{port}"
    finally:
        daemon.stop()
