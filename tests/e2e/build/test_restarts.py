"""Signals, kills, and two runs on one state folder."""

import json
import signal
import threading

import pytest

from nightly.records.store import Store
from nightly.support.state import State
from tests.helpers.lab import places, statuses, wait_until


def stored(lab, date="26010105"):
    return Store.of_registry("nightly", f"{lab.box.registry}/{lab.name}").records.night(date)


def containers(lab):
    owner = State((lab.folder / ".nightly").resolve()).owner
    return lab.box.docker("ps", "--all", "--quiet", "--filter", f"label=nightly.owner={owner}").split()


def reach(process, condition):
    wait_until(lambda: condition() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()


def caught_in_the_act(lab, steps):
    """A run with the cell v-1 in its check and v-2 in its compile step. Setting the event lets later ones through."""
    lab.cells(1, 2)
    lab.app["checks"] = {"waits": {"run": steps.call("check")}}
    gate = steps.held["2"] = steps.held["check"] = threading.Event()
    process = lab.start("build", "--json", "--date", lab.next_date())
    reach(process, lambda: {"2", "check"} <= set(steps.ran))
    return process, gate


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_builds_and_containers_and_leaves_a_record(lab, proxy, steps, number):
    process, _ = caught_in_the_act(lab, steps)
    process.send_signal(number)
    out, err = process.communicate(timeout=30)
    assert process.returncode == 128 + number, err
    assert set(statuses(json.loads(out)).values()) == {"cancelled"}
    assert containers(lab) == []
    assert lab.public_tags("app") == []
    night = stored(lab)
    assert not night.running
    assert [result.reason for result in night.images] == ["the run was interrupted"] * 2


def test_the_last_record_is_retried_in_spite_of_the_signal(lab, proxy, steps):
    steps.held["1"] = threading.Event()
    process = lab.start("build", "--date", lab.next_date())
    wait_until(lambda: steps.ran)
    stumble = proxy.fail("PUT .*/manifests/run-", 503, times=1)
    process.terminate()
    assert process.wait(30) == 143
    assert (stumble.times, stored(lab).running) == (0, False)


def test_a_signal_is_heard_while_the_registry_says_nothing(lab, proxy):
    proxy.fail(".", "stall")
    process = lab.start("build")
    wait_until(lambda: proxy.seen)
    process.terminate()
    assert process.wait(30) == 143


@pytest.mark.smoke
def test_after_a_kill_the_night_is_finished_with_its_own_lock(lab, steps):
    commit = lab.up.git("rev-parse", "HEAD")
    process, gate = caught_in_the_act(lab, steps)
    process.kill()
    process.wait()
    assert len(containers(lab)) == 1
    gate.set()
    lab.up.commit({"version.txt": "2.0\n"})
    lab.box.busybox(f"{lab.name}/base:1", marker="moved on")

    record = lab.json("build", "--failed")
    assert (record["lock"]["date"], record["lock"]["sources"]["up"]["commit"]) == ("26010105", commit)
    assert places(record)["v-1", "app"]["status"] == "reused"
    assert steps.ran.count("1") == 1
    assert lab.read(f"{lab.registry}/app:v-2", "/version.txt") == "1.0"
    assert lab.public_tags("app") == ["v-1", "v-1-26010105", "v-2", "v-2-26010105"]
    assert containers(lab) == []
    assert list((lab.folder / ".nightly/work").iterdir()) == []
    assert not stored(lab).running


def test_a_kill_between_two_tags_and_a_late_resumption(lab, proxy, steps):
    stall = proxy.fail("PUT .*/app/manifests/v-1$", "stall", times=1)
    process = lab.start("build", "--date", lab.next_date())
    reach(process, lambda: not stall.times)
    process.kill()
    process.wait()
    assert lab.public_tags("app") == ["v-1-26010105"]

    lab.up.commit({"version.txt": "2.0\n"})
    [newer] = lab.night()["images"]
    [older] = lab.json("build", "--night", "26010105", "--state", "another-machine")["images"]
    assert (older["status"], steps.ran) == ("reused", ["1", "1"])
    assert lab.digest("app", "v-1-26010105") == older["digest"]
    assert lab.digest("app", "v-1") == newer["digest"] != older["digest"]


def test_a_second_run_is_turned_away_or_supersedes_or_waits(lab, steps):
    gate = steps.held["1"] = threading.Event()
    first = lab.start("build", "--date", lab.next_date())
    wait_until(lambda: steps.ran)
    assert f"held by process {first.pid} " in lab.run("build", code=3).stderr
    assert first.poll() is None

    second = lab.start("build", "--json", "--supersede", "--date", lab.next_date())
    assert first.wait(60) == 143
    wait_until(lambda: len(steps.ran) == 2)
    third = lab.start("build", "--json", "--wait", "--date", lab.next_date())
    assert f"waiting for process {second.pid} " in third.stderr.readline()
    gate.set()
    assert statuses(json.loads(second.communicate()[0])) == {"v-1/app": "built"}
    assert statuses(json.loads(third.communicate()[0])) == {"v-1/app": "reused"}


def test_failed_finishes_each_cell_with_its_own_nights_lock(lab):
    lab.cells(1, 2)
    lab.app["checks"] = {"works": {"run": "false"}}
    lab.night(code=1)
    lab.app["checks"]["works"]["run"] = "true"
    lab.up.commit({"version.txt": "2.0\n"})
    lab.run("build", "--date", lab.next_date(), "--cell", "v-1", "--ref", "up=main", "--publish")

    record = lab.json("build", "--failed")
    assert (record["lock"]["date"], statuses(record)) == ("26010105", {"v-2/app": "reused"})
    assert lab.read(f"{lab.registry}/app:v-2", "/version.txt") == "1.0"
    assert lab.json("build", "--failed")["images"] == []
