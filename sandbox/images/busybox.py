"""The root file system of the smallest useful base image."""

import functools
import io
import tarfile
from pathlib import Path

from sandbox.host import containers, debian
from sandbox.host.process import run

_IMAGE = "busybox:musl"  # linked statically


def rootfs(marker: str = "") -> bytes:
    """A tar archive that depends only on the busybox binary and on `marker`, which lands in /etc/marker."""
    program, applets = _busybox()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name: str, kind: bytes, mode: int, data: bytes = b"", target: str = "") -> None:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(data), target
            archive.addfile(entry, io.BytesIO(data))

        for folder in ("bin", "etc", "root", "usr", "usr/bin"):
            add(folder, tarfile.DIRTYPE, 0o755)
        add("tmp", tarfile.DIRTYPE, 0o1777)
        add("bin/busybox", tarfile.REGTYPE, 0o755, program.read_bytes())
        for applet in sorted(set(applets.split()) - {"busybox"}):
            add(f"bin/{applet}", tarfile.SYMTYPE, 0o777, target="busybox")
        add("usr/bin/env", tarfile.SYMTYPE, 0o777, target="../../bin/busybox")
        add("etc/passwd", tarfile.REGTYPE, 0o644, b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
        add("etc/group", tarfile.REGTYPE, 0o644, b"root:x:0:\nnogroup:x:65534:\n")
        add("etc/marker", tarfile.REGTYPE, 0o644, marker.encode())
    return buffer.getvalue()


@functools.cache
def _busybox() -> tuple[Path, str]:
    """The binary, and the list of its applets."""
    if containers.why_needed():
        program = containers.copied_out(_IMAGE, "/bin/busybox")
        return program, containers.docker("run", "--rm", "--network=none", _IMAGE, "busybox", "--list")
    program = next(debian.unpacked("busybox-static").glob("**/bin/busybox"))
    return program, run(program, "--list")
