"""Shards on a real C++ library, dlib, with builders that have a core each, beside distcc and plain ninja."""

import functools
import json
import os
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from nightly.config.model import Source
from nightly.resolve import index
from nightly.resolve.downloads import Downloads
from sandbox import Sandbox
from sandbox.bench import cli, worked_out
from sandbox.bench.report import table, verdict
from sandbox.host import debian
from sandbox.host.process import Daemon, run
from sandbox.images import bases
from sandbox.services.engine import Engine
from sandbox.shipped import ROOT

_RELEASE = "20.0.0"
_RECIPE = Path(__file__).with_name("dlib")
_INSTALL = "RUN python3 -m venv /opt/tools && /opt/tools/bin/pip install cmake ninja\nENV PATH=/opt/tools/bin:$PATH"
_CHANGED_FILE = "dlib/logger/logger_kernel_1.cpp"  # one of 55


class Night(NamedTuple):
    """How long a night took, and its record."""

    seconds: float
    record: Any

    @property
    def compiles(self) -> int:
        """The misses that ccache counted, in all shards and builds."""
        return sum(one["cache"]["misses"] for one in (*self.record["images"], *self.record["shards"]) if one["cache"])

    @property
    def shard_seconds(self) -> list[float]:
        """The processor time of each shard's step, as its shell tells it."""
        return [_core_seconds(shard["log"]) for shard in self.record["shards"]]


def _core_seconds(log: str) -> float:
    *_, children = re.findall(r"(\d+)m([\d.]+)s (\d+)m([\d.]+)s$", Path(log).read_text(), re.MULTILINE)
    return sum(float(value) * unit for value, unit in zip(children, (60, 1, 60, 1), strict=True))


class Builders:
    """Four engines, of which each builds on one core, and dlib as their upstream."""

    def __init__(self, box: Sandbox, stack: ExitStack) -> None:
        self._box, self.repo = box, box.repo("shards/source")
        shutil.copytree(bases.cached("dlib", (_RELEASE,), _download), self.repo.path, dirs_exist_ok=True)
        self.repo.commit({}, _RELEASE)
        with tempfile.TemporaryDirectory() as empty:
            self._bases = {"devel": bases.extend(box, "base/cmake:1", bases.cpu(box), _INSTALL, Path(empty))}
        self._bases["runtime"] = box.busybox()
        for number in range(4):
            engine = stack.enter_context(Engine(box.folder / f"engines/shards-{number}"))
            _pin(engine, number % 2)
            box.remote_builder(f"core-{number}", engine)
            with tempfile.TemporaryDirectory() as folder:  # the base's download is no part of a night
                Path(folder, "Dockerfile").write_text(f"FROM {self._bases['devel']}\nRUN --network=none true\n")
                engine.docker("buildx", "build", "--output=type=cacheonly", folder)

    def night(self, name: str, builders: int, shards: int, cells: int = 1, day: int = 1) -> Night:
        """Runs a night of the project of this name, which has caches and layers of its own."""
        image: dict[str, Any] = {
            "context": str(_RECIPE),
            "contexts": {"common": str(ROOT / "dockerfiles/common")},
            "bases": self._bases,
            "sources": ["source"],
            "args": {"CUDA": "${{ matrix.cuda }}", "NCCL": "0", "PROJECT": name},
            "caches": ["ccache"],
            "tags": ["${{ cell }}-${{ date }}"],
        }
        if shards:
            image["shards"] = {"target": "shard", "count": shards}
        config = {
            "name": name,
            "registry": f"{self._box.registry}/{name}",
            "sources": {"source": {"git": self.repo.url}},
            "variants": {"all": {"matrix": {"cuda": list(range(cells))}}},
            "images": {name: image},
            "caches": {"ccache": {"key": "all"}},
            "build": {"network": "none", "builders": [f"core-{number}" for number in range(builders)]},
        }
        command = cli.command("build", self._box.folder / name, config, "--date", f"2026-01-{day:02}T05:00Z")
        printed: list[str] = []
        os.sync()
        seconds = cli.timed(lambda: printed.append(run(*command, env=self._box.env)))
        night = Night(seconds, json.loads(printed[0]))
        print(f"{name}, day {day}: {seconds:.1f} s, {night.compiles} compiles, {night.shard_seconds}", file=sys.stderr)
        return night


def _download(folder: Path) -> None:
    source = Source(pypi="dlib")
    with tempfile.TemporaryDirectory() as scratch:
        downloads = Downloads(Path(scratch))
        index.download(source, index.resolve(source, _RELEASE, downloads)[0], folder, downloads)


def _pin(engine: Engine, core: int) -> None:
    """Keeps all steps of an engine's builds on one core, with either version of cgroups."""
    top = Path("/sys/fs/cgroup/cpuset") if Path("/sys/fs/cgroup/cpuset").is_dir() else Path("/sys/fs/cgroup")
    (top / engine.name).mkdir(exist_ok=True)
    (top / engine.name / "cpuset.mems").write_text("0")
    (top / engine.name / "cpuset.cpus").write_text(str(core))


