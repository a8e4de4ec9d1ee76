"""The nights, played by each tool in turn, and the targets that they are held to."""

import itertools
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, cast

from sandbox import Sandbox
from sandbox.bench import ccache_server, cli, toolchain
from sandbox.bench.report import megabytes, table, verdict
from sandbox.bench.tools import Bake, CcacheServer, Limit, Nightly, Tool
from sandbox.bench.traffic import Traffic
from sandbox.bench.workload import Workload
from sandbox.host.process import run
from sandbox.services.engine import Engine

TOOLS = ("nightly", "server", "bake", "limit")
_AT_ONCE = "server, cells at once"
_KEPT_NIGHTS = 10


class Night(NamedTuple):
    """A kind of night. The limits name its peers, and the most that nightly may take as a multiple of their time."""

    changed: float
    builder: str
    limits: dict[str, float | None]

    @property
    def name(self) -> str:
        return "cold" if self.builder == "empty" else f"{self.changed:.0%}"


# The large changes come first on wiped builders, so that the nights after them show what they leave to download.
NIGHTS = (
    Night(1, "empty", {"server": None, "bake": 1 / 2}),
    Night(0.02, "kept", {"bake": 1.25}),
    Night(0.2, "kept", {"bake": 1}),
    Night(0.6, "kept", {"bake": 1}),
    Night(0.6, "wiped", {"server": None}),
    Night(0.2, "wiped", {"server": None}),
    Night(0.02, "wiped", {"server": None}),
)


@dataclass(frozen=True)
class Sample:
    """One night of one tool. The bytes are counted for nightly only."""

    seconds: float
    core_seconds: float
    compiles: int
    distinct: int
    new_bytes: int
    uploaded: int = 0
    downloaded: int = 0


class Contest:
    """The tools, and what each night has shown so far."""

    def __init__(self, box: Sandbox, tools: dict[str, Tool], limit: Limit | None, rounds: int) -> None:
        self._tools, self._limit, self._rounds = tools, limit, rounds
        self._clock = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day) for day in itertools.count())
        self._traffic = Traffic(box, "nightly/nightly-cache")
        self.samples: dict[tuple[str, str, str], list[Sample]] = defaultdict(list)
        self.disk_growth = 0

    def play(self) -> None:
        """The tools take turns, since a shared machine's speed drifts."""
        for night in NIGHTS:
            for _ in range(self._rounds if night.changed < 0.1 else 1):
                for name in ("nightly", *night.limits):
                    self._one(name, night)
            if "server" in night.limits and night.changed < 0.1:
                self._one(_AT_ONCE, night)
            if self._limit and night.builder != "wiped":
                self._outside_containers(self._limit, night)
            if "nightly" in self._tools and night is NIGHTS[0]:
                self.disk_growth = -self._disk()
            if "nightly" in self._tools and night is NIGHTS[3]:
                while len(self.of_nightly("kept")) < _KEPT_NIGHTS:
                    self._one("nightly", NIGHTS[1])
                self.disk_growth += self._disk()

    def of_nightly(self, *builders: str) -> list[Sample]:
        """Returns nightly's samples on these kinds of builder."""
        found = [some for (tool, _, builder), some in self.samples.items() if tool == "nightly" and builder in builders]
        return [sample for some in found for sample in some]

    def _one(self, name: str, night: Night) -> None:
        if not (tool := self._tools.get(name.partition(",")[0])):
            return
        if isinstance(tool, CcacheServer):
            tool.at_once = name == _AT_ONCE
        workload = cast(Workload, tool.workload)
        if night.builder != "empty":
            workload.change(night.changed)
        if night.builder != "kept":
            tool.wipe()
        os.sync()  # or one tool would pay for writing out another's files
        times = _timed(lambda: tool.night(next(self._clock)))
        changed, traffic = workload.changed, self._traffic.since_last_call() if name == "nightly" else ()
        distinct, new_bytes = len(workload.compiles(changed)), workload.object_bytes(changed)
        self._note(name, night, Sample(*times, tool.compiles(), distinct, new_bytes, *traffic))

    def _outside_containers(self, limit: Limit, night: Night) -> None:
        if night.builder != "empty":
            limit.workload.change(night.changed)
        os.sync()
        distinct = len(limit.workload.compiles(limit.workload.changed))
        self._note("limit", night, Sample(*_timed(limit.night), distinct, distinct, 0))

    def _note(self, name: str, night: Night, sample: Sample) -> None:
        self.samples[name, night.name, night.builder].append(sample)
        print(f"{name}: {night.name}, {night.builder}: {sample}", file=sys.stderr)

    def _disk(self) -> int:
        return int(run("du", "-s", "--block-size=1", self._tools["nightly"].engine.folder / "data").split()[0])


