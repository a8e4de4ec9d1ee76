"""What `--force` replaces, and what it leaves."""

import pytest

from nightly.attempt.model import Options
from nightly.night.request import LockChoice, Request, Selection
from nightly.operate.rollback import resume, roll_back
from nightly.records.record import Record
from nightly.support.errors import UsageError
from tests.helpers.nights import interrupted_by, lock, made_of, night, public_tags, statuses


def test_later_builds_start_from_a_forced_builds_layers_unless_it_was_rejected(project):
    def cache_bust(results, job="v-1/app"):
        return project.engine.built[results[job].digest].cache_bust

    assert cache_bust(night(project, 1)) == ""
    forced = cache_bust(night(project, 2, version=1, force=True, cell="v-1"))
    third = night(project, 3)
    assert forced and (cache_bust(third), cache_bust(third, "v-2/app")) == (forced, "")

    project.engine.passes = lambda order, check: False
    night(project, 4, version=3, force=True)
    assert cache_bust(night(project, 5)) == forced


def test_the_good_build_keeps_its_key_until_a_forced_one_has_passed(project):
    good = night(project, 1)["v-1/app"]
    project.engine.passes = lambda order, check: order.digest == good.digest
    assert night(project, 2, version=1, force=True)["v-1/app"].status == "rejected"
    assert night(project, 3, version=1)["v-1/app"].digest == good.digest

    project.engine.passes = lambda order, check: True
    forced = night(project, 4, version=1, force=True)["v-1/app"]
    assert night(project, 5, version=1)["v-1/app"].digest == forced.digest != good.digest


def test_forcing_a_child_leaves_the_guard_on_its_parents_tags(project):
    night(project, 1)
    before = public_tags(project, "app")
    with pytest.raises(UsageError, match="app:v-1-26010105 already names another image"):
        night(project, 1, version=2, force=True, image="child")
    assert public_tags(project, "app") == before


@pytest.mark.parametrize("parent_has_tags", [True, False])
def test_children_follow_a_parent_that_was_forced_in_their_night_and_only_there(project, parent_has_tags):
    if not parent_has_tags:
        project.config["images"]["app"]["tags"] = []
    first = night(project, 1)
    night(project, 2, version=1)
    parent = night(project, 2, version=1, force=True, image="app")["v-1/app"]
    child = night(project, 2, version=1)["v-1/child"]
    assert project.engine.built[child.digest].parents["app"].digest == parent.digest
    assert public_tags(project, "child")["v-1-26010205"] == public_tags(project, "child")["v-1"] == child.digest

    replayed = night(project, 1)
    assert set(statuses(replayed).values()) == {"reused"}
    assert replayed["v-1/child"].digest == first["v-1/child"].digest

    project.config["images"]["child"]["args"]["N"] += "-changed"
    with pytest.raises(UsageError, match="already names another image"):
        night(project, 2, version=1)


@pytest.mark.parametrize("scope", ["pr-1", "bisect"])
def test_a_scopes_older_forced_build_does_not_hide_the_real_nights(project, scope):
    night(project, 1, force=True, store=project.registry.store(scope=scope))
    real = night(project, 2, force=True)["v-1/app"]
    scoped = night(project, 3, store=project.registry.store(scope=scope))["v-1/app"]
    assert project.engine.built[scoped.digest].cache_bust == project.engine.built[real.digest].cache_bust


def test_a_plain_run_does_not_build_what_an_unfinished_force_has_begun(project):
    first = night(project, 1)
    begun = first["v-1/app"].model_copy(update={"digest": None, "finished": None, "status": "cancelled", "tags": []})
    child = first["v-1/child"].model_copy(update={"digest": None, "finished": None, "status": "cancelled", "tags": []})
    begun.cache_bust = child.cache_bust = "g26010205f1"
    begun.refreshed = child.refreshed = "26010205"
    project.registry.store().records.add_run(Record(lock=lock(project, 2, version=1), images=[begun, child]))
    assert set(statuses(night(project, 2, version=1)).values()) == {"reused"}


