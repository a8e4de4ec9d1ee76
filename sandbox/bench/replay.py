"""Six releases of a real C++ library, dlib, replayed as nights on wiped builders."""

import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from nightly.config.model import Source
from nightly.resolve import index
from sandbox import Sandbox, bases
from sandbox.bench import ccache_server, cli
from sandbox.bench.report import table
from sandbox.bench.tools import CcacheServer, Nightly
from sandbox.bench.workload import Cell
from sandbox.engine import Engine

_RELEASES = ("19.24.4", "19.24.5", "19.24.6", "19.24.8", "19.24.9", "20.0.0")
_INSTALL = "RUN python3 -m venv /opt/tools && /opt/tools/bin/pip install cmake ninja\nENV PATH=/opt/tools/bin:$PATH"


class Releases:
    """A repository whose commits are the releases."""

    recipe = Path(__file__).with_name("dlib")

    def __init__(self, box: Sandbox) -> None:
        self.repo, self.version = box.repo("replay/source"), ""
        self.args: dict[str, str] = {}

    def release(self, version: str) -> None:
        def download(folder: Path) -> None:
            source = Source(pypi="dlib")
            index.download(source, index.resolve(source, version)[0], folder)

        self.version = version
        self.repo.git("rm", "-r", "--quiet", "--ignore-unmatch", ".")
        shutil.copytree(bases.cached("dlib", (version,), download), self.repo.path, dirs_exist_ok=True)
        self.repo.commit({}, version)

    def is_right(self, cell: Cell, result: str) -> bool:
        return result.split() == [self.version, hashlib.md5(b"%d" % (cell.cuda + cell.nccl)).hexdigest()]


def measure(box: Sandbox) -> str:
    """Returns the table of each night's time and compiles."""
    with tempfile.TemporaryDirectory() as empty:
        devel = bases.extend(box, "base/cmake:1", bases.cpu(box), _INSTALL, Path(empty))
    images, releases = {"devel": devel, "runtime": box.busybox()}, Releases(box)
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(box.folder / "engines/replay"))
        tools = (
            Nightly("replay-nightly", box, engine, releases, images),
            CcacheServer("replay-server", box, engine, releases, images, stack.enter_context(ccache_server.serve())),
        )
        results: dict[str, list[tuple[float, int]]] = {}
        for day, version in enumerate(_RELEASES, 1):
            releases.release(version)
            for tool in tools:
                tool.wipe()
                os.sync()
                seconds = cli.timed(partial(tool.night, datetime(2026, 1, day, tzinfo=UTC)))
                results.setdefault(version, []).append((seconds, tool.compiles()))
            print(f"dlib {version}: {results[version]}", file=sys.stderr)
    by_tool = zip(*results.values(), strict=True)
    results["all six"] = [(sum(night[0] for night in nights), sum(night[1] for night in nights)) for nights in by_tool]
    rows = [
        [name, *(f"{seconds:.1f} s ({compiles})" for seconds, compiles in pair), f"{pair[0][0] / pair[1][0]:.2f}x"]
        for name, pair in results.items()
    ]
    return table(["dlib", "nightly", "server", "ratio"], rows)
