"""Holds and the nights' own bisections, on real git repositories and an engine in memory."""

import re
import time
from collections import Counter

import pytest

from nightly.build.model import BuildOutcome
from nightly.config.lock import Lock
from nightly.night.request import LockChoice
from nightly.night.symptoms import Question, nights_of_failure, symptoms
from nightly.operate.rollback import resume, roll_back
from nightly.records.record import CheckResult, Failure, Result
from nightly.report.difference import difference
from nightly.report.logs import CellLogs
from nightly.report.sides import choose_sides
from nightly.support.errors import NightlyError, UsageError
from sandbox.fakes.memory import engine as memory_engine
from tests.helpers.recovering import all_good, by_name, holds, one_cell, said


@pytest.fixture
def lab(recovering):
    return recovering


def head(lab, source):
    return lab.repos[source].git("rev-parse", "HEAD")


def compiled_twice(lab):
    return [tag for tag, count in Counter(order.own_tag for order in lab.builds).items() if count > 1]


@pytest.mark.parametrize("fault", ["app.breaks", "app.bug"])
def test_the_broken_source_is_held_and_the_others_are_fresh_until_it_is_mended(lab, fault):
    good = head(lab, "torch")
    lab.night()
    broken, vision, extra = lab.commit("torch", add=fault), lab.commit("vision"), lab.commit("extra")

    record = lab.night()

    for night in (record, lab.stored()):
        assert {result.status for result in night.images} == {"built"}
        for result in night.images:
            (hold,) = result.held.values()
            assert (hold.commit, hold.head, hold.since, hold.culprit) == (good, broken, "26010205", None)
        assert said(night, f"torch is held at {good[:7]} since night 26010205")
    for tag in ("v-1", "v-2", "v-2-26010205"):
        assert lab.commits_in("child", tag) == {"torch": good, "vision": vision, "extra": extra}
    assert not compiled_twice(lab)
    by_cell = [[order.build.name for order in lab.builds if order.build.first_cell == cell] for cell in ("v-1", "v-2")]
    assert min(by_cell, key=len) == ["app", "app", "child"]  # it took the other's answer
    labels = lab.project.registry.labels["app"][by_name(record)["v-1/app"].digest]
    assert labels["nightly.held.torch.since"] == "26010205"

    mended = lab.commit("torch", remove=fault)
    record = lab.night()
    assert all_good(record) and not holds(record) and not record.warnings
    assert lab.commits_in("app", "v-1")["torch"] == mended


def test_only_the_failing_cell_is_held(lab):
    lab.night()
    broken = lab.commit("torch", add="app.bug")
    lab.engine.passes = lambda order, check: order.job.cell.name == "v-1" or not lab.has(order.job.build, "bug")
    record = lab.night()
    assert all_good(record) and not holds(record) and list(holds(record, "v-2/app")) == ["torch"]
    assert lab.commits_in("app", "v-1")["torch"] == broken


def test_two_sources_that_break_on_different_days_are_held_and_let_go_each_by_itself(lab):
    one_cell(lab)
    torch = head(lab, "torch")
    lab.night()
    lab.commit("torch", add="app.breaks")
    vision = lab.commit("vision")
    assert holds(lab.night()) == {"torch": torch}

    lab.commit("vision", add="app.bug")
    held = by_name(lab.night())["v-1/app"].held
    assert {name: (hold.commit, hold.since, hold.reason) for name, hold in held.items()} == {
        "torch": (torch, "26010205", "the build of app failed at [1/1]: a.cpp:1:1: error"),
        "vision": (vision, "26010305", "check works of app failed: exit code 1"),
    }

    mended = lab.commit("torch", remove="app.breaks")
    record = lab.night()
    assert {name: hold.since for name, hold in by_name(record)["v-1/app"].held.items()} == {"vision": "26010305"}
    assert lab.commits_in("app", "v-1") == {"torch": mended, "vision": vision}


@pytest.mark.parametrize("cause", ["recipe", "check"])
def test_a_failure_that_no_hold_can_mend_stays_a_failure(lab, cause):
    lab.night()
    before = lab.commits_in("app", "v-1")
    lab.commit("torch"), lab.commit("vision")
    if cause == "recipe":
        lab.write_dockerfile("app", "RUN false\n")
        lab.engine.compiles = lambda order: lab.builds.append(order) and False
    else:
        lab.engine.passes = lambda order, check: False

    record = lab.night()

    assert not any(result.good or result.held for result in [*record.images, *lab.stored().images])
    assert said(record, "nothing is held for app in v-1, v-2: it fails even with torch, vision")
    assert len(lab.builds) == (3 if cause == "recipe" else 2)
    assert lab.commits_in("app", "v-1") == before and not lab.stored().lock.cells


