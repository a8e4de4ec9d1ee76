"""A slice of `make simulation`, and the proof that it catches what it is there to catch."""

import re
import subprocess
import sys

import pytest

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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mend", "words"),
    [
        ("prune-notice", "lost image|repeated build|does not follow|not the newest promotion"),
        ("reconciling", "does not follow|the mirror's|its pause"),
        ("generation-in-own-tag", "an unchecked forced build took|repeated build"),
        ("force-layers", "forced build undone|innocent commit is held"),
        ("pass-per-check", "did not pass"),
        ("dated-tag-guard", "nobody forced that"),
        ("pause", "has left its pause"),
        ("withdrawn-commits", "came back|forced build undone"),
        ("withdrawn-generation", "came back"),
        ("pass-per-lane", "did not pass"),
        ("record-before-tag", "the mirror's|came back"),
        ("refresh-trial", "a refresh has cost"),
        ("refresh-fallback", "a refresh has cost"),
        ("kept-parents", "the parent of"),
        ("lasting-failure", "failed a check|does not follow"),
        ("failure-takes-tags", "stays with an image that failed"),
        ("ref-scope", "belongs to a scope"),
        ("second-run", "innocent commit"),
        ("signing", "unsigned"),
        ("mirror-catch-up", "the mirror's"),
        ("promotions-follow", "nobody was told|stable differs"),
    ],
)
def test_without_a_mend_a_promise_breaks(mend, words):
    done = simulate("--nights", "2000", "--without", mend)
    assert done.returncode == 1 and any(some in done.stderr for some in words.split("|")), done.stderr
