"""Holds and bisections that go by the newly failing tests, on real git repositories and an engine in memory.

A commit with the file `NAME.test` breaks that test.
"""

import pytest

from nightly.night.symptoms import Question
from nightly.operate.bisect import run_bisect
from sandbox.fakes.memory.project import Silent
from tests.helpers.recovering import all_good, by_name, holds

TESTS = ("known", "one", "two", "three", "four")


@pytest.fixture
def lab(recovering):
    """It has had a good night, on which the test `known` failed. `runs` lists the tests that each run was given."""
    lab = recovering
    lab.config["variants"]["v"]["matrix"]["n"] = [1]
    lab.config["images"]["app"]["checks"] = {"suite": {"run": "suite", "fail-on": "new-failures"}}
    lab.config["recover"] |= {"bisect": True, "builds": 30}
    lab.runs = []

    def run_tests(digest, tests):
        lab.runs.append(tuple(tests))
        files = set().union(*(lab.files[one.commit] for one in lab.engine.built[digest].build.inputs.sources.values()))
        return {test: test != "known" and f"{test}.test" not in files for test in tests or TESTS}

    lab.engine.run_tests = run_tests
    assert all_good(lab.night(rebaseline=True))
    lab.runs.clear()
    return lab


def culprits(record):
    first = by_name(record)["v-1/app"].culprit
    return [(one.commit, one.tests) for one in (first, *first.others)]


def commits(lab, source, *broken):
    """A commit for each, which breaks that test, or none."""
    return [lab.commit(source, add=test and f"{test}.test") for test in broken]


def test_trials_run_only_the_new_failures_and_what_is_published_has_run_all(lab):
    good = lab.repos["torch"].git("rev-parse", "HEAD")
    _, bad, _ = commits(lab, "torch", None, "one", None)
    lab.commit("vision")
    record = lab.night()
    assert all_good(record) and holds(record) == {"torch": good}
    assert "1 new failure: one" in by_name(record)["v-1/app"].held["torch"].reason
    assert culprits(record) == [(bad, ["one"])]
    assert set(lab.runs) == {(), ("one",)} and lab.runs.count(()) == 2  # at the head, and in the held image
    assert by_name(record)["v-1/app"].checks[0].junit.tests == len(TESTS)


def test_each_culprit_is_named_with_its_own_tests_also_when_one_comes_during_the_hold(lab):
    _, first, _, second, _ = commits(lab, "torch", None, "one", None, "two", None)
    assert culprits(lab.night()) == [(first, ["one"]), (second, ["two"])]
    third, _ = commits(lab, "torch", "three", None)
    record = lab.night()
    assert culprits(record) == [(first, ["one"]), (second, ["two"]), (third, ["three"])]
    assert any(f"{third}; subject: change; it broke: three" in warning for warning in record.warnings)

    lab.runs.clear()
    lab.night()
    assert lab.runs.count(()) == 1 and not any("known" in run for run in lab.runs)


def test_by_hand_the_culprits_may_be_in_several_sources(lab):
    lab.config["recover"] = {}
    (in_torch, _), (_, in_vision) = commits(lab, "torch", "one", None), commits(lab, "vision", None, "two")
    assert not all_good(lab.night())
    culprit = run_bisect(lab.space(), Question("v-1"), Silent(), lab.outside).blame.culprit()
    assert [(one.commit, one.tests) for one in (culprit, *culprit.others)] == [
        (in_torch, ["one"]),
        (in_vision, ["two"]),
    ]


def test_a_hold_that_mends_those_tests_and_breaks_another_is_not_published(lab):
    good = {name: lab.repos[name].git("rev-parse", "HEAD") for name in ("torch", "vision")}
    torch, vision = lab.commit("torch", add="one.test"), lab.commit("vision")
    run_tests = lab.engine.run_tests

    def new_vision_needs_new_torch(digest, tests):
        used = {source.commit for source in lab.engine.built[digest].build.inputs.sources.values()}
        results = run_tests(digest, tests)
        return results | {"four": False} if "four" in results and vision in used and torch not in used else results

    lab.engine.run_tests = new_vision_needs_new_torch
    record = lab.night()
    assert all_good(record) and holds(record) == good


def test_the_first_culprit_is_kept_when_the_budget_ends(lab):
    lab.config["recover"]["builds"] = 6
    first, *_ = commits(lab, "torch", "one", *[None] * 10, "two", *[None] * 4)
    assert culprits(lab.night()) == [(first, ["one"]), (None, ["two"])]