def test_a_paused_cell_keeps_its_forced_layers_through_nights_that_leave_it_out(project):
    night(project, 1)
    night(project, 2)
    roll_back(project.planner, project.registry.store(), ["v-2"], None)
    forced = night(project, 3, force=True, cell="v-2")["v-2/app"].cache_bust
    for day in (4, 5, 6):
        night(project, day, cell="v-1")
    assert night(project, 7)["v-2/app"].cache_bust == forced != ""


def test_taking_up_an_earlier_forces_layers_brings_back_no_withdrawn_commit(project):
    del project.config["images"]["app"]["args"]
    night(project, 1), night(project, 2)
    roll_back(project.planner, project.registry.store(), ["v-*"], None)
    night(project, 3, force=True, cell="v-1", image="app")
    assert set(statuses(night(project, 4, version=2)).values()) == {"paused"}
    assert set(statuses(night(project, 5, version=2, force=True)).values()) <= {"built", "reused"}


def test_a_force_that_ends_after_a_rollback_is_what_later_builds_start_from(project):
    night(project, 1), night(project, 2)
    pending = [lambda: roll_back(project.planner, project.registry.store(), ["v-1"], None)]
    project.engine.compiles = lambda order: not pending or pending.pop()()
    forced = night(project, 3, force=True, cell="v-1")["v-1/app"]
    resume(project.planner, project.registry.store(), ["v-1"])
    night(project, 4)
    assert made_of(project, "app") == (4, forced.cache_bust)


def test_a_paused_cell_keeps_its_forced_layers_although_its_newest_pass_has_failed_since(project):
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True}
    night(project, 1), night(project, 2)
    roll_back(project.planner, project.registry.store(), ["v-2"], None)
    forced = night(project, 3, force=True, cell="v-2")["v-2/app"].cache_bust
    for day in (4, 5, 6):
        night(project, day, cell="v-1")
    project.engine.can_run = lambda check: check.run != ("gpu",)
    untested = night(project, 7)["v-2/app"]
    project.engine.can_run = lambda check: True
    project.engine.passes = lambda order, check: (order.digest, check.name) != (untested.digest, "gpu")
    assert night(project, 8, version=7)["v-2/app"].status == "rejected"
    assert night(project, 9)["v-2/app"].cache_bust == forced != ""


@pytest.mark.parametrize("failed", [True, False], ids=["--failed", "--night"])
@pytest.mark.parametrize("building", ["app", "child"])
def test_a_repair_beside_a_force_moves_no_own_tag_and_repeats_no_finished_build(project, failed, building):
    repair = [Request(Selection(failed=failed), LockChoice(night="26010205"), Options())]
    project.config["variants"]["v"]["matrix"]["n"] = [1]

    def compiles(order):
        if order.build.name == building and repair:
            assert all(result.good for result in project.build(repair.pop()).images)
        return True

    first = night(project, 1)
    project.engine.compiles = compiles
    assert set(statuses(night(project, 2, force=True)).values()) == {"built"}
    built = project.engine.built
    assert all(project.registry.tags[order.build.name][order.tag] == digest for digest, order in built.items())
    assert [order.build.name for order in built.values()].count("app") == (3 if building == "app" else 2)
    assert night(project, 3)["v-1/child"].cache_bust not in ("", first["v-1/child"].cache_bust)


def test_a_force_that_a_later_night_overtook_is_remembered_through_nights_that_fail(project):
    night(project, 1)
    pending = [lambda: night(project, 3, version=1)]
    project.engine.compiles = lambda order: not pending or pending.pop()()
    forced = night(project, 2, version=1, force=True)["v-1/app"]
    project.engine.compiles = lambda order: False
    night(project, 4), night(project, 5), night(project, 6)
    project.engine.compiles = lambda order: True
    night(project, 7)
    assert made_of(project, "app") == (7, forced.cache_bust)


def test_a_slow_run_does_not_take_the_moving_tag_from_its_nights_force(project):
    night(project, 1)
    forced = {}
    slow = interrupted_by(project, "PUT app v-1", lambda: forced.update(night(project, 2, force=True, image="app")))
    night(project, 2, store=slow, cell="v-1", image="app")
    tags = public_tags(project, "app")
    assert tags["v-1"] == tags["v-1-26010205"] == forced["v-1/app"].digest