def test_a_hold_runs_out_and_does_not_begin_again_until_the_source_has_passed(lab):
    one_cell(lab)
    lab.config["recover"]["hold"] = "2d"
    lab.night()
    lab.commit("torch", add="app.breaks")
    assert [all_good(lab.night()) for _ in range(4)] == [True, True, False, False]
    assert said(lab.stored(), "the hold of torch since night 26010205 has run out")
    assert len(lab.builds) == 1
    lab.commit("torch", remove="app.breaks")
    lab.night()
    lab.commit("torch", add="app.bug")
    assert by_name(lab.night())["v-1/app"].held["torch"].since == "26010705"


@pytest.mark.parametrize("cause", ["network", "disk", "builder", "memory"])
def test_a_fault_of_the_machine_starts_no_recovery(lab, cause, monkeypatch):
    lab.config["recover"]["bisect"] = True
    lab.night()
    lab.commit("torch")
    outcome = BuildOutcome(error="no luck", failure=Failure(cause=cause))

    def build(self, order):
        order.log.touch()
        lab.builds.append(order)
        return outcome

    monkeypatch.setattr(memory_engine._Builds, "build", build)
    record = lab.night()
    assert (len(lab.builds), record.warnings, by_name(record)["v-1/app"].status) == (2, [], "failed")


def test_a_parent_that_passed_at_the_head_keeps_its_tags_and_the_night_replays(lab):
    good = head(lab, "torch")
    lab.night()
    broken, extra = lab.commit("torch", add="child.breaks"), lab.commit("extra")

    record = lab.night()

    def published():
        return {name: (r.good, r.digest, r.tags, list(r.held)) for name, r in by_name(lab.stored()).items()}

    assert all_good(record) and not holds(record) and holds(record, "v-1/child") == {"torch": good}
    for tag in ("v-1", "v-1-26010205"):
        assert lab.commits_in("app", tag)["torch"] == broken
        assert (lab.commits_in("child", tag)["torch"], lab.commits_in("child", tag)["extra"]) == (good, extra)
    before = published()
    again = lab.build(LockChoice(night="26010205"))
    assert {name: (r.good, r.digest, r.tags, list(r.held)) for name, r in by_name(again).items()} == before
    assert (published(), lab.builds) == (before, [])


def test_a_child_that_a_hold_unblocks_can_be_held_in_its_turn(lab):
    good = {name: head(lab, name) for name in ("torch", "extra")}
    lab.night()
    lab.commit("torch", add="app.bug"), lab.commit("vision"), lab.commit("extra", add="child.breaks")
    record = lab.night()
    assert all_good(record) and holds(record) == {"torch": good["torch"]} and holds(record, "v-2/child") == good
    assert not compiled_twice(lab)


def test_two_images_of_a_cell_that_one_source_breaks_share_its_hold(lab):
    one_cell(lab)
    lab.config["images"]["twin"] = lab.config["images"]["app"] | {"dockerfile": "context/app"}
    good = head(lab, "torch")
    lab.night()
    lab.commit("torch", add="app.breaks"), lab.commit("torch", add="twin.bug"), lab.commit("vision")
    record = lab.night()
    assert all_good(lab.stored()) and holds(record) == holds(record, "v-1/twin") == {"torch": good}


def test_a_shared_parent_keeps_its_shared_tag_when_one_cell_is_held(lab):
    lab.config["images"]["app"] |= {"args": {}, "tags": ["${{ date }}"], "moving-tags": ["latest"]}
    lab.engine.passes = lambda order, check: order.job.cell.name == "v-1" or not lab.has(order.job.build, "bug")
    workflow(lab)
    for _ in range(2):
        newest = lab.commit("torch", add="child.bug")
        workflow(lab)
        night = lab.stored()
        assert all_good(night) and [name for name, result in by_name(night).items() if result.held] == ["v-2/child"]
        assert by_name(night)["v-2/child"].held["torch"].since == "26010205"
        assert lab.commits_in("app", "latest")["torch"] == newest


