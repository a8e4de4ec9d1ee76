"""Plays seeded nights of overlapping runs, refreshes, scopes, prunes, holds, promotions, rollbacks, outages and kills.

python -m sandbox.stress.simulation [--nights N] [--seed S] [--without MEND]
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from nightly.publish import tagging
from sandbox.fakes.memory.registry import MemorySigner
from sandbox.stress.simulation.mends import WITHOUT
from sandbox.stress.simulation.nights import Broken, Nights

_NIGHTS_A_PROJECT = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nights", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first project; each further one adds 1")
    parser.add_argument("--without", choices=WITHOUT, help="take this mend out")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set is part of what a seed must fix
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    tally, started = Counter[str](), time.process_time()
    with WITHOUT[options.without]() if options.without else contextlib.nullcontext():
        for seed, done in enumerate(range(0, options.nights, _NIGHTS_A_PROJECT), options.seed):
            with tempfile.TemporaryDirectory(prefix="simulation-") as folder:
                nights = Nights(Path(folder), str(seed))
                with nights.world.installed(), mock.patch.object(tagging, "Signer", MemorySigner):
                    for day in range(min(_NIGHTS_A_PROJECT, options.nights - done)):
                        try:
                            nights.play(day)
                        except Broken as error:
                            sys.exit(f"seed {seed}, night {day + 1}: {error}")
            tally += nights.tally
    for name, count in [("nights", tally.pop("nights")), *sorted(tally.items())]:
        print(f"{count:8} {name}")
    print(f"no wrong tag, no lost image, no finished build repeated; {time.process_time() - started:.0f} s of CPU")


if __name__ == "__main__":
    main()
