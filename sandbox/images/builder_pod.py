"""An image for buildx's `kubernetes` driver. Debian packages no buildkitd, so each pod runs a Docker engine for it."""

import re
import shutil
import tempfile
from pathlib import Path

from sandbox.box import Sandbox
from sandbox.host.process import run
from sandbox.images import bases
from sandbox.services.kubernetes import GATEWAY

_PROGRAMS = ("dockerd", "containerd", "containerd-shim-runc-v2", "runc", "docker-init")
_BUILDKITD = """\
#!/bin/sh
[ "$1" != --version ] || exec echo buildkitd github.com/moby/buildkit v0.0.0 relay
sleep {delay}
nc -ll -p {port} -e nc {gateway} {port} &
mkdir -p /var/lib/docker && mount -t tmpfs none /var/lib/docker
echo '{{"features": {{"containerd-snapshotter": true}}, "userland-proxy": false}}' >/daemon.json
exec dockerd --config-file=/daemon.json --bridge=none --iptables=false --ip-forward=false --ip-masq=false
"""
_BUILDCTL = """\
#!/bin/sh
[ "$1" = dial-stdio ] || exec test -S /var/run/docker.sock
exec docker-buildx dial-stdio --builder default
"""


def image(box: Sandbox, delay: int = 0) -> str:
    """Pushes the image, whose BuildKit takes `delay` seconds more to start, and returns its reference."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "bin").mkdir()
        for program in (box.engine.buildx, *(box.engine.folder / "bin" / program for program in _PROGRAMS)):
            shutil.copy(program, root / "bin")
            for library in re.findall(r"(/\S+) \(0x", run("ldd", program, check=False)):
                (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, root / library[1:])
        engine = bases.extend(box, "base/engine:1", box.busybox(), "COPY . /", root)
    with tempfile.TemporaryDirectory() as name:
        port = box.registry.rpartition(":")[2]
        Path(name, "buildkitd").write_text(_BUILDKITD.format(delay=delay, port=port, gateway=GATEWAY))
        Path(name, "buildctl").write_text(_BUILDCTL)
        steps = 'COPY --chmod=755 . /bin/\nENTRYPOINT ["buildkitd"]'
        return bases.extend(box, f"base/buildkit:{delay}", engine, steps, Path(name))
