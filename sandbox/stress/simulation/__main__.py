"""Plays seeded nights of overlapping runs, refreshes, scopes, prunes, holds, promotions, rollbacks, outages and kills.

python -m sandbox.stress.simulation [--nights N] [--seed S] [--without MEND]
"""

import argparse
import contextlib
import gc
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

from nightly.publish import tagging
from nightly.support.text import fingerprint
from sandbox.fakes.memory.registry import MemorySigner
from sandbox.stress.simulation.mends import WITHOUT
from sandbox.stress.simulation.nights import Nights

_NIGHTS_A_PROJECT = 25


def play(seed: int, count: int) -> tuple[Nights, list[str]]:
    """Plays one project up to the first night that breaks a promise, and gives what that night broke."""
    with tempfile.TemporaryDirectory(prefix="simulation-") as folder:
        nights = Nights(Path(folder), str(seed))
        with nights.world.installed(), mock.patch.object(tagging, "Signer", MemorySigner):
            for day in range(count):
                try:
                    broken = nights.play(day)
                except Exception:
                    broken = [traceback.format_exc()]
                if broken:
                    return nights, [f"seed {seed}, night {day + 1}: {promise}" for promise in broken]
    return nights, []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nights", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first project; each further one adds 1")
    parser.add_argument("--without", choices=WITHOUT, help="take this mend out, and stop when its own fault shows")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set is part of what a seed must fix
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    gc.set_threshold(50_000)  # as the command does
    tally, endings, failures, started = Counter[str](), [], 0, time.process_time()
    mend = WITHOUT.get(options.without)
    with mend.taken_out() if mend else contextlib.nullcontext():
        for seed, done in enumerate(range(0, options.nights, _NIGHTS_A_PROJECT), options.seed):
            nights, broken = play(seed, min(_NIGHTS_A_PROJECT, options.nights - done))
            tally += nights.tally
            endings.append(nights.world.seconds)
            if mend and (own := [promise for promise in broken if mend.fault in promise]):
                sys.exit(f"without {options.without}: {own[0]}")
            if broken:
                failures += 1
                print(broken[0], file=sys.stderr, flush=True)
    for name, count in [("nights", tally.pop("nights", 0)), *sorted(tally.items())]:
        print(f"{count:8} {name}")
    # Each request throws the dice for its time, so any other order of events ends at another moment.
    print(f"course {fingerprint(endings, 12)}")
    if failures:
        sys.exit(f"{failures} of {len(endings)} projects broke a promise")
    print(f"no wrong tag, no lost image, no finished build repeated; {time.process_time() - started:.0f} s of CPU")


if __name__ == "__main__":
    main()
