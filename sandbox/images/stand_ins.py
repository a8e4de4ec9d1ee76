"""Images made of Debian's programs, under the names of those that the sandbox pulls when it runs as containers.

With them that way of running can be tried on a machine that reaches no hub.
"""

import io
import re
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from sandbox.host import debian
from sandbox.host.process import run
from sandbox.images import busybox
from sandbox.services.engine import Engine

# The part of the official image's entry point that matters here: with cgroup v2, only a leaf may hold processes.
_ENTRYPOINT = b"""#!/bin/sh
mount --make-rshared /
if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
    mkdir /sys/fs/cgroup/first && echo $$ > /sys/fs/cgroup/first/cgroup.procs
    for name in $(cat /sys/fs/cgroup/cgroup.controllers); do echo +$name > /sys/fs/cgroup/cgroup.subtree_control; done
fi
exec docker-init -- "$@"
"""


def install(engine: Engine) -> None:
    """Import the images into an engine that runs directly on this machine, and that stands for the user's Docker."""
    names = ("docker", "dockerd", "docker-init", "containerd", "containerd-shim-runc-v2", "runc")
    _import(engine, f"docker:{engine.version}-dind", {name: engine.folder / "bin" / name for name in names})
    _import(engine, "registry:2", {"registry": debian.unpacked("docker-registry") / "usr/bin/docker-registry"})
    _import(engine, "busybox:musl", {})


def _import(engine: Engine, image: str, programs: Mapping[str, Path]) -> None:
    libraries = set(re.findall(r"(/\S+) \(0x", run("ldd", *programs.values(), check=False)))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(busybox.rootfs())
        with tarfile.open(file.name, "a", dereference=True) as archive:
            for name, program in programs.items():
                archive.add(program, f"usr/bin/{name}")
            for library in libraries:
                archive.add(library)
            if "dockerd" in programs:
                entry = tarfile.TarInfo("usr/bin/dockerd-entrypoint.sh")
                entry.mode, entry.size = 0o755, len(_ENTRYPOINT)
                archive.addfile(entry, io.BytesIO(_ENTRYPOINT))
        engine.docker("import", "--change=ENV PATH=/usr/bin:/bin", file.name, image)
