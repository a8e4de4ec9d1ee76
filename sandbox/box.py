"""The engine, the registry and the git server, started and stopped together."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from sandbox.host.process import SandboxError
from sandbox.images import busybox
from sandbox.services import gitserver, registry, relay
from sandbox.services.engine import Engine
from sandbox.services.gitserver import Repo


class Sandbox:
    """A Docker engine, a registry and a git server. Their state is in `folder`, and survives a restart."""

    engine: Engine
    registry: str
    """Host and port."""
    git: str
    """The git server's URL."""
    env: dict[str, str]
    """The whole environment for a subprocess that should use the sandbox."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.folder / "sandbox.lock", timeout=0))
            except Timeout:
                raise SandboxError(f"another sandbox is running in {self.folder}") from None
            self.engine = stack.enter_context(Engine(self.folder / "engine"))
            self.registry = stack.enter_context(registry.serve(self.folder / "registry"))
            self.git = stack.enter_context(gitserver.serve(self.folder / "git"))
            self.env = dict(self.engine.env)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def docker(self, *args: str, check: bool = True) -> str:
        """Run the docker CLI on the sandbox's engine, and return its standard output."""
        return self.engine.docker(*args, check=check)

    def repo(self, name: str) -> Repo:
        """Create or reopen a repository on the git server."""
        repo = Repo(self.folder / "git" / name, f"{self.git}/{name}")
        if not (repo.path / ".git").exists():
            repo.create()
        return repo

    def busybox(self, name: str = "base/busybox:1", marker: str = "") -> str:
        """Push a busybox image and return its reference. Another `marker` gives another digest."""
        return registry.push(self.registry, name, busybox.rootfs(marker))

    def remote_builder(self, name: str, engine: Engine) -> None:
        """Register `engine` as a buildx builder of the `remote` driver, until the sandbox stops."""
        address = self._stack.enter_context(relay.buildkit_socket(engine))
        self.docker("buildx", "create", "--name", name, "--driver", "remote", address)
        self._stack.callback(self.docker, "buildx", "rm", "--force", name, check=False)

    def container_builder(self, name: str, engine: Engine, *driver_options: str) -> None:
        """Register a buildx builder of the `docker-container` driver on `engine`, until the sandbox stops."""
        image = f"{self.registry}/{name}/buildkit:1"
        self._stack.enter_context(relay.buildkit_image(engine, image))
        settings = ",".join([f"image={image}", "network=host", *driver_options])
        options = ("--driver=docker-container", f"--driver-opt={settings}")
        self.docker("buildx", "create", "--name", name, *options, engine.host)
        self._stack.callback(self.docker, "buildx", "rm", "--force", name, check=False)
