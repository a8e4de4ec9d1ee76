"""Generations: when a cell's downloads are taken anew, and what a refresh may never cost."""

import contextlib
import copy

import pytest

from nightly.attempt.model import Options
from nightly.night.request import LockChoice, Request, Selection
from nightly.operate.rollback import resume, roll_back
from nightly.support import stop
from nightly.support.errors import TransientError
from sandbox.memory.upstreams import commit_id
from tests.nights import interrupted_by, lock, night, public_tags, statuses


def order_of(project, image, tag):
    return project.engine.built[public_tags(project, image)[tag]]


def made_of(project, image, tag="v-1"):
    """The number of the commit that a tag's image has, and the generations of it and its parent."""
    order = order_of(project, image, tag)
    number = next(n for n in range(99) if commit_id("up", n) == order.build.inputs.sources["up"].commit)
    return number, order.cache_bust, *(project.engine.built[one.digest].cache_bust for one in order.parents.values())


def new_packages_break_the_child(project, cells=("v-1", "v-2")):
    def passes(order, check):
        parents = project.engine.built[order.digest].parents.values()
        return order.job.cell.name not in cells or not any(project.engine.built[p.digest].cache_bust for p in parents)

    project.engine.passes = passes


def share_app(project):
    del project.config["images"]["app"]["args"]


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


def test_a_force_that_ends_after_a_rollback_is_what_later_builds_start_from(project):
    night(project, 1), night(project, 2)
    pending = [lambda: roll_back(project.planner, project.registry.store(), ["v-1"], None)]
    project.engine.compiles = lambda order: not pending or pending.pop()()
    forced = night(project, 3, force=True, cell="v-1")["v-1/app"]
    resume(project.planner, project.registry.store(), ["v-1"])
    night(project, 4)
    assert made_of(project, "app") == (4, forced.cache_bust)


def test_prune_keeps_the_parent_that_a_kept_image_was_built_on(project):
    first = night(project, 1)["v-1/app"]
    night(project, 8, version=1, image="app")
    project.prune(keep_last=1)
    assert project.registry.tags["app"][first.own_tag] == first.digest
    assert "v-1-26010105" not in public_tags(project, "app")


def test_prune_deletes_the_older_generations_of_a_key_and_in_the_end_their_failures(project):
    project.engine.passes = lambda order, check: project.engine.built[order.digest].cache_bust != "g26011505"
    for day in (1, 8, 15, 22, 29):
        night(project, day, version=1)
    project.prune(keep_last=1)
    assert [len(project.registry.labels[image]) for image in ("app", "child")] == [2, 2]
    assert any(name.startswith("fail-") for name in project.registry.documents["nightly-records"])
    project.prune(keep_last=1)
    assert not any(name.startswith("fail-") for name in project.registry.documents["nightly-records"])


def test_a_child_is_withdrawn_with_its_parents_generation(project):
    night(project, 1)
    night(project, 2, force=True, image="app")
    night(project, 2)
    store = interrupted_by(project, "PUT .* pause-.*", lambda: night(project, 3, cell="v-1"))
    roll_back(project.planner, store, ["v-1"], "26010105")
    resume(project.planner, project.registry.store(), ["v-1"])
    assert made_of(project, "child") == (1, "", "")
    night(project, 4, cell="v-1")
    assert made_of(project, "child") == (4, "", "")


def test_a_held_child_that_a_rollback_leaves_keeps_no_generation_of_its_parent_alive(project):
    def passes(order, check):
        commit = project.engine.built[order.digest].build.inputs.sources["up"].commit
        return order.job.name == "app" or commit != commit_id("up", 2)

    share_app(project)
    project.config["recover"], project.engine.passes = {"hold": "7d"}, passes
    night(project, 1)
    night(project, 2, force=True, image="app")
    held = night(project, 2)["v-2/child"]
    roll_back(project.planner, project.registry.store(), ["v-1"], "26010105")
    assert held.held and public_tags(project, "child")["v-2"] == held.digest
    resume(project.planner, project.registry.store(), ["v-*"])
    night(project, 3)
    assert (made_of(project, "app", "v-2"), made_of(project, "child", "v-2")) == ((3, ""), (3, "", ""))
