"""Measure nightly and its peers. Markdown goes to standard output, progress to standard error."""

import argparse
import os
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandbox import Sandbox, SandboxError
from sandbox.bench import compression, entries, memory, nights, plan, quick_start, records, resolve
from sandbox.bench.report import table
from sandbox.host import containers

_FIGURES = {
    "entries": entries.measure,
    "records": records.measure,
    "resolve": resolve.measure,
    "plan": plan.measure,
    "memory": memory.measure,
}
_UNTIMED = ("entries", "records")  # these can share the machine
_PARTS = (*nights.TOOLS, *_FIGURES)
_EXTRAS = ("compression", "quick-start")  # these download real projects, and run only when named


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sandbox.bench", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=(*_PARTS, *_EXTRAS), default=_PARTS, help="a tool's nights, or another figure"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="size of every workload; targets are meant for 1")
    parser.add_argument("--rounds", type=int, default=2, help="samples of each short measurement (default 2)")
    parser.add_argument("--torch", default="torch==2.13.0", help="the wheel on which compression is measured")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work in this new folder and leave it behind")
    options = parser.parse_args()
    if options.scale <= 0 or options.rounds < 1:
        parser.error("--scale and --rounds must be positive")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists, and a cold night needs an empty registry")
    if obstacle := containers.why_needed():
        raise SandboxError(f"the benchmark runs its engines and registry outside containers, but {obstacle}")

    with tempfile.TemporaryDirectory(prefix="bench-") as scratch, Sandbox(options.keep or Path(scratch)) as box:
        tools = [name for name in nights.TOOLS if name in options.only]
        print(_conditions(box, options.scale), flush=True)
        rows: list[list[str]] = []
        if tools:
            times, rows = nights.measure(box, tools, options.scale, options.rounds)
            print(times, flush=True)

        def figure(name: str) -> list[str]:
            row = _FIGURES[name](box, options.scale, options.rounds)
            print(": ".join(row[:2]), file=sys.stderr)
            return row

        rows += [figure(name) for name in _FIGURES if name in options.only and name not in _UNTIMED]
        with ThreadPoolExecutor() as pool:
            rows += pool.map(figure, [name for name in _UNTIMED if name in options.only])
        if rows:
            print(table(["figure", "measured", "target"], rows), flush=True)
        if "compression" in options.only:
            print(compression.measure(box, options.torch))
        if "quick-start" in options.only:
            print(quick_start.measure(box, options.rounds))


def _conditions(box: Sandbox, scale: float) -> str:
    docker = box.docker("version", "--format", "{{.Server.Version}}").strip()
    buildx = box.docker("buildx", "version").split()[1]
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), {gigabytes:.0f} GiB; Docker {docker}, buildx {buildx}, "
        f"Python {platform.python_version()}; scale {scale:g}.\n"
    )


if __name__ == "__main__":
    try:
        main()
    except SandboxError as error:
        sys.exit(f"bench: {error}")
