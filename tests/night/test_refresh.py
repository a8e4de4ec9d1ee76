"""Generations: when a cell's downloads are taken anew, and what a refresh may never cost."""

import contextlib
import copy

import pytest

from nightly.attempt.model import Options
from nightly.night.request import LockChoice, Request, Selection
from nightly.operate.rollback import resume, roll_back
from nightly.support import stop
from nightly.support.errors import TransientError
from sandbox.fakes.memory.upstreams import commit_id
from tests.helpers.nights import lock, made_of, night, public_tags, share_app, statuses


def new_packages_break_the_child(project, cells=("v-1", "v-2")):
    def passes(order, check):
        parents = project.engine.built[order.digest].parents.values()
        return order.job.cell.name not in cells or not any(project.engine.built[p.digest].cache_bust for p in parents)

    project.engine.passes = passes


def workflow(project, day, version=None):
    night(project, day, version, shared="only")
    for cell in ("v-1", "v-2"):
        night(project, day, version, cell=cell, shared="never")
    return project.history().nights[-1]


def undo(project):
    roll_back(project.planner, project.registry.store(), ["v-*"], None)
    resume(project.planner, project.registry.store(), ["v-*"])


def test_a_week_on_all_images_move_together_and_no_own_tag_moves(project):
    night(project, 1)
    assert set(statuses(night(project, 7, version=1)).values()) == {"reused"}
    before = copy.deepcopy(project.registry.tags["app"])
    assert {one.reason for one in night(project, 8, version=1).values()} == {"its downloads were taken anew"}
    assert made_of(project, "child") == (1, "g26010805", "g26010805") and len(project.engine.built) == 8
    assert all(project.registry.tags["app"][tag] == before[tag] for tag in before if tag.startswith("nightly-key-"))
    night(project, 9)
    assert made_of(project, "child") == (9, "g26010805", "g26010805")


def test_a_refresh_does_not_bring_back_a_commit_that_was_rolled_back(project):
    night(project, 1), night(project, 2)
    undo(project)
    assert night(project, 8, version=2)["v-1/app"].status == "rejected"
    assert made_of(project, "app") == (1, "") and len(project.engine.built) == 8
    night(project, 9)
    assert made_of(project, "app") == (9, "g26010905")


def test_a_refresh_that_was_rolled_back_stays_away_for_a_week(project):
    night(project, 1), night(project, 8, version=1)
    undo(project)
    night(project, 9), night(project, 14)
    assert made_of(project, "child") == (14, "", "")
    night(project, 15)
    assert made_of(project, "child") == (15, "g26011505", "g26011505")


def test_a_paused_cell_is_not_refreshed(project):
    night(project, 1), night(project, 2)
    roll_back(project.planner, project.registry.store(), ["v-1"], None)
    night(project, 8)
    assert [made_of(project, "app", f"{cell}-26010805") for cell in ("v-1", "v-2")] == [(8, ""), (8, "g26010805")]


def test_a_child_that_failed_last_night_still_keeps_its_cell_from_a_package_that_breaks_it(project):
    night(project, 1)
    project.engine.passes = lambda order, check: order.job.name == "app"
    night(project, 7)
    new_packages_break_the_child(project)
    record = project.run(lock(project, 8))
    assert (made_of(project, "app"), made_of(project, "child")) == ((8, ""), (8, "", ""))
    assert "the refresh of v-1 failed, so the old downloads stay in use: child rejected" in "".join(record.warnings)


def test_a_shared_parents_new_package_holds_no_source_where_the_workflow_splits_the_night(project):
    share_app(project)
    project.config["recover"] = {"hold": "7d"}
    workflow(project, 1)
    new_packages_break_the_child(project, ["v-2"])
    for day in (8, 9):
        record = workflow(project, day)
        assert all(result.good and not result.held for result in record.images)
        assert made_of(project, "child", "v-2") == (day, "", "")
        assert made_of(project, "child", "v-1") == (day, "g26010805", "g26010805")  # one broken cell freezes no other


def test_cells_on_two_generations_can_share_a_dated_tag(project):
    project.config["images"]["app"] |= {"args": {}, "tags": ["${{ date }}"], "moving-tags": ["latest"]}
    night(project, 1)
    new_packages_break_the_child(project, ["v-2"])
    assert all(result.good for day in (8, 9) for result in night(project, day).values())
    assert made_of(project, "child", "v-2") == (9, "", "")


@pytest.mark.parametrize(("had_a_gpu", "generation"), [(True, ""), (False, "g26010805")])
def test_a_check_that_passed_before_and_is_skipped_now_blocks_the_move(project, had_a_gpu, generation):
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True}
    project.engine.can_run = lambda check: had_a_gpu or check.run != ("gpu",)
    night(project, 1)
    project.engine.can_run = lambda check: check.run != ("gpu",)
    night(project, 8, version=1)
    assert made_of(project, "app") == (1, generation)


def test_a_refresh_replaces_no_tag_that_goes_by_the_commit(project):
    share_app(project)
    project.config["recover"] = {"hold": "30d"}
    for image in project.config["images"].values():
        image["tags"] = ["${{ cell }}-${{ sources.up.short }}"]
    workflow(project, 1)
    before = {image: public_tags(project, image) for image in ("app", "child")}
    project.engine.compiles = lambda order: order.build.inputs.sources["up"].commit == commit_id("up", 1)
    for day in (8, 9):
        assert all(result.good and result.held for result in workflow(project, day, version=8).images)
    assert {image: public_tags(project, image) for image in before} == before


def test_a_held_cell_is_refreshed_at_its_held_commit(project):
    project.config["recover"] = {"hold": "30d"}
    project.engine.compiles = lambda order: order.build.inputs.sources["up"].commit == commit_id("up", 1)
    night(project, 1), night(project, 2)
    assert not [warning for warning in project.run(lock(project, 8)).warnings if "refresh" in warning]
    assert made_of(project, "child") == (1, "g26010805", "g26010805")


@pytest.mark.parametrize("fault", ["signal", "outage"])
def test_failed_finishes_a_night_that_broke_off_in_its_refresh(project, monkeypatch, fault):
    night(project, 1)
    struck = []

    def network(*request):
        if struck and fault == "outage":
            raise TransientError("HTTP 503")

    monkeypatch.setattr(stop, "_received", struck if fault == "signal" else [])
    project.engine.compiles = lambda order: not struck.append(15)
    with contextlib.suppress(stop.Interrupted):
        night(project, 8, store=project.registry.store(network))
    project.engine.compiles = lambda order: True
    monkeypatch.setattr(stop, "_received", [])
    assert len(project.build(Request(Selection(failed=True), LockChoice(), Options())).images) == 4
    assert made_of(project, "child", "v-1-26010805") == (8, "", "")


def test_a_refresh_that_cannot_run_is_a_warning(project):
    night(project, 1)
    project.engine.is_down = True
    record = project.run(lock(project, 8, version=1))
    assert all(result.good for result in record.images) and "v-1-26010805" in public_tags(project, "app")
    assert "the old downloads stay in use: the engine cannot be reached" in record.warnings[0]


def test_a_refresh_keeps_to_a_rollback_that_e097bd0_made_without_a_pause(project):
    first, second = night(project, 1), night(project, 2)
    for result in second.values():
        for mark in (result.digest, result.own_tag):  # all that it stored
            project.registry.store().records.withdraw(mark)
    assert set(statuses(night(project, 8, version=2)).values()) == {"rejected", "blocked"}
    assert public_tags(project, "app")["v-1"] == first["v-1/app"].digest and len(project.engine.built) == 8
