#!/usr/bin/env python3
"""Usage: shard.py BUILD-FOLDER [TARGET]...
       shard.py --run COMMAND...

Compiles part $SHARD (from 0) of $SHARDS of the objects that ninja would, and links nothing that they do not need.
The parts are levelled by the times of nights before $SHARD_NIGHT, which are kept in $CCACHE_DIR.

The second form is for a command that configures a project and builds it in one go, such as `pip wheel`. It runs that
command with this script in the place of ninja, and ends it once the part is compiled.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

TAKES_A_VALUE = ("-C", "-f", "-j", "-k", "-l", "-d", "-w")
# Without times, a file is taken to cost its bytes, and this many more for its headers.
BYTES_FOR_HEADERS = 30_000
FILES_OF_TIMES_KEPT = 200
TIMES = Path(os.environ.get("CCACHE_DIR", "/ccache"), "shard-times")
NIGHT = os.environ.get("SHARD_NIGHT", "")
# Python may add LC_CTYPE to its environment. ccache hashes that, so the build proper would miss every object.
ENVIRONMENT = dict(entry.split(b"=", 1) for entry in Path("/proc/self/environ").read_bytes().split(b"\0") if entry)


def earlier_times():
    """Each object's seconds. All shards must deal alike, so none reads what another has timed tonight."""
    times = {}
    for file in sorted(TIMES.glob("*.json")):
        if file.name.partition("_")[0] < NIGHT:
            times |= json.loads(file.read_text())
    return times


def keep_times(times):
    if not (NIGHT and TIMES.parent.is_dir()):
        return
    TIMES.mkdir(exist_ok=True)
    new = TIMES / f"{NIGHT}_{uuid.uuid4().hex}.part"
    new.write_text(json.dumps(times))
    new.rename(new.with_suffix(".json"))
    for file in sorted(TIMES.iterdir())[:-FILES_OF_TIMES_KEPT]:
        file.unlink(missing_ok=True)


def costs_of(sizes, times):
    """Seconds where they are known. The others go by the size of their source, at the known ones' rate."""
    guesses = {name: size + BYTES_FOR_HEADERS for name, size in sizes.items()}
    rate = statistics.median([times[name] / guess for name, guess in guesses.items() if name in times] or [1])
    return {name: times.get(name, guess * rate) for name, guess in guesses.items()}


def level(costs, shards):
    """Gives each object, the longest first, to the part that has least so far."""
    parts, loads = [[] for _ in range(shards)], [0] * shards
    for name in sorted(costs, key=lambda name: (-costs[name], name)):
        lightest = loads.index(min(loads))
        parts[lightest].append(name)
        loads[lightest] += costs[name]
    return parts


def deal(sizes, times, shards):
    """Takes each object's name with the size of its source, and gives each shard's objects in their order."""
    # CUDA goes first and apart: it costs far more for its size, and cells that differ in it agree on all other files.
    cuda = {name: size for name, size in sizes.items() if name.endswith(".cu.o")}
    others = {name: size for name, size in sizes.items() if name not in cuda}
    cuda_parts, other_parts = level(costs_of(cuda, times), shards), level(costs_of(others, times), shards)
    return [first + then for first, then in zip(reversed(cuda_parts), other_parts, strict=True)]


class Ninja:
    """One build folder."""

    def __init__(self, program, options):
        self.command = [program, *options]

    def tool(self, *arguments):
        return os.fsdecode(subprocess.check_output([*self.command, "-t", *arguments], env=ENVIRONMENT))

    def compiles(self, targets):
        """The entries of the compilation database for the objects that these targets need."""
        needed = set(re.findall(r'^"\w+" \[label="(.*\.o)"\]$', self.tool("graph", *targets), re.MULTILINE))
        return {entry["output"]: entry for entry in json.loads(self.tool("compdb", "-x")) if entry["output"] in needed}

    def make_inputs_of(self, objects, jobs):
        """Makes what these objects wait for, such as generated headers."""
        sections = re.findall(r"(?m)^  input: .*\n((?:    .*\n)*)", self.tool("query", *objects))
        inputs = set(re.findall(r"(?m)^    (?:\|\|? )?(.*)$", "".join(sections)))
        return subprocess.call([*self.command, "-j", str(jobs), "-k", "0", *sorted(inputs)], env=ENVIRONMENT)


