"""A slice of `make simulation`, and the proof that it catches what it is there to catch."""

import re
import subprocess
import sys

import pytest

from sandbox.stress.simulation.mends import WITHOUT
from tests.helpers import ROOT


def simulate(*options):
    command = [sys.executable, "-m", "sandbox.stress.simulation", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_promise_holds_for_200_nights():
    done = simulate("--nights", "200")
    assert (done.returncode, done.stdout.split()[:2]) == (0, ["200", "nights"]), done.stderr
    of_tests = ("new failures", "known failures", "flaky tests", "fixed tests")
    for what in ("refreshed images", "refreshes that failed", "workflows", "held images", *of_tests):
        assert re.search(rf"[1-9]\d* {what}", done.stdout)


def test_a_seed_gives_the_same_nights_every_time():
    first, second = (simulate("--nights", "8", "--seed", "113").stdout.splitlines()[:-1] for _ in range(2))
    assert first == second and first[-1].startswith("course ")


# Where each fault showed when this was last looked at. From another seed it only takes longer to find.
FIRST_SEEDS = {
    "dated-tag-guard": 4,
    "failure-takes-tags": 30,
    "force-layers": 1,
    "kept-parents": 13,
    "lasting-failure": 7,
    "pass-per-check": 1,
    "pass-per-lane": 3,
    "promotions-follow": 5,
    "prune-notice": 22,
    "reconciling": 3,
    "refresh-fallback": 21,
    "repair-of-a-force": 5,
    "second-run": 3,
    "withdrawn-generation": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHOUT)
def test_without_a_mend_its_own_fault_shows(name):
    done = simulate("--nights", "2000", "--without", name, "--seed", str(FIRST_SEEDS.get(name, 0)))
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and last.startswith(f"without {name}: ") and WITHOUT[name].fault in last, done.stderr
