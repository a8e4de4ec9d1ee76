"""Holds and culprits through the command line, on BuildKit. tests/night/test_holds.py has the decisions."""

import pytest
import yaml

from tests.helpers.lab import places, statuses, wait_until

DOCKERFILE = """\
FROM base
RUN --mount=from=other,target=/src cp /src/news / && sh /src/build.sh
RUN --mount=from=up,target=/src sh /src/build.sh && cat /proc/sys/kernel/random/uuid > /token
"""
BROKEN = {"build.sh": "echo 'kernel.cpp:3:1: error: no such type'; exit 1\n"}


def with_other(lab):
    other = lab.repo("other")
    other.commit({"news": "old", "build.sh": "true\n"})
    lab.config["sources"]["other"] = {"git": other.url}
    lab.config["recover"] = {"hold": "7d", "bisect": True}
    lab.app["sources"].append("other")
    lab.write("app/Dockerfile", DOCKERFILE)
    return other


def test_the_workflows_jobs_hold_a_shared_image_and_name_the_culprit_whose_revert_line_works(lab):
    other = with_other(lab)
    del lab.app["args"]
    lab.cells(1, 2)
    lab.add_child("echo $N")["args"] = {"N": "${{ matrix.n }}"}
    good = lab.night()["lock"]["sources"]["up"]["commit"]
    lab.up.commit({"noise": "1"})
    culprit = lab.up.commit(BROKEN, "Rename a type")
    other.commit({"news": "fresh"})

    lab.run("resolve", "--date", lab.next_date(), "-o", "lock.json")
    lab.run("build", "--lock", "lock.json", "--shared", "only", "--state", "shared")
    for cell in ("v-1", "v-2"):
        lab.run("build", "--lock", "lock.json", "--shared", "never", "--cell", cell, "--state", cell)
    night = lab.json("verdict", "--lock", "lock.json")

    assert set(statuses(night).values()) <= {"built", "reused"}
    for image in night["images"]:
        assert (image["held"]["up"]["commit"], image["held"]["up"]["culprit"]) == (good, culprit)
    assert lab.read(f"{lab.registry}/child:v-2-26010205", "/news") == "fresh"
    replay = lab.json("build", "--night", "26010205")
    assert [image["digest"] for image in replay["images"]] == [image["digest"] for image in night["images"]]

    lab.config["sources"]["up"]["patches"] = yaml.safe_load(night["images"][0]["culprit"]["revert"])
    assert not any(image["held"] for image in lab.night()["images"])


@pytest.mark.smoke
def test_a_night_with_a_hold_and_a_bisection_tries_its_builder_once(lab, proxy):
    with_other(lab)
    lab.night()
    lab.up.commit({"noise": "1"})
    culprit = lab.up.commit(BROKEN)
    proxy.tagged.clear()
    (app,) = lab.night()["images"]
    assert app["held"]["up"]["culprit"] == culprit
    assert sum(tag.startswith("probe-") for _, tag, _ in proxy.tagged) == 1


def test_a_kill_in_mid_recovery_leaves_the_tags_alone_and_failed_goes_on(lab):
    other = with_other(lab)
    lab.app["checks"] = {"works": {"run": "test ! -e /bug"}}
    before = places(lab.night())["v-1", "app"]["digest"]
    culprit = lab.up.commit({"build.sh": "touch /bug\n"})
    other.commit({"news": "fresh"})
    lab.app["checks"]["slow"] = {"run": "test -e /bug || ! grep -q fresh /news || sleep 3"}
    log = lab.folder / "night.log"
    with log.open("w") as file:
        process = lab.start("build", "--date", lab.next_date(), stderr=file)
    wait_until(lambda: len([tag for tag in lab.tags("app") if tag.startswith("nightly-key-")]) == 4)
    process.kill()
    process.wait()
    assert lab.digest("app", "v-1") == before
    built = {lab.digest("app", tag) for tag in lab.tags("app")}

    (app,) = lab.json("build", "--failed")["images"]

    assert app["digest"] in built - {before} and lab.digest("app", "v-1") == app["digest"]
    assert (list(app["held"]), app["culprit"]["commit"]) == (["up"], culprit)
