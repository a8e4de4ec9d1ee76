"""The five nights, played by each tool in turn."""

import itertools
import statistics
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from sandbox import Sandbox, SandboxError
from sandbox.bench import ccache_server, cli, toolchain
from sandbox.bench.report import table, verdict
from sandbox.bench.tools import Bake, BuildPerCell, Nightly, Tool
from sandbox.bench.workload import CELLS, Workload
from sandbox.engine import Engine

TOOLS = ("nightly", "A", "B", "C")
_SHORT = 25  # seconds; a shorter night is repeated, since noise is a larger part of it


@dataclass(frozen=True)
class Night:
    name: str
    builder: str
    change: Callable[[Workload], None] | None
    limits: dict[str, float]
    """For each peer, the most that nightly may take as a multiple of its time."""


COLD = Night("cold", "empty", None, {"A": 1, "B": 1.10})
NIGHTS = (
    COLD,
    Night("nothing changed", "wiped", None, {"A": 1 / 10, "B": 1 / 10}),
    Night("2% of source files changed", "wiped", Workload.change_sources, {"A": 1 / 5, "B": 1 / 5, "C": 1.10}),
    Night("2% of source files changed", "kept", Workload.change_sources, {"B": 1.10}),
    Night("a header that everything includes changed", "wiped", Workload.change_header, {"B": 1.15}),
)


@dataclass(frozen=True)
class Result:
    seconds: float
    compiling: float
    """Seconds in which some step was compiling; it means something only where no layer was reused."""


def measure(box: Sandbox, names: Collection[str], scale: float, rounds: int) -> str:
    bases = {"devel": toolchain.push(box), "runtime": box.busybox()}
    clock = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hour) for hour in itertools.count())
    with ExitStack() as stack:
        makers: dict[str, Callable[[str, Sandbox, Engine, Workload, dict[str, str]], Tool]] = {
            "nightly": Nightly,
            "A": BuildPerCell,
            "B": Bake,
            "C": partial(BuildPerCell, ccache_server=stack.enter_context(ccache_server.serve())),
        }
        engines = {name: stack.enter_context(Engine(box.folder / "engines" / name)) for name in names}
        tools = [makers[name](name, box, engines[name], Workload(box, name, scale), bases) for name in names]
        return _report([_play(tools, night, clock, rounds) for night in NIGHTS])


def _play(tools: list[Tool], night: Night, clock: Iterator[datetime], rounds: int) -> dict[str, Result]:
    """The tools take turns, since a shared machine's speed drifts."""
    # Everyone needs the cold night, which fills the caches.
    players = [tool for tool in tools if night is COLD or tool.name in ("nightly", *night.limits)]
    samples: dict[str, list[float]] = {tool.name: [] for tool in players}
    for _ in range(1 if night is COLD else rounds):
        for tool in players:
            if any(seconds > _SHORT for seconds in samples[tool.name]):
                continue
            if night.change:
                night.change(tool.workload)
            if night.builder != "kept":
                tool.wipe()
            samples[tool.name].append(cli.timed(partial(tool.night, next(clock))))
            print(f"{tool.name}: {night.name}, {night.builder}: {samples[tool.name][-1]:.2f} s", file=sys.stderr)
    return {tool.name: Result(statistics.median(samples[tool.name]), _covered(_run_images(tool))) for tool in players}


def _run_images(tool: Tool) -> list[tuple[float, float]]:
    """Refuse a stale or wrong image, and return the times between which its parts were compiled."""
    spans = []
    for cell in CELLS:
        script = "/app/torch && /app/triton >/dev/null && cat /app/*.span"
        docker_run = ["run", "--rm", "--network=none", "--pull=always", tool.moving_tag(cell), "sh", "-c", script]
        output, *lines = tool.engine.docker(*docker_run).splitlines()
        if output != (expected := tool.workload.expected_output(cell)):
            raise SandboxError(f"{tool.moving_tag(cell)} prints {output!r}, not {expected!r}")
        spans += [(float(start), float(end)) for start, end in map(str.split, lines)]
    return spans


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _report(results: list[dict[str, Result]]) -> str:
    rows, shares = [], {}
    for night, played in zip(NIGHTS, results, strict=True):
        if night is COLD:
            shares = {name: result.compiling / result.seconds for name, result in played.items()}
        times = [f"{played[name].seconds:.1f} s" if name in played else "" for name in TOOLS]
        targets = [
            _judge(peer, limit, played["nightly"].seconds / played[peer].seconds)
            for peer, limit in night.limits.items()
            if {"nightly", peer} <= played.keys()
        ]
        rows.append([night.name, night.builder, *times, "<br>".join(targets)])
    listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    note = f"Compiling, as a share of the cold night: {listed}. At least 90%: {verdict(min(shares.values()) >= 0.9)}."
    return f"{table(['night', 'builder', *TOOLS, 'targets'], rows)}\n{note}\n"


def _judge(peer: str, limit: float, ratio: float) -> str:
    if limit > 1:
        return f"at most {limit:.2f}x {peer}'s time: {verdict(ratio <= limit)} ({ratio:.2f}x)"
    factor = f"{1 / limit:.0f}x " if limit < 1 else ""
    return f"{factor}faster than {peer}: {verdict(ratio < limit)} ({1 / ratio:.2f}x)"
