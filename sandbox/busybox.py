"""The root file system of the smallest useful base image."""

import io
import shutil
import tarfile
from pathlib import Path

from sandbox import debian
from sandbox.process import SandboxError, run


def rootfs(marker: str = "") -> bytes:
    """A tar archive that depends only on the busybox binary and on `marker`, which lands in /etc/marker."""
    program = _program()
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
        for applet in sorted(set(run(program, "--list").split()) - {"busybox"}):
            add(f"bin/{applet}", tarfile.SYMTYPE, 0o777, target="busybox")
        add("usr/bin/env", tarfile.SYMTYPE, 0o777, target="../../bin/busybox")
        add("etc/passwd", tarfile.REGTYPE, 0o644, b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
        add("etc/group", tarfile.REGTYPE, 0o644, b"root:x:0:\nnogroup:x:65534:\n")
        add("etc/marker", tarfile.REGTYPE, 0o644, marker.encode())
    return buffer.getvalue()


def _program() -> Path:
    if debian.release():
        return next(debian.unpacked("busybox-static").glob("**/bin/busybox"))
    if found := shutil.which("busybox"):
        return Path(found)
    raise SandboxError("no busybox on PATH: install a statically linked one (busybox-static)")