def compile_one(entry):
    """Gives the finished command, and its seconds unless it was a hit."""
    Path(entry["directory"], entry["output"]).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile() as outcome:
        start = time.monotonic()
        done = subprocess.run(
            entry["command"],
            shell=True,
            cwd=entry["directory"],
            env=ENVIRONMENT | {b"CCACHE_STATSLOG": outcome.name},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        is_timed = not done.returncode and b"_cache_hit" not in outcome.read()
        return done, round(time.monotonic() - start, 2) if is_timed else None


def compile_in_order(entries, jobs):
    """ninja would choose its own order. Gives the number of failures, and the seconds of each real compile."""
    failures, times = 0, {}
    with ThreadPoolExecutor(jobs) as pool:
        names = {pool.submit(compile_one, entry): entry["output"] for entry in entries}
        for number, future in enumerate(as_completed(names), 1):
            done, seconds = future.result()
            failures += bool(done.returncode)
            if seconds is not None:
                times[names[future]] = seconds
            print(f"[{number}/{len(names)}] {'FAILED: ' if done.returncode else ''}{names[future]}")
            print(done.stdout.decode(errors="replace"), end="", flush=True)
    return failures, times


def size_of_source(entry):
    source = Path(entry["directory"], entry["file"])
    return source.stat().st_size if source.exists() else 0  # it is yet to be generated


def compile_part(program, arguments):
    """Takes ninja's own arguments, and gives an exit code."""
    options, targets, words = [], [], iter(arguments)
    for word in words:
        if word in TAKES_A_VALUE:
            options += [word, next(words)]
        else:
            (options if word.startswith("-") else targets).append(word)
    ninja, known = Ninja(program, options), earlier_times()
    compiles = ninja.compiles(targets)
    if not compiles:
        sys.exit("error: ninja knows of no object file for these targets")
    shard, shards = int(os.environ["SHARD"]), int(os.environ["SHARDS"])
    part = deal({name: size_of_source(entry) for name, entry in compiles.items()}, known, shards)[shard]
    timed = len(known.keys() & compiles.keys())
    print(f"shard {shard} of {shards} has {len(part)} of {len(compiles)} objects, of which {timed} have a known time")
    sys.stdout.flush()
    if not part:
        return 0
    jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
    code = ninja.make_inputs_of(part, jobs)
    failures, times = compile_in_order([compiles[name] for name in part], jobs)
    keep_times({name: known[name] for name in part if name in known} | times)
    return 1 if code or failures else 0


def run_around(command):
    """CMake notes the path of ninja in the build folder, so the stand-in takes the very place of the real one."""
    ninja = Path(shutil.which("ninja") or sys.exit("error: ninja is not on the PATH")).resolve()
    with tempfile.TemporaryDirectory() as folder:
        real, ended = ninja.with_name("ninja.real"), Path(folder, "exit-code")
        ninja.rename(real)
        try:
            ninja.write_text(
                f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).resolve()}" --as-ninja "{real}" "{ended}" "$@"\n'
            )
            ninja.chmod(0o755)
            subprocess.call(command, env=ENVIRONMENT)
        finally:
            real.replace(ninja)
        return int(ended.read_text()) if ended.exists() else "error: the command ended before it asked ninja to build"


def is_called_by_configuring_or_building(real):
    """Whether this ninja serves CMake's probes or FetchContent, or a step of the build, and is not the build itself."""
    process = os.getppid()
    while process > 1:
        words = Path(f"/proc/{process}/cmdline").read_bytes().decode(errors="replace").split("\0")
        if words[0] == real or (Path(words[0]).name == "cmake" and "--build" not in words):
            return True
        process = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
    return False


def stand_in(real, ended, *arguments):
    if {"--version", "-t"} & set(arguments) or is_called_by_configuring_or_building(real):
        os.execve(real, [real, *arguments], ENVIRONMENT)
    Path(ended).write_text(str(compile_part(real, arguments)))
    return "the shard is done; this error only ends the command round it"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        sys.exit(run_around(sys.argv[2:]))
    if sys.argv[1:2] == ["--as-ninja"]:
        sys.exit(stand_in(*sys.argv[2:]))
    sys.exit(compile_part("ninja", ["-C", *sys.argv[1:]]) if sys.argv[1:] else __doc__)
