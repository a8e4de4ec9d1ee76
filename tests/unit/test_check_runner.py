"""Checks on an engine that has two GPUs, which no machine that runs these tests has."""

import threading

import pytest

from nightly.check.command import Commands
from nightly.check.kernel_caches import KernelCaches
from nightly.check.runner import CheckRunner
from nightly.engine.containers import Exit
from tests.nights import night, statuses


class GpuEngine:
    def __init__(self):
        self.ran = []
        self.exit_code = lambda container: 0

    def fetch(self, reference, login):
        """It has every image."""

    def gpus(self, image):
        return ["0", "1"]

    def run(self, container, log):
        self.ran.append(container)
        return Exit(self.exit_code(container))


@pytest.fixture
def gpus(project):
    """Gives the project the real check runner on that engine, and `app` a GPU check."""
    containers, in_memory = GpuEngine(), project.engine

    def engine(config, store, state, options, snapshots, logs, warn):
        caches = KernelCaches(config, store, snapshots.folder, warn)
        commands = Commands(config, state, snapshots, caches, lambda: containers)
        return in_memory(config, store)._replace(checks=CheckRunner(store, commands, logs, warn, False))

    project.engine = engine
    del project.config["images"]["child"]
    project.config["lanes"] = {"gpu": {"gpus": "all"}}
    project.config["images"]["app"]["checks"] = {"cuda": {"run": ["true"], "lane": "gpu", "allow-skip": True}}
    return containers


def test_each_check_gets_a_gpu_of_its_own_and_a_pass_is_remembered(project, gpus):
    both_running = threading.Barrier(2, timeout=30)
    gpus.exit_code = lambda container: both_running.wait() * 0
    assert [result.checks[0].status for result in night(project, 1).values()] == ["passed", "passed"]
    assert sorted(container.gpu for container in gpus.ran) == ["0", "1"]
    assert [result.checks[0].remembered for result in night(project, 2, version=1).values()] == [True, True]
    assert len(gpus.ran) == 2


def test_with_a_gpu_allow_skip_excuses_no_failure(project, gpus):
    gpus.exit_code = lambda container: 1
    assert set(statuses(night(project, 1)).values()) == {"rejected"}
