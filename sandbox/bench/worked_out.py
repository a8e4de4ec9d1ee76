"""Works out from a `.ninja_log` how level the shards of that build would be. Run it with the log's path."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

from sandbox.shipped import ROOT


def read_log(path: Path) -> dict[str, float]:
    """The seconds that each object took."""
    rows = [line.split("\t") for line in path.read_text().splitlines() if not line.startswith("#")]
    return {name: (int(end) - int(start)) / 1000 for start, end, _, name, _ in rows if name.endswith(".o")}


def parts(times: Mapping[str, float], shards: int) -> list[float]:
    """The seconds of each shard, as the shipped script deals the objects out."""
    part_of = runpy.run_path(str(ROOT / "dockerfiles/common/shard.py"))["part_of"]
    return [sum(times[name] for name in part_of(times, shard, shards)) for shard in range(shards)]


if __name__ == "__main__":
    objects = read_log(Path(sys.argv[1]))
    print(f"{len(objects)} objects, {sum(objects.values()):.0f} s")
    for count in (8, 32):
        longest, total = max(parts(objects, count)), sum(objects.values())
        print(f"{count} shards: the longest has {longest:.0f} s, {longest * count / total:.2f}x their mean")