def test_a_source_whose_patch_does_not_fit_its_last_good_commit_is_not_held(lab):
    one_cell(lab)
    lab.night()
    lab.commit("torch", add="app.breaks", files={"new": "a\n"})
    (lab.project.folder / "fix.patch").write_text("--- a/new\n+++ b/new\n@@ -1 +1 @@\n-a\n+b\n")
    lab.config["sources"]["torch"]["patches"] = ["fix.patch"]
    record = lab.night()
    assert not all_good(record) and said(record, "torch cannot go back to its last good commit") and said(record, "fix")


def test_a_variant_that_comes_after_is_built_once_the_hold_is_made(lab):
    one_cell(lab)
    lab.config["variants"]["big"] = {"matrix": {"n": [3]}, "after": "v"}
    good = head(lab, "torch")
    lab.night()
    lab.commit("torch", add="app.breaks"), lab.commit("vision")
    record = lab.night()
    assert all_good(record) and holds(record, "big-3/child") == {"torch": good}


def test_a_pin_follows_the_held_commit_and_the_culprit_may_lie_behind_it(lab):
    one_cell(lab)
    lab.config["recover"]["bisect"] = True
    first = lab.add_source("triton", "app", **{"pinned-by": {"source": "torch", "file": "pin"}})
    good = lab.commit("torch", files={"pin": first})
    lab.night()
    lab.commit("triton")
    culprit = lab.commit("triton", add="app.bug")
    bump = lab.commit("torch", files={"pin": lab.commit("triton")})
    lab.commit("torch")

    app = by_name(lab.night())["v-1/app"]

    assert {name: (hold.commit, hold.culprit) for name, hold in app.held.items()} == {
        "torch": (good, bump),
        "triton": (first, culprit),
    }
    assert (app.culprit.source, app.culprit.commit) == ("triton", culprit)


def test_a_moved_base_is_held(lab):
    one_cell(lab)
    lab.config["images"]["app"]["bases"] = {"os": (base := "registry.invalid/os:1")}
    lab.write_dockerfile("app", "COPY --from=os / /\n")
    old, new = ("sha256:" + digit * 64 for digit in "12")
    lab.engine.passes = lambda order, check: new not in order.job.build.inputs.bases.values()
    for digest in (old, new):
        torch, lab.day = lab.commit("torch"), lab.day + 1
        lock = Lock(date=f"26010{lab.day}05", time=lab.date, bases={base: digest})
        (path := lab.project.folder / "lock.json").write_text(lock.model_dump_json())
        record = lab.build(LockChoice(file=path))
    assert all_good(record) and holds(record, "v-1/child") == {base: old}
    assert lab.commits_in("app", "v-1")["torch"] == torch


def test_a_replay_takes_the_hold_and_builds_nothing(lab):
    lab.night()
    lab.commit("torch", add="app.breaks"), lab.commit("vision")
    first = lab.night()
    for choice in (LockChoice(night="26010205"), LockChoice(date=lab.date)):
        again = lab.build(choice)
        assert [(r.digest, r.held) for r in again.images] == [(r.digest, r.held) for r in first.images]
        assert said(again, "torch is held") and not lab.builds


def test_a_run_that_asks_for_certain_commits_gets_their_failure(lab):
    one_cell(lab)
    lab.night()
    broken = lab.commit("torch", add="app.breaks")
    lab.day += 1
    for choice, options in [
        (LockChoice(date=lab.date), {"scope": "pr-1"}),
        (LockChoice(date=lab.date), {"force": True}),
        (LockChoice(date=lab.date, refs=[f"torch={broken}"]), {}),
        (LockChoice(night="26010205"), {}),
    ]:
        assert by_name(lab.build(choice, **options))["v-1/app"].status == "failed"
        assert len(lab.builds) == 1
    assert all_good(lab.build(failed=True))


def test_a_rolled_back_image_is_no_good_end(lab):
    one_cell(lab)
    digest = by_name(lab.night())["v-1/app"].digest
    lab.project.registry.store().records.withdraw(digest)
    lab.commit("torch", add="app.breaks")
    record = lab.night()
    assert not all_good(record) and said(record, "it has no earlier good night")


