"""nightly's memory while a build prints a great deal."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

from sandbox import Sandbox, SandboxError
from sandbox.bench import cli
from sandbox.bench.report import verdict

_LINE = "[1234/9999] Building CXX object caffe2/CMakeFiles/torch_cpu.dir/aten/src/ATen/native/Convolution.cpp.o"


def measure(box: Sandbox, scale: float, rounds: int) -> list[str]:
    """One run is enough whatever `rounds` is: a peak varies little."""
    size, folder = round(3e8 * scale), box.folder / "memory"
    (folder / "context").mkdir(parents=True)
    # In bursts: buildx drops whatever it has not relayed by the time that the build ends.
    bursts = f"for _ in $(seq 100); do yes '{_LINE}' | head -c {size // 100}; sleep {0.25 * scale}; done"
    (folder / "context/Dockerfile").write_text(f"FROM base\nRUN {bursts}\n")
    config = {
        "registry": f"{box.registry}/memory",
        "variants": {"all": {"matrix": {"n": [1]}}},
        "images": {"loud": {"context": "context", "bases": {"base": box.busybox()}, "tags": ["${{ date }}"]}},
        "build": {"network": "host"},
    }
    highest: dict[int, float] = {}
    start, output = time.perf_counter(), folder / "output"
    with (
        output.open("wb") as sink,
        subprocess.Popen(cli.command("build", folder, config), env=box.env, stdout=sink, stderr=sink) as process,
    ):
        while process.poll() is None:
            highest |= peaks(process.pid)
            time.sleep(0.1)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise SandboxError(f"the loud build failed:\n{output.read_text(errors='replace')[-2000:]}")
    logged = sum(file.stat().st_size for file in (folder / "state").rglob("*") if file.is_file())
    if logged < size:
        raise SandboxError(f"only {logged:,} of {size:,} printed bytes reached nightly's log")
    own = highest.pop(process.pid)
    return [
        f"peak memory while a build prints {size / 1e9:g} GB",
        f"{own:.0f} MB, and {max(highest.values(), default=0):.0f} MB in its largest child process; "
        f"{logged / 1e9:.2f} GB logged in {seconds:.0f} s",
        f"nightly under 150 MB: {verdict(own < 150)}",
    ]


def peaks(root: int) -> dict[int, float]:
    """The kernel's high-water mark of resident memory, in MB, for a process and its descendants."""
    parents, sizes = {}, {}
    for file in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^PPid:\s+(\d+).*^VmHWM:\s+(\d+)", file.read_text(errors="replace"), re.M | re.S):
                pid = int(file.parent.name)
                parents[pid], sizes[pid] = int(found[1]), int(found[2]) * 1024 / 1e6
    family = {root}
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return {pid: peak for pid, peak in sizes.items() if pid in family}
