"""Builds the real RocksDB on several builders, beside plain ninja on all their cores.

The builders must be on this machine, each with cores of its own. The base needs this machine's g++, and CMake, ninja,
ccache and Python. Only Python's own library is used, and the `nightly` and `docker` on the PATH, since a machine with
that many cores may have no network.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
OFF = "GFLAGS LIBURING TESTS TOOLS CORE_TOOLS BENCHMARK_TOOLS TRACE_TOOLS"
SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "PORTABLE": "1",
    "ROCKSDB_BUILD_SHARED": "OFF",
    "FAIL_ON_WARNINGS": "OFF",
    "CCACHE_FOUND": "OFF",  # the recipes' launcher is the only one
    **{f"WITH_{part}": "OFF" for part in OFF.split()},
}


def commit(source: Path) -> None:
    git = ["git", "-C", str(source), "-c", "user.name=bench", "-c", "user.email=bench@example.org"]
    for arguments in (["init", "--quiet"], ["add", "--all", "--force"], ["commit", "--quiet", "--message=Change"]):
        subprocess.run([*git, *arguments], check=True)


def prepare(source: Path) -> None:
    lines = [f'set({name} {value} CACHE STRING "")\n' for name, value in SETTINGS.items()]
    (source / "bench-settings.cmake").write_text("".join(lines))
    commit(source)


def plain_ninja(source: Path, build: Path) -> float:
    start = time.monotonic()
    subprocess.check_output(["cmake", "-S", source, "-B", build, "-G", "Ninja", "-C", source / "bench-settings.cmake"])
    subprocess.check_output(["ninja", "-C", build, "-j", str(len(os.sched_getaffinity(0)))])
    return time.monotonic() - start


def compile_times(build: Path) -> dict[str, float]:
    """Each source's seconds, from ninja's log."""
    rows = [line.split("\t") for line in (build / ".ninja_log").read_text().splitlines()[1:]]
    objects = [row for row in rows if row[3].endswith(".o")]
    return {row[3].partition(".dir/")[2].removesuffix(".o"): (int(row[1]) - int(row[0])) / 1000 for row in objects}


def change_one_file(source: Path, times: dict[str, float]) -> None:
    """Changes the file of median cost, and adds a header that nothing includes beside it."""
    file = source / sorted(times, key=times.__getitem__)[len(times) // 2]
    name = f"added_{uuid.uuid4().hex}"
    file.write_text(f"{file.read_text()}int {name};\n")
    file.with_name(f"{name}.h").write_text("#pragma once\n")
    commit(source)


@dataclass
class Project:
    """One project, with a registry and caches of its own."""

    folder: Path
    registry: str
    base: str
    source: Path
    recipes: Path = ROOT / "dockerfiles/common"
    nightly: list[str] = field(default_factory=lambda: ["nightly"])
    nights: int = 0

    def __post_init__(self) -> None:
        shutil.copytree(Path(__file__).with_suffix(".d"), self.folder / "context")

    def miss_every_object(self) -> None:
        """Does to the cache what a new compiler would."""
        dockerfile = self.folder / "context/Dockerfile"
        other_flags = "AS builder\nENV CXXFLAGS=-fmax-errors=99\n"
        dockerfile.write_text(dockerfile.read_text().replace("AS builder\n", other_flags))

    def night(self, builders: list[str]) -> tuple[float, Any]:
        """Gives its seconds and its record."""
        image = {
            "context": "context",
            "contexts": {"common": str(self.recipes)},
            "bases": {"devel": self.base},
            "sources": ["source"],
            "caches": ["ccache"],
            "shards": {"target": "compile-shard", "count": max(2, len(builders))},
            "tags": ["${{ date }}"],
        }
        settings = {
            "name": "rocksdb",
            "registry": self.registry,
            "sources": {"source": {"git": self.source.as_uri()}},
            "images": {"rocksdb": image},
            "build": {"network": "none", "builders": builders},
        }
        (self.folder / "nightly.yml").write_text(json.dumps(settings))
        self.nights += 1
        command = [*self.nightly, "build", "--json", "--date", f"2026-01-{self.nights:02}T05:00Z"]
        start = time.monotonic()
        record = json.loads(subprocess.check_output(command, cwd=self.folder))
        return time.monotonic() - start, record


def pull(base: str, builder: str) -> None:
    """A base's download is no part of a night."""
    command = ["docker", "buildx", "build", "--quiet", f"--builder={builder}", "--output=type=cacheonly", "-"]
    subprocess.run(command, input=f"FROM {base}\nRUN --network=none true\n", text=True, check=True)


def last_builder(record: Any) -> str:
    return str(record["images"][0]["spans"][0]["lane"].removeprefix("build:"))


def show(name: str, seconds: float, record: Any, limit: float) -> None:
    compiles = sum(one["cache"]["misses"] for one in (*record["images"], *record["shards"]) if one["cache"])
    shards = ", ".join(f"{one['seconds']:.0f}" for one in record["shards"]) or "none"
    print(f"{name}: {seconds:.1f} s, {seconds / limit:.2f}x ninja; {compiles} compiles; shards: {shards}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registry", required=True, help="one that takes pushes, such as 127.0.0.1:5000")
    parser.add_argument("--base", required=True)
    parser.add_argument("--source", required=True, type=Path, help="the unpacked release 9.10.0")
    parser.add_argument("--builders", required=True, nargs="+", help="names of buildx builders")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        source = shutil.copytree(options.source, folder / "source", symlinks=True)
        prepare(source)
        list(pool.map(lambda builder: pull(options.base, builder), options.builders))
        limit, times = plain_ninja(source, folder / "build"), compile_times(folder / "build")
        print(f"ninja: {limit:.1f} s, for {len(times)} objects of {sum(times.values()):.0f} core-seconds", flush=True)

        project = Project(folder / "project", f"{options.registry}/{uuid.uuid4().hex[:8]}", options.base, source)
        show("cold, with no times", *project.night(options.builders), limit)
        project.miss_every_object()
        seconds, record = project.night(options.builders)
        show("cold, with an earlier night's times", seconds, record, limit)
        change_one_file(source, times)
        show("one file, on the kept builder", *project.night([last_builder(record)]), limit)


if __name__ == "__main__":
    main()
