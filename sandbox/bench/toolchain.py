"""The smallest image that compiles C++ with ccache, so that pulling it does not swamp the short nights."""

import io
import platform
import tarfile
from fnmatch import fnmatch

from sandbox import Sandbox
from sandbox.host import debian
from sandbox.images import busybox
from sandbox.services import registry

_PACKAGES = """
    g++-12 gcc-12 cpp-12 libstdc++-12-dev libgcc-12-dev libc6-dev linux-libc-dev ccache
    tar libacl1 libselinux1 libpcre2-8-0
    binutils binutils-common libbinutils libctf0 libctf-nobfd0
    libc6 libstdc++6 libgcc-s1 libgmp10 libisl23 libmpc3 libmpfr6 libzstd1 zlib1g libjansson4 libhiredis0.14
"""
_UNUSED = (
    "usr/share",
    "*/gconv",
    "*/cc1",
    "*lto1",
    "*lto-dump*",
    "*san.a",
    "*gcov*",
    "*gold",
    "*dwp",
    "*/libstdc++fs.a",
)


def push(box: Sandbox) -> str:
    machine = platform.machine()
    root = debian.unpacked(*_PACKAGES.split(), f"binutils-{machine.replace('_', '-')}-linux-gnu", suite="bookworm")
    buffer = io.BytesIO(busybox.rootfs())
    with tarfile.open(fileobj=buffer, mode="a") as archive:
        for top in sorted(root.iterdir()):
            archive.add(top, top.name, filter=_wanted)
    return registry.push(box.registry, "base/devel:1", buffer.getvalue())


def _wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if any(fnmatch(entry.name, pattern) for pattern in _UNUSED) else entry
