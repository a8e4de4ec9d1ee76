"""One build's compiling spreads over two real engines."""

import json
import re
import threading
from pathlib import Path

import pytest

from sandbox.images import bases
from sandbox.services.engine import Engine
from tests.helpers.lab import wait_until
from tests.helpers.sharded import FILES, use_shards


@pytest.fixture
def second(lab, tmp_path):
    with Engine(tmp_path / "second") as engine:
        lab.box.remote_builder(lab.name, engine)
        lab.config["build"]["builders"] = ["default", lab.name]
        yield engine


def compiles(lab):
    logs = lab.folder.glob("**/logs/*/*/*.log")
    return sorted(name for log in logs for name in re.findall(r"\d compiled (\S+)", log.read_text()))


def files(lab, record):
    command = "cd /out && md5sum *"
    return [
        lab.box.docker("run", "--rm", "--network=none", one["reference"], "sh", "-c", command)
        for one in record["images"]
    ]


def test_two_cells_compile_a_common_file_once_and_get_the_files_of_an_unsharded_build(lab, second):
    use_shards(lab, 2)
    lab.cells(1, 2)
    record = lab.night()
    assert compiles(lab) == sorted([*FILES, "own-1", "own-2"])
    assert {(shard["status"], shard["builder"]) for shard in record["shards"]} == {
        ("built", "default"),
        ("built", lab.name),
    }
    assert not any("compiled" in Path(image["log"]).read_text() for image in record["images"])

    del lab.config["build"]["builders"]
    alone = lab.night("--registry", f"{lab.registry}/alone")
    assert alone["shards"] == [] and files(lab, alone) == files(lab, record)


def test_a_shard_that_is_killed_or_fails_costs_only_time(lab, second, steps):
    use_shards(lab, 3, before=f'if [ "$SHARD" ]; then {steps.call("shard")}; [ $SHARD != 2 ] || exit 1; fi')
    gate = steps.held["shard"] = threading.Event()
    night = lab.start("build", "--json", "--date", lab.next_date())
    wait_until(lambda: len(steps.ran) == 2)
    second.kill()
    gate.set()
    record = json.loads(night.communicate()[0])
    assert night.returncode == 0 and "failed" in {shard["status"] for shard in record["shards"]}
    assert [shard["status"] for shard in record["shards"] if shard["builder"] == lab.name] == ["failed"]
    del lab.config["build"]["builders"]
    assert files(lab, record) == files(lab, lab.night("--registry", f"{lab.registry}/alone"))


def test_shards_as_separate_runs_leave_the_build_nothing_to_compile(lab):
    use_shards(lab, 8)
    lab.run("resolve", "-o", "lock.json")
    lab.config["lanes"], lab.app["checks"] = {"gpu": {"gpus": "all"}}, {"cuda": {"run": "true", "lane": "gpu"}}
    for index in (0, 1):
        record = lab.json("build", "--lock", "lock.json", "--shard", f"{index}/2")
        assert (record["images"], [shard["index"] for shard in record["shards"]]) == ([], [index])
    assert not lab.tags("app")
    del lab.app["checks"]
    lab.run("build", "--lock", "lock.json")
    assert compiles(lab) == sorted([*FILES, "own-1"])
    assert "shard 1 of 2: built" in lab.run("verdict", "--lock", "lock.json").stdout
    assert lab.json("build", "--lock", "lock.json", "--shard", "0/2")["shards"] == []
    assert "less than N" in lab.run("build", "--shard", "2/2", code=2).stderr


def test_a_bisection_builds_a_commit_on_each_builder(lab, second):
    lab.night()
    commits = [lab.up.commit({"build.sh": f"echo {number}; exit {int(number >= 4)}"}) for number in range(9)]
    lab.night(code=1)
    done = lab.run("bisect", "--cell", "v-1", "--json")
    assert json.loads(done.stdout)["commit"] == commits[4]
    rounds = re.findall(r"(?:.*bisect: up \w+: .*\n)+", done.stderr)
    assert [one.count("\n") for one in rounds] == [2, 2]
    assert {"default", lab.name} == set(re.findall(r"v-1 app \(bisect \d+\): building on (\S+)", done.stderr))


WITH_CCACHE = """\
FROM base AS part
ARG SHARD SHARDS
RUN --mount=from=up,target=/src --mount=type=cache,id=objects,target=/ccache CCACHE_DIR=/ccache sh /src/build.sh

FROM base AS build
RUN --mount=from=up,target=/src --mount=type=cache,id=objects,target=/ccache CCACHE_DIR=/ccache sh /src/build.sh

FROM scratch
COPY --from=build /a.o /
"""


def test_what_ccache_cannot_give_back_is_said(lab):
    use_shards(lab, 2)
    lab.app |= {"bases": {"base": bases.cpu(lab.box)}, "checks": {}}
    lab.write("app/Dockerfile", WITH_CCACHE)
    with_header = "ccache gcc -x c-header -c a.h && ccache gcc -include a.h -c a.c -o b.o"
    lab.up.commit({"build.sh": f"touch a.h; echo 'int a;' >a.c; ccache gcc -O${{SHARD:-2}} -c a.c && {with_header}"})
    lab.run("resolve", "-o", "lock.json")
    lab.run("build", "--lock", "lock.json", "--shard", "0/2")
    said = "\n".join(lab.json("build", "--lock", "lock.json")["warnings"])
    assert "but its build found only 0 in the cache" in said
    assert "-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON" in said


def test_separate_runs_of_one_night_tell_their_shards_the_same_night(lab):
    use_shards(lab, 2, before='echo "night=$SHARD_NIGHT"')
    lab.write("app/Dockerfile", (lab.folder / "app/Dockerfile").read_text().replace("SHARDS\n", "SHARDS SHARD_NIGHT\n"))
    for index, minute in enumerate(("00", "59")):
        (shard,) = lab.json("build", "--date", f"2026-01-01T05:{minute}Z", "--shard", f"{index}/2")["shards"]
        assert "night=26010105\n" in Path(shard["log"]).read_text()
