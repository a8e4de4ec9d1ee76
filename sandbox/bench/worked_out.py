"""Works out what shards would gain, from the `.ninja_log` of a cold build and that of a build with only hits.

python -m sandbox.bench.worked_out COLD-LOG WARM-LOG
"""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

from sandbox.shipped import ROOT


def _rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text().splitlines() if not line.startswith("#")]


def read_log(path: Path) -> dict[str, float]:
    """The seconds that each object took."""
    return {name: (int(end) - int(start)) / 1000 for start, end, _, name, _ in _rows(path) if name.endswith(".o")}


def _other_seconds(path: Path) -> float:
    """What generating and linking took. A step has a row for each file that it makes."""
    steps = {(start, end, command) for start, end, _, name, command in _rows(path) if not name.endswith(".o")}
    return sum(int(end) - int(start) for start, end, _ in steps) / 1000


def parts(times: Mapping[str, float], shards: int) -> list[float]:
    """The seconds of each shard, as the shipped script deals the objects out."""
    part_of = runpy.run_path(str(ROOT / "dockerfiles/common/shard.py"))["part_of"]
    return [sum(times[name] for name in part_of(times, shard, shards)) for shard in range(shards)]


def main(cold: Path, warm: Path) -> None:
    objects, others = read_log(cold), _other_seconds(warm)
    compiles, hits = sum(objects.values()), sum(read_log(warm).values())
    print(f"{len(objects)} objects take {compiles:.0f} s, and {hits:.0f} s as hits; the other steps {others:.0f} s")
    for count in (8, 32):
        longest = max(parts(objects, count))
        path = (others + longest) + (others + hits)  # a shard links nothing, so this errs on the slow side
        print(
            f"{count} builders: {path:.0f} s, {(others + compiles) / path:.2f}x faster than one; "
            f"the longest shard has {longest * count / compiles:.2f}x their mean"
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
