"""nightly's memory and scratch space while a cache of very many files travels."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

from sandbox import Sandbox, SandboxError
from sandbox.bench import cli, memory
from sandbox.bench.report import verdict

# Names as long as ccache's, but not of its form, so that each file needs a checksum as well.
_DOCKERFILE = """\
FROM base
ARG COUNT NIGHT
RUN --mount=type=cache,id=files,target=/cache cd /cache && echo found=$(find . -type f -name 'entry*' | wc -l) \\
    && mkdir -p $(seq 0 255) && awk -v count=$COUNT -v night=$NIGHT 'BEGIN { srand(night); while (count--) { \\
    file = sprintf("%d/entry%09d%09d%09d", count % 256, rand() * 1e9, rand() * 1e9, count); \\
    printf "%2000d", rand() * 1e9 > file; close(file) } }'
"""


def measure(box: Sandbox, scale: float, rounds: int) -> list[str]:
    """Saves the cache, then restores it on a builder that has lost it and saves 1% more."""
    count, folder = max(100, round(100_000 * scale)), box.folder / "entries"
    (folder / "context").mkdir(parents=True)
    (folder / "context/Dockerfile").write_text(_DOCKERFILE)
    peak_memory = peak_scratch = 0.0
    for night, (new, expected) in enumerate([(count, 0), (count // 100, count)]):
        image = {"context": "context", "bases": {"base": box.busybox()}, "caches": ["files"]}
        config = {
            "registry": f"{box.registry}/entries",
            "images": {"many": image | {"args": {"COUNT": new, "NIGHT": night}}},
            "build": {"network": "none"},
        }
        box.docker("buildx", "prune", "--force", "--filter=type=exec.cachemount")
        command = cli.command("build", folder, config, "--date", f"2026-01-0{night + 1}T05:00:00Z")
        with subprocess.Popen(command, env=box.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak_memory = max(peak_memory, memory.peaks(process.pid).get(process.pid, 0))
                peak_scratch = max(peak_scratch, _scratch(folder / "state", process.pid) / 1e6)
                time.sleep(0.3)
            record = json.loads(process.communicate()[0])
        if f"found={expected}\n" not in Path(record["images"][0]["log"]).read_text():
            raise SandboxError(f"the cache of many files did not travel: {record['warnings']}")
    return [
        f"nightly's memory and scratch space, {count:,} entries",
        f"{peak_memory:.0f} MB and {peak_scratch:.0f} MB",
        f"under 100 MB each: {verdict(max(peak_memory, peak_scratch) < 100)}",
    ]


def _scratch(state: Path, pid: int) -> int:
    """The bytes in the state folder, and in the files that the process holds open after deleting them."""
    total = 0
    with contextlib.suppress(OSError):
        for file in state.rglob("*"):
            total += file.lstat().st_size
        for link in Path(f"/proc/{pid}/fd").iterdir():
            total += link.stat().st_size if os.readlink(link).endswith("(deleted)") else 0
    return total
