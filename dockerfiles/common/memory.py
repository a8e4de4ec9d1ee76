#!/usr/bin/env -S python3 -S
"""Usage: memory.py COMPILER ARGUMENT...

Runs a compiler once its memory is free. A few files need several times that of the rest, so a build starts as many jobs
as usual files allow, and a file that matches HEAVY_FILES waits for more. Extras that compile side by side take turns
here too. ccache calls this only for a miss.
"""

import fcntl
import os
import re
import sys
import time

HEAVY_GIB = 5
QUEUE = 0  # this byte of MEMORY_LOCKS is locked by the first in line, and each later one stands for a GiB


def take(needed, total):
    """Waits for that many GiB. They stay locked until the compiler, which inherits the locks, has ended."""
    locks = os.open(os.environ["MEMORY_LOCKS"], os.O_CREAT | os.O_WRONLY)
    os.set_inheritable(locks, True)
    fcntl.lockf(locks, fcntl.LOCK_EX, 1, QUEUE)
    held = set()
    while True:
        for gib in range(1, total + 1):
            try:
                fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, gib)
            except BlockingIOError:
                continue
            held.add(gib)
            if len(held) == needed:
                fcntl.lockf(locks, fcntl.LOCK_UN, 1, QUEUE)
                return
        time.sleep(0.05)


def main(command):
    jobs = int(os.environ["MAX_JOBS"])
    # A MAX_JOBS that the user set is believed.
    total = max(int(os.environ["GIB_IN_ALL"]), jobs * int(os.environ["GIB_PER_JOB"]))
    # A link, or a probe in C, is too small to wait behind long compiles.
    if sources := [word for word in command if re.search(r"\.(cu|cc|cpp|cxx)$", word)]:
        is_heavy = re.search(os.environ.get("HEAVY_FILES") or "^$", sources[0])
        take(min(total, max(total // jobs, HEAVY_GIB if is_heavy else 0)), total)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