def _timed(night: Callable[[], None]) -> tuple[float, float]:
    """Returns the wall clock and the whole machine's processor time, since the engine works outside the tool."""

    def busy() -> float:
        user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
        return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")

    before = busy()
    return cli.timed(night), busy() - before


def measure(box: Sandbox, names: Collection[str], scale: float, rounds: int) -> tuple[str, list[list[str]]]:
    """Plays the nights, and returns the table of their times and the rows of the figures that are counts."""
    bases = {"devel": toolchain.push(box), "runtime": box.busybox()}
    with ExitStack() as stack:
        tools: dict[str, Tool] = {}
        for name, kind in (("nightly", Nightly), ("server", CcacheServer), ("bake", Bake)):
            if name in names:
                engine = stack.enter_context(Engine(box.folder / "engines" / name))
                tools[name] = kind(name, box, engine, Workload(box, name, scale), bases)
        if isinstance(server := tools.get("server"), CcacheServer):
            server.address = stack.enter_context(ccache_server.serve())
        limit = Limit(Workload(box, "limit", scale), box.folder / "limit") if "limit" in names else None
        contest = Contest(box, tools, limit, rounds)
        contest.play()
    return _times(contest), _counts(contest) if "nightly" in tools else []


def _times(contest: Contest) -> str:
    def median(tool: str, night: Night) -> list[float] | None:
        builder = "kept" if tool == "limit" and night.builder == "wiped" else night.builder
        if not (samples := contest.samples.get((tool, night.name, builder))):
            return None
        figures = [(sample.seconds, sample.core_seconds, sample.compiles) for sample in samples]
        return [statistics.median(column) for column in zip(*figures, strict=True)]

    rows = []
    for night in sorted(NIGHTS, key=lambda night: (night.builder, night.changed)):
        found = {tool: result for tool in (*TOOLS, _AT_ONCE) if (result := median(tool, night))}
        shown = {tool: f"{wall:.1f} s ({cpu:.0f}; {compiles:g})" for tool, (wall, cpu, compiles) in found.items()}
        if _AT_ONCE in found:
            shown["server"] += f"; at once {shown[_AT_ONCE]}"
            found["server"] = min(found["server"], found[_AT_ONCE])
        targets = [
            f"at most {limit:g}x {peer}: {verdict(ratio <= limit)} ({ratio:.2f}x)"
            for peer, limit in night.limits.items()
            if limit and {"nightly", peer} <= found.keys()
            for ratio in [found["nightly"][0] / found[peer][0]]
        ]
        rows.append([night.name, night.builder, *(shown.get(tool, "") for tool in TOOLS), "<br>".join(targets)])
    return table(["night", "builder", *TOOLS, "target"], rows)


def _counts(contest: Contest) -> list[list[str]]:
    every, kept, wiped = (contest.of_nightly(*kinds) for kinds in (("empty", "kept", "wiped"), ("kept",), ("wiped",)))
    compiles = max(sample.compiles / sample.distinct for sample in every)
    uploads = max(sample.uploaded / sample.new_bytes for sample in every)
    used, most = every[0].new_bytes, max(sample.downloaded for sample in wiped)
    on_kept, new = sum(sample.downloaded for sample in kept), sum(sample.new_bytes for sample in kept)
    overall = sum(sample.uploaded for sample in every) / sum(sample.new_bytes for sample in every)
    return [
        [
            f"compiles, in the worst of {len(every)} nights",
            f"{compiles:.2f}x the distinct ones",
            f"at most 1.05x: {verdict(compiles <= 1.05)}",
        ],
        [
            "cache bytes uploaded",
            f"{uploads:.2f}x the new entries in the worst night, {overall:.2f}x in all",
            f"at most 1.2x: {verdict(uploads <= 1.2)}",
        ],
        ["cache bytes downloaded, kept builder", f"{on_kept:,} in {len(kept)} nights", f"none: {verdict(not on_kept)}"],
        [
            "cache bytes downloaded, wiped builder",
            f"{megabytes(most)} in the worst night, {most / used:.2f}x what the night before used",
            f"at most 1.5x: {verdict(most <= 1.5 * used)}",
        ],
        [
            f"a kept builder's disk, over {len(kept)} nights",
            f"grew by {megabytes(contest.disk_growth)}, {contest.disk_growth / new:.2f}x the new entries",
            f"at most 2x: {verdict(contest.disk_growth <= 2 * new)}",
        ],
    ]