def _outside_containers(source: Path, folder: Path, launcher: str, env: dict[str, str]) -> float:
    """Configures, compiles and links the same project, and gives the time."""
    shutil.copytree(_RECIPE, folder)
    lists = folder / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("/src/", f"{source}/"))
    env = {**os.environ, **env, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DCUDA=0", "-DNCCL=0", f"-DCMAKE_CXX_COMPILER_LAUNCHER={launcher}"]

    def build() -> None:
        run("cmake", "-S", folder, "-B", folder / "out", "-G", "Ninja", *settings, env=env)
        run("cmake", "--build", folder / "out", "--parallel", "4" if launcher else "2", env=env)

    return cli.timed(build)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def _with_distcc(source: Path, folder: Path) -> float:
    root = debian.unpacked("distcc", "libavahi-client3", "libavahi-common3", "libdbus-1-3", "libpopt0", "liblzo2-2")
    libraries = {"LD_LIBRARY_PATH": ":".join(map(str, [*root.glob("usr/lib/*-gnu"), *root.glob("lib/*-gnu")]))}
    with ExitStack() as stack:
        hosts = []
        for core in (0, 1):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            options = ["--no-detach", "--daemon", "--listen=127.0.0.1", "--allow=127.0.0.1", f"--port={port}"]
            options += ["--jobs=1", "--nice=0", "--enable-tcp-insecure", "--log-stderr"]
            command: Sequence[Any] = ["taskset", "-c", str(core), root / "usr/bin/distccd", *options]
            daemon = Daemon(command, folder.with_suffix(f".{core}.log"), env={**os.environ, **libraries})
            stack.callback(daemon.stop)
            daemon.wait_until(functools.partial(_listens, port))
            hosts.append(f"127.0.0.1:{port}/1")
        env = {**libraries, "DISTCC_HOSTS": " ".join(hosts), "DISTCC_FALLBACK": "0", "DISTCC_DIR": str(folder)}
        return _outside_containers(source, folder, str(root / "usr/bin/distcc"), env)


def measure(box: Sandbox) -> str:
    """Returns the table of the figures and their targets."""
    with ExitStack() as stack:
        builders = Builders(box, stack)
        distcc = _with_distcc(builders.repo.path, box.folder / "distcc")
        limit = _outside_containers(builders.repo.path, box.folder / "limit", "", {})
        print(f"distcc {distcc:.1f} s, limit {limit:.1f} s", file=sys.stderr)
        one, two = builders.night("one", 1, 0), builders.night("two", 2, 2)
        eight, cells = builders.night("eight", 2, 8), builders.night("cells", 4, 4, cells=4)
        changed = builders.repo.path / _CHANGED_FILE
        builders.repo.commit({_CHANGED_FILE: changed.read_text() + "int added_in_the_second_night;\n"})
        plain, sharded = builders.night("eight", 2, 0, day=2), builders.night("two", 2, 2, day=2)

    faster, small = one.seconds / two.seconds, sharded.seconds / plain.seconds
    repeated = eight.compiles / one.compiles, cells.compiles / (one.compiles + 3)  # each cell has one file of its own
    level = max(eight.shard_seconds) * 8 / sum(eight.shard_seconds)
    last_build = _core_seconds(eight.record["images"][0]["log"])
    times = worked_out.read_log(box.folder / "limit/out/.ninja_log")
    overhead = (sum(eight.shard_seconds) - sum(times.values())) / 8
    paths = max(eight.shard_seconds) + last_build, max(worked_out.parts(times, 32)) + overhead + last_build
    rows = [
        [
            "cold: one builder, two, distcc, limit",
            f"{one.seconds:.0f}, {two.seconds:.0f}, {distcc:.0f}, {limit:.0f} s",
            "",
        ],
        ["two builders against one", f"{faster:.2f}x faster", f"1.7x: {verdict(faster >= 1.7)}"],
        ["two builders against distcc", f"{two.seconds / distcc:.2f}x", f"1x: {verdict(two.seconds <= distcc)}"],
        [
            "compiles with 8 shards; with 4 cells on 4 builders",
            "{:.2f}x; {:.2f}x the distinct ones".format(*repeated),
            f"1.05x: {verdict(max(repeated) <= 1.05)}",
        ],
        ["the longest of 8 shards", f"{level:.2f}x their mean", f"1.25x: {verdict(level <= 1.25)}"],
        [
            "2% changed, with shards and without",
            f"{sharded.seconds:.1f}, {plain.seconds:.1f} s",
            f"1.1x: {verdict(small <= 1.1)}",
        ],
        ["critical path for 8 and 32 builders, worked out", "{:.0f}, {:.0f} s".format(*paths), ""],
    ]
    return table(["figure", "measured", "target"], rows)
