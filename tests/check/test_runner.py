"""Checks on an engine that has two GPUs, which no machine that runs these tests has."""

import errno
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from nightly.check import local
from nightly.check.command import Commands
from nightly.check.local import DockerLanes, PlatformEngines
from nightly.check.runner import CheckRunner
from nightly.engine.containers import Exit
from nightly.engine.gpus import Gpus
from nightly.support.errors import CannotRun
from tests.helpers.nights import night, statuses


class GpuEngine:
    def __init__(self, platform="linux/amd64"):
        self.platform, self.ran = platform, []
        self.exit_code = lambda container: 0
        self.gpus = Gpus(lambda device: None if device in ("0", "1", "all") else "unknown device", is_local=False)

    def fetch(self, reference, login):
        """It has every image."""

    def run(self, container, log):
        self.ran.append(container)
        return Exit(self.exit_code(container))


@pytest.fixture
def gpus(project, monkeypatch):
    """Gives the project the real check runner on that engine, and `app` a GPU check."""
    containers, in_memory = GpuEngine(), project.engine
    monkeypatch.setattr(local, "Containers", lambda owner, endpoint: containers.others.get(endpoint, containers))

    def engine(config, logs, options, snapshots, beside):
        store, state = logs.store, logs.state
        commands = Commands(config, store, state, snapshots)
        lanes = DockerLanes(config, state)
        engines = PlatformEngines(lanes, config.build.builders, lambda name: [name] * (name in containers.others))
        return in_memory(config, logs, options, snapshots, beside)._replace(
            checks=CheckRunner(store, commands, engines, logs, chosen_baseline=False)
        )

    project.engine, containers.in_memory, containers.others = engine, in_memory, {}
    del project.config["images"]["child"]
    project.config["lanes"] = {"gpu": {"gpus": "all"}}
    project.config["images"]["app"]["checks"] = {"cuda": {"run": ["true"], "lane": "gpu", "allow-skip": True}}
    return containers


def test_each_check_gets_a_gpu_of_its_own_and_a_pass_is_remembered(project, gpus):
    both_running = threading.Barrier(2, timeout=30)
    gpus.exit_code = lambda container: both_running.wait() * 0
    assert [result.checks[0].status for result in night(project, 1).values()] == ["passed", "passed"]
    assert sorted(container.gpus for container in gpus.ran) == [["0"], ["1"]]
    assert [result.checks[0].remembered for result in night(project, 2, version=1).values()] == [True, True]
    assert len(gpus.ran) == 2


def test_a_check_gets_as_many_gpus_as_it_asks_for_and_a_pass_on_fewer_does_not_count(project, gpus):
    night(project, 1, cell="v-1")
    check = project.config["images"]["app"]["checks"]["cuda"]
    check["gpus"] = 2
    night(project, 2, version=1, cell="v-1")
    assert [container.gpus for container in gpus.ran] == [["0"], ["0", "1"]]
    check["gpus"] = 3
    outcome = night(project, 3, version=1, cell="v-1")["v-1/app"].checks[0]
    assert (outcome.status, outcome.reason) == ("skipped", "it needs 3 GPUs, and the engine has 2")


def test_with_a_gpu_allow_skip_excuses_no_failure(project, gpus):
    gpus.exit_code = lambda container: 1
    assert set(statuses(night(project, 1)).values()) == {"rejected"}


def test_a_failure_stands_when_its_retry_cannot_run(project, gpus):
    project.config["images"]["app"]["checks"]["cuda"]["retries"] = 1
    gpus.exit_code = Mock(side_effect=[1, CannotRun("it got no place")])
    app = night(project, 1, cell="v-1")["v-1/app"]
    assert (app.status, app.checks[0].exit_code) == ("rejected", 1)


@pytest.mark.parametrize(
    ("codes", "status", "flaky"), [([0], "built", False), ([1, 1, 0], "built", True), ([1] * 3, "rejected", False)]
)
def test_a_check_is_tried_as_often_as_its_retries_allow(project, gpus, codes, status, flaky):
    project.config["images"]["app"]["checks"]["cuda"]["retries"] = 2
    gpus.exit_code = lambda container: codes[len(gpus.ran) - 1]
    app = night(project, 1, cell="v-1")["v-1/app"]
    assert (app.status, app.checks[0].flaky, len(gpus.ran)) == (status, flaky, len(codes))


def test_a_full_disk_costs_a_checks_log_and_not_the_image(project, gpus, monkeypatch):
    def open_unless_log(path, mode="r", *more, real=Path.open, **options):
        if path.name.endswith("cuda.log"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *more, **options)

    monkeypatch.setattr(Path, "open", open_unless_log)
    assert set(statuses(night(project, 1)).values()) == {"built"}


@pytest.fixture
def arm(project, gpus):
    """`app` is also for arm64, and the pool has a builder on such an engine. Its check may not be skipped."""
    gpus.others["arm"] = GpuEngine("linux/arm64")
    project.config["build"] = {"builders": ["default", "arm"]}
    project.config["images"]["app"]["platforms"] = ["linux/amd64", "linux/arm64"]
    project.config["images"]["app"]["checks"]["cuda"]["allow-skip"] = False
    return gpus.others["arm"]


def by_platform(project, day):
    app = night(project, day, version=1, cell="v-1")["v-1/app"]
    return app.status, {check.platform: check.status + " before" * check.remembered for check in app.checks}


def test_a_platform_that_may_be_skipped_is_unchecked_until_it_has_an_engine(project, gpus, arm):
    project.config["images"]["app"]["checks"]["cuda"]["allow-skip"] = True
    del gpus.others["arm"]
    assert by_platform(project, 1) == ("built", {"linux/amd64": "passed", "linux/arm64": "unchecked"})
    gpus.others["arm"], arm.exit_code = arm, lambda container: 1
    assert by_platform(project, 2) == ("rejected", {"linux/amd64": "passed before", "linux/arm64": "failed"})
    del gpus.others["arm"]
    assert by_platform(project, 2) == ("rejected", {"linux/amd64": "passed before", "linux/arm64": "failed before"})
    gpus.others["arm"], arm.exit_code = arm, lambda container: 0
    assert by_platform(project, 3) == ("reused", {"linux/amd64": "passed before", "linux/arm64": "passed"})
    assert by_platform(project, 4) == ("reused", {"linux/amd64": "passed before", "linux/arm64": "passed before"})
    assert (len(gpus.ran), len(arm.ran)) == (1, 2)


def test_an_engine_that_turns_out_not_to_run_one_platform_rejects_the_image(project, arm):
    arm.fetch = Mock(side_effect=CannotRun("this engine cannot run the image's platform"))
    assert by_platform(project, 1) == ("rejected", {"linux/amd64": "passed", "linux/arm64": "failed"})


@pytest.mark.parametrize(
    ("platforms", "has_gpu", "words"),
    [
        (["linux/amd64", "linux/s390x"], True, "no Docker engine runs linux/s390x"),
        (["linux/s390x"], True, "does not run linux/s390x"),
        (["linux/amd64", "linux/arm64"], False, "no GPU"),
    ],
)
def test_a_required_check_that_cannot_run_stops_the_night_before_it_compiles(
    project, gpus, arm, platforms, has_gpu, words
):
    project.config["images"]["app"]["platforms"] = platforms
    if not has_gpu:
        arm.gpus = Gpus(lambda device: "could not select device driver", is_local=False)
    with pytest.raises(CannotRun, match=rf"(?s)the check cuda of app cannot run: .*{words}.*no-gpu\.yml"):
        night(project, 1)
    assert not gpus.in_memory.built