def workflow(lab):
    """Runs a night in separate jobs, and gives all that they compiled."""
    lock, builds = lab.resolve(), []
    for selection in [{"shared": "only"}, *({"shared": "never", "cells": [cell]} for cell in ("v-1", "v-2"))]:
        lab.build(lock, **selection)
        builds += lab.builds
    return builds


@pytest.mark.parametrize("shared", [True, False])
def test_the_workflows_separate_jobs_share_the_search_the_budget_and_the_bisection(lab, shared):
    lab.config["recover"]["bisect"] = True
    if shared:
        del lab.config["images"]["app"]["args"]
    good = head(lab, "torch")
    workflow(lab)
    lab.commit("torch")
    culprit = lab.commit("torch", add="app.breaks")
    lab.commit("vision")

    builds = workflow(lab)

    night = lab.stored()
    assert all_good(night) and len(night.images) == 4
    assert {(result.held["torch"].commit, result.culprit.commit) for result in night.images} == {(good, culprit)}
    assert {night.lock.for_cell(cell).sources["torch"].commit for cell in ("v-1", "v-2")} == {good}
    # The head, two trials and one step of the bisection; then the head and the hold in a cell that has its own.
    assert sum(order.build.name == "app" for order in builds) == (4 if shared else 6)


@pytest.mark.parametrize("separate", [True, False])
def test_recovery_stays_within_its_builds(lab, separate):
    lab.config["recover"] |= {"bisect": True, "builds": 2}
    lab.night()
    lab.commit("torch"), lab.commit("torch", add="app.breaks"), lab.commit("vision")
    builds = workflow(lab) if separate else lab.night() and lab.builds
    night = lab.stored()
    assert sum(order.build.name == "app" for order in builds) == 2 + 2
    (left_out,) = (result.cell for result in night.images if result.status == "failed")
    assert said(night, f"nothing is held for app in {left_out}: tonight's 2 builds for recovery do not cover it")


@pytest.mark.parametrize("at", ["spent-", "bisect___trial-", "case-", "v-1-26010205", "good-", "v-1"])
def test_a_kill_in_mid_recovery_loses_no_build_and_failed_finishes_the_night(lab, at):
    one_cell(lab)
    lab.config["recover"]["bisect"] = True
    good = head(lab, "torch")
    lab.night()
    culprit, vision = lab.commit("torch", add="app.bug"), lab.commit("vision")
    dead = []

    def network(method, repository, tag):
        """As after SIGKILL, nothing more reaches the registry."""
        if dead or (method == "PUT" and (tag == at or (at.endswith("-") and tag.startswith(at)))):
            dead.append(tag)
            raise NightlyError("killed")

    lab.night(network=network)
    assert dead and lab.commits_in("app", "v-1")["torch"] == good
    first = list(lab.builds)

    record = lab.build(failed=True)

    lab.builds += first
    assert all_good(lab.stored()) and not compiled_twice(lab)
    assert by_name(record)["v-1/app"].held["torch"].culprit == culprit
    assert lab.commits_in("child", "v-1") | {"extra": ""} == {"torch": good, "vision": vision, "extra": ""}


def test_a_hold_that_was_stored_without_its_symptom_goes_on(lab):
    one_cell(lab)
    lab.config["recover"]["bisect"] = True
    good = head(lab, "torch")
    lab.night()
    culprit = lab.commit("torch", add="app.breaks")
    lab.night()
    documents = lab.project.registry.store().records.documents
    for name in documents.names():
        documents.put(name, re.sub(rb'"symptom":"[^"]*",', b"", documents.get(name)))
    assert by_name(lab.stored())["v-1/app"].held["torch"].symptom == ""

    lab.commit("torch")
    hold = by_name(lab.night())["v-1/app"].held["torch"]
    assert (hold.commit, hold.since, hold.culprit, len(lab.builds)) == (good, "26010205", culprit, 1)
    assert hold.symptom == "the build of app failed at [1/1]"


def test_the_logs_of_a_held_cell_show_how_the_head_failed(lab):
    lab.night()
    lab.commit("torch", add="app.breaks")
    assert all_good(lab.night())
    records = lab.project.registry.store().records
    logs = CellLogs(records, lab.stored(), "v-1", None).read(failed_only=True)
    assert [log.title for log in logs] == ["before the hold, app: failed"]


