"""shard.py on the real CMake and ninja."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

SCRIPT = ROOT / "dockerfiles/common/shard.py"
deal = runpy.run_path(str(SCRIPT))["deal"]


def test_few_objects_in_many_folders_are_level():
    sizes = {f"folder{number % 23}/{number}.cpp.o": 5000 for number in range(54)}
    assert sorted(map(len, deal(sizes, {}, 8))) == [6] * 2 + [7] * 6


def test_known_times_level_the_parts_and_the_longest_start_first():
    times = {f"{number}.cpp.o": 60 if number < 3 else 1 + number % 9 for number in range(200)}
    parts = deal(dict.fromkeys([*times, "new.cpp.o"], 0), times, 8)
    loads = [sum(times.get(name, 5) for name in part) for part in parts]
    assert max(loads) - min(loads) <= 1
    assert sorted(times[part[0]] for part in parts)[-3:] == [60] * 3


def test_cuda_files_are_level_and_first_and_move_no_other_file():
    common = {f"{number}.cpp.o": number * 100 for number in range(300)}
    parts = deal(common | {f"{number}.cu.o": 10 for number in range(16)}, {}, 8)
    assert all(name.endswith(".cu.o") for part in parts for name in part[:2])
    assert [part[2:] for part in parts] == deal(common, {}, 8)


@pytest.fixture
def shard(tmp_path):
    """Runs one shard of a project of four objects in a new build folder, and gives the sources that it compiled."""
    tools = tmp_path / "bin"
    tools.mkdir()
    (tmp_path / "cache").mkdir()
    shutil.copy(Path(sys.executable).with_name("ninja"), tools)
    (tools / "launcher").write_text(f'#!/bin/sh\necho "$* locale=$LC_CTYPE" >>{tmp_path}/commands; exec "$@"\n')
    (tools / "launcher").chmod(0o755)
    for number in range(5):
        (tmp_path / f"{number}.c").write_text('#include "made.h"\n' + " " * number)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.20)
        project(p C)
        include(more.cmake OPTIONAL)
        set(CMAKE_C_COMPILER_LAUNCHER launcher)
        add_custom_command(OUTPUT made.h COMMAND touch made.h)
        add_library(p 0.c 1.c 2.c 3.c made.h)
        target_include_directories(p PRIVATE ${CMAKE_BINARY_DIR})
        add_library(unwanted EXCLUDE_FROM_ALL 4.c)
    """)
    cmake = next(Path(sys.prefix).glob("lib/*/site-packages/cmake/data/bin"))  # its script in bin/ is Python's too

    def run(index, count=2, wrapped=False, night=""):
        shutil.rmtree(tmp_path / "build", ignore_errors=True)
        (tmp_path / "commands").write_text("")
        configure = "cmake -G Ninja -B build"
        script = f"{configure} && {SCRIPT} build"
        if wrapped:
            script = f"{SCRIPT} --run sh -c '{configure} && cmake --build build'"
        env = {"PATH": f"{tools}:{cmake}:{Path(sys.executable).parent}:/usr/bin:/bin", "MAX_JOBS": "1"}
        env |= {"SHARD": str(index), "SHARDS": str(count), "SHARD_NIGHT": night, "CCACHE_DIR": str(tmp_path / "cache")}
        subprocess.run(script, shell=True, cwd=tmp_path, env=env, check=True)
        return re.findall(r"/(\d)\.c locale=$", (tmp_path / "commands").read_text(), re.MULTILINE)

    return run


@pytest.mark.parametrize("wrapped", [False, True])
def test_each_object_is_compiled_once_and_in_the_locale_of_the_build(tmp_path, shard, wrapped):
    assert [shard(index, wrapped=wrapped) for index in (0, 1)] == [["3", "0"], ["2", "1"]]
    assert not list(tmp_path.glob("build/*.a"))
    assert sorted(path.name for path in (tmp_path / "bin").iterdir()) == ["launcher", "ninja"]


def test_the_times_of_earlier_nights_decide_and_tonights_do_not(tmp_path, shard):
    shard(0, count=1, night="1")
    (file,) = tmp_path.glob("cache/shard-times/*")
    times = json.loads(file.read_text())
    assert len(times) == 4
    file.write_text(json.dumps({name: 100 if name.endswith("/1.c.o") else 1 for name in times}))
    assert [shard(index, night="2") for index in (0, 1)] == [["1"], ["0", "2", "3"]]
    assert shard(0, night="1") == ["3", "0"]  # last, since it adds measured times to those made up above


def test_a_project_that_fetches_and_builds_others_goes_on(tmp_path, shard):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/CMakeLists.txt").write_text("cmake_minimum_required(VERSION 3.20)\nproject(o NONE)\n")
    (tmp_path / "more.cmake").write_text("""
        include(FetchContent)
        include(ExternalProject)
        FetchContent_Declare(fetched URL ${CMAKE_SOURCE_DIR}/other)
        FetchContent_MakeAvailable(fetched)
        ExternalProject_Add(external SOURCE_DIR ${CMAKE_SOURCE_DIR}/other INSTALL_COMMAND "")
        cmake_language(DEFER CALL add_dependencies p external)
    """)
    assert shard(0, wrapped=True) == ["3", "0"]
