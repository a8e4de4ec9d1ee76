import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nightly.build import shards
from nightly.config.lock import Lock
from nightly.records.record import CacheCounts, KeyParts, Record, Result, Shard
from nightly.support.clock import now
from tests.helpers import ROOT

SCRIPT = ROOT / "dockerfiles/common/shard.py"
part_of = runpy.run_path(str(SCRIPT))["part_of"]
SETUP = KeyParts(bases={"devel": "sha256:1"})


def shard(index=0, **fields):
    return Shard(cell="a", image="app", key="k", platform="linux/amd64", index=index, count=4, **fields)


def built(compiled, in_shards=0, inputs=SETUP):
    """A build of 100 files."""
    result = Result(
        cell="a", image="app", key="k", inputs=inputs, cache=CacheCounts(hits=100 - compiled, misses=compiled)
    )
    return result, Record(lock=Lock.at(now()), shards=[shard(cache=CacheCounts(hits=0, misses=in_shards))])


@pytest.mark.parametrize(
    ("earlier", "is_worth"),
    [
        ([], True),
        ([built(100)], False),
        ([built(2), built(3), built(100)], False),
        ([built(2), built(50), built(100)], True),
        ([built(0, in_shards=50), built(100)], True),
        ([built(1), built(1), built(1), built(90), built(100)], False),
        ([built(2, inputs=KeyParts(bases={"devel": "sha256:0"}))] * 2, True),
        ([built(100), built(1, inputs=KeyParts()), built(1, inputs=KeyParts())], False),
    ],
)
def test_shards_run_for_a_cold_build_and_where_nights_change_much(earlier, is_worth):
    assert shards.is_worth_sharding(SETUP, earlier) == is_worth


def test_a_shard_is_slow_only_beside_others_that_have_ended(monkeypatch):
    clock, shown = [0], []
    monkeypatch.setattr(shards.time, "monotonic", lambda: clock[0])
    progress = shards.ShardProgress(4, shown.append)
    progress.count(shard(3, builder="big"), "[5/9]")
    progress.end(shard(0, seconds=100))
    clock[0] = 1000
    assert not progress.is_slow(shard(3))
    progress.end(shard(1, seconds=450))
    assert progress.is_slow(shard(3)) and shown[-1] == "shards, 2 of 4 ended; 3 on big [5/9]"
    progress.end(shard(2, seconds=480))
    assert not progress.is_slow(shard(3))


def test_the_parts_are_level_in_cuda_files_and_the_same_in_every_cell():
    common = [f"cpu/{folder}/{number}.cpp.o" for folder in "abc" for number in range(100)]
    objects = [*common, *(f"cuda/{number}.{'cpp' if number % 8 else 'cu'}.o" for number in range(128))]
    parts = [part_of(objects, index, 8) for index in range(8)]
    assert sorted(name for part in parts for name in part) == sorted(objects)
    assert [sum(name.endswith(".cu.o") for name in part) for part in parts] == [2] * 8
    assert [part_of(common, index, 8) for index in range(8)] == [[n for n in part if n in common] for part in parts]


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_script_compiles_each_object_of_a_real_cmake_project_once(tmp_path, wrapped):
    tools = tmp_path / "bin"
    tools.mkdir()
    shutil.copy(Path(sys.executable).with_name("ninja"), tools)
    for number in range(5):
        (tmp_path / f"{number}.c").write_text('#include "made.h"\n')
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.20)
        project(p C)
        add_custom_command(OUTPUT made.h COMMAND touch made.h)
        add_library(p 0.c 1.c 2.c 3.c made.h)
        target_include_directories(p PRIVATE ${CMAKE_BINARY_DIR})
        add_library(unwanted EXCLUDE_FROM_ALL 4.c)
    """)
    compiled = []
    for index in (0, 1):
        configure = f"cmake -G Ninja -B {index}"
        script = (
            f"{SCRIPT} --run sh -c '{configure} && cmake --build {index}'"
            if wrapped
            else f"{configure} && {SCRIPT} {index}"
        )
        env = {"PATH": f"{tools}:{Path(sys.executable).parent}:/usr/bin:/bin", "SHARD": str(index), "SHARDS": "2"}
        subprocess.run(script, shell=True, cwd=tmp_path, env=env, check=True)
        compiled.append([path.name for path in tmp_path.glob(f"{index}/CMakeFiles/*.dir/*.o")])
    assert sorted(compiled[0] + compiled[1]) == [f"{number}.c.o" for number in range(4)] and len(compiled[0]) == 2
    assert not list(tmp_path.glob("*/*.a")) and [path.name for path in tools.iterdir()] == ["ninja"]