def test_a_check_that_fails_once_by_chance_holds_nothing(lab):
    one_cell(lab)
    lab.night()
    lab.commit("torch")
    verdicts = iter([False])
    lab.engine.passes = lambda order, check: next(verdicts, True)
    record = lab.night()
    assert all_good(record) and not holds(record) and by_name(record)["v-1/app"].checks[0].flaky


def test_the_default_budget_holds_every_cell_of_a_large_matrix(lab):
    lab.config["variants"]["v"]["matrix"]["n"] = list(range(1, 15))
    lab.night()
    lab.commit("torch", add="app.breaks"), lab.commit("vision")
    assert all_good(lab.night())


def test_force_during_a_hold_builds_the_held_commit(lab):
    one_cell(lab)
    good = head(lab, "torch")
    lab.night()
    lab.commit("torch", add="app.breaks")
    lab.night()
    newest = lab.commit("torch")
    app = by_name(lab.night(force=True))["v-1/app"]
    assert (app.reason, app.held["torch"].head, app.held["torch"].since) == ("forced", newest, "26010205")
    assert lab.commits_in("app", "v-1")["torch"] == good


def test_after_a_rollback_a_broken_head_is_held_at_a_commit_that_was_not_withdrawn(lab):
    one_cell(lab)
    lab.config["recover"]["bisect"] = True
    lab.config["images"]["app"]["labels"] = {"night": "${{ date }}"}
    good = head(lab, "torch")
    lab.night()
    lab.commit("torch"), lab.night()
    for undo in (roll_back, lambda *given: resume(*given[:3])):
        undo(lab.project.planner, lab.project.registry.store(), ["v-1"], None)
    lab.commit("torch", add="app.breaks")
    assert [holds(lab.night()) for _ in range(2)] == [{"torch": good}] * 2


def test_a_diff_tells_the_commits_that_were_published(lab):
    lab.night()
    lab.commit("torch", add="app.breaks"), lab.commit("vision")
    lab.night()
    sides = choose_sides(lab.space(), lab.project.history(), "26010105", None, ())
    assert [moved["source"] for moved in difference(*sides, {}, lambda digest: False)["sources"]] == ["vision"]


def test_a_holds_reason_has_what_the_check_said_last():
    failed = CheckResult(name="gpu", status="failed", reason="exit code 1", excerpt="Traceback\nValueError: nan\n")
    (symptom,) = symptoms(Result(cell="v-1", image="app", checks=[failed]))
    assert symptom.with_error == "check gpu of app failed: exit code 1, ValueError: nan"


def test_a_hold_without_a_unit_is_not_taken_for_seconds(lab):
    lab.config["recover"]["hold"] = 7
    with pytest.raises(UsageError, match="write 7d for days"):
        lab.night()


def test_three_builders_try_holds_and_commits_side_by_side(lab):
    one_cell(lab)
    lab.engine.builders, lab.config["recover"] = 3, {"hold": "7d", "bisect": True, "builds": 30}
    good = head(lab, "torch")
    lab.night()
    commits = [lab.commit("torch", add="app.bug" if number == 9 else None) for number in range(16)]
    lab.commit("vision")
    running, at_once, compiles = [], [], lab.engine.compiles

    def slowly(order):
        running.append(order)
        time.sleep(0.5)
        at_once.append(len(running))
        running.remove(order)
        return compiles(order)

    lab.engine.compiles = slowly
    record = lab.night()
    assert holds(record) == {"torch": good} and by_name(record)["v-1/app"].held["torch"].culprit == commits[9]
    assert max(at_once) == 3 and not compiled_twice(lab)


def test_a_rollback_revives_neither_an_ended_hold_nor_its_culprit(lab):
    lab.config["recover"] = {"hold": "3d", "bisect": True}
    lab.night()
    lab.commit("torch", add="app.bug")
    lab.night()
    lab.commit("torch", remove="app.bug")
    lab.night()
    space = lab.space()
    roll_back(space.planner, space.store, ["*"], None)
    resume(space.planner, lab.space().store, ["*"])
    lab.day += 5
    lab.commit("torch")
    culprit = lab.commit("torch", add="app.bug")
    lab.commit("torch")
    result = by_name(lab.night())["v-1/app"]
    assert (result.held["torch"].since, result.culprit.commit) == ("26010905", culprit)
    _, nights = nights_of_failure(lab.space().store.records, lab.project.history(), Question("v-1"))
    assert nights[0].lock.date == "26010305"
