#!/usr/bin/env python3
"""Usage: shard.py BUILD-FOLDER [TARGET]...
       shard.py --run COMMAND...

Compiles part $SHARD (from 0) of $SHARDS of the objects that ninja would, and links nothing that they do not need.

The second form is for a command that configures a project and builds it in one go, such as `pip wheel`. It runs that
command with this script in the place of ninja, and ends it once the part is compiled.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

TAKES_A_VALUE = ("-C", "-f", "-j", "-k", "-l", "-d", "-w")


def kind(name):
    """Files of one kind and folder cost about alike, whereas a CUDA file can cost a hundred C++ files."""
    folder, _, file = name.rpartition("/")
    return Path(file).with_suffix("").suffix, folder


def part_of(objects, shard, shards):
    """Deals each kind out in turn. A file that only some cells have moves no file of another folder."""
    part = []
    for (suffix, folder), names in itertools.groupby(sorted(objects, key=lambda name: (kind(name), name)), kind):
        first = zlib.crc32(f"{folder}{suffix}".encode())
        part += [name for turn, name in enumerate(names, first) if turn % shards == shard]
    return part


def compile_part(ninja, arguments):
    """Takes ninja's own arguments, and gives its exit code."""
    options, targets, words = [], [], iter(arguments)
    for word in words:
        if word in TAKES_A_VALUE:
            options += [word, next(words)]
        else:
            (options if word.startswith("-") else targets).append(word)
    graph = subprocess.run([ninja, *options, "-t", "graph", *targets], stdout=subprocess.PIPE, text=True, check=True)
    objects = set(re.findall(r'^"\w+" \[label="(.*\.o)"\]$', graph.stdout, re.MULTILINE))
    if not objects:
        sys.exit("error: ninja knows of no object file for these targets")
    shard, shards = int(os.environ["SHARD"]), int(os.environ["SHARDS"])
    part = part_of(objects, shard, shards)
    print(f"shard {shard} of {shards} has {len(part)} of {len(objects)} objects", flush=True)
    if "MAX_JOBS" in os.environ:
        options += ["-j", os.environ["MAX_JOBS"]]
    # The heavy ones first, so that none is left to run alone at the end.
    part.sort(key=lambda name: kind(name)[0] != ".cu")
    return subprocess.call([ninja, *options, "-k", "0", *part]) if part else 0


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
            subprocess.call(command)
        finally:
            real.replace(ninja)
        return int(ended.read_text()) if ended.exists() else "error: the command ended before it asked ninja to build"


def stand_in(real, ended, *arguments):
    # CMake also asks ninja for its version and its tools, and has it build small probes.
    is_probe = re.search(r"/CMakeFiles/(CMakeScratch|CMakeTmp)|/_CMakeLTOTest", os.getcwd())
    if is_probe or {"--version", "-t"} & set(arguments) or any(word.startswith("cmTC_") for word in arguments):
        os.execv(real, [real, *arguments])
    Path(ended).write_text(str(compile_part(real, arguments)))
    return "the shard is done; this error only ends the command round it"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        sys.exit(run_around(sys.argv[2:]))
    if sys.argv[1:2] == ["--as-ninja"]:
        sys.exit(stand_in(*sys.argv[2:]))
    sys.exit(compile_part("ninja", ["-C", *sys.argv[1:]]) if sys.argv[1:] else __doc__)
