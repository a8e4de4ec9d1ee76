"""Nights and prunes on several machines at once, each stopped at the worst moment for the other to run."""

import contextlib
from datetime import timedelta

import pytest

from nightly.operate import inventory
from nightly.operate.promote import Choice, promote
from nightly.operate.rollback import roll_back
from nightly.publish.restore import restore_from_notice
from nightly.records.kinds import DoomedImage, PruneNotice
from nightly.support.stop import Interrupted
from tests.helpers.nights import interrupted_by, night, public_tags, statuses


@pytest.mark.parametrize("moment", ["LIST app ", "PUT nightly-records prune-.*", "DELETE app .*", "DELETE child .*"])
def test_a_night_that_reuses_an_old_key_beside_a_prune_keeps_its_images(project, moment):
    night(project, 1)
    night(project, 2)
    third = {}
    project.prune(interrupted_by(project, moment, lambda: third.update(night(project, 3, version=1))), keep_last=1)
    for result in third.values():
        tags = public_tags(project, result.image)
        assert tags[result.cell] == tags[f"{result.cell}-26010305"] == result.digest
    assert set(statuses(night(project, 4, version=1)).values()) == {"reused"}


def test_the_next_run_finishes_the_restore_for_a_prune_that_was_killed(project):
    first = night(project, 1)
    night(project, 2)
    deleted = []

    def network(method, repository, tag):
        if deleted:
            raise Interrupted
        if method == "DELETE":
            deleted.append(night(project, 3, version=1))

    with contextlib.suppress(Interrupted):
        project.prune(project.registry.store(network), keep_last=1)
    assert "v-1-26010305" not in public_tags(project, "app")
    assert set(statuses(night(project, 4, version=1)).values()) == {"reused"}
    assert public_tags(project, "app")["v-1-26010305"] == first["v-1/app"].digest


def test_a_deletion_that_lands_in_the_middle_of_a_night_is_undone_by_that_night(project):
    first = night(project, 1, cell="v-1", image="app")["v-1/app"]
    night(project, 2, cell="v-1", image="app")

    def killed(method, repository, tag):
        if method == "DELETE":
            raise Interrupted

    with contextlib.suppress(Interrupted):
        project.prune(project.registry.store(killed), keep_last=1)
    store = interrupted_by(project, "PUT app v-1", lambda: project.registry.store().images.delete("app", first.digest))
    night(project, 3, version=1, store=store, cell="v-1", image="app")
    assert public_tags(project, "app")["v-1-26010305"] == public_tags(project, "app")["v-1"] == first.digest


def test_a_restore_does_not_give_a_pruned_key_to_a_forced_build_that_was_rejected(project):
    pruned = night(project, 1)["v-1/app"]
    night(project, 2)

    def killed(method, repository, tag):
        if (method, repository) == ("DELETE", "nightly-records"):
            raise Interrupted

    with contextlib.suppress(Interrupted):
        project.prune(project.registry.store(killed), keep_last=1)
    project.engine.passes = lambda order, check: False
    rejected = night(project, 3, version=1, force=True)["v-1/app"]
    assert project.registry.tags["app"].get(pruned.own_tag) != rejected.digest


def test_a_restores_slow_write_does_not_outlast_a_newer_night(project):
    night(project, 1)
    night(project, 2)
    meanwhile = {("DELETE", "app"): (3, 1), ("PUT", "app", "v-1"): (4, 4)}  # the night's day and version
    newest = {}

    def network(*request):
        for start in [start for start in meanwhile if request[: len(start)] == start]:
            newest.update(night(project, *meanwhile.pop(start)))

    project.prune(project.registry.store(network), keep_last=1)
    assert not meanwhile and public_tags(project, "app")["v-1"] == newest["v-1/app"].digest


def promote_as_stable(project, day):
    store, template = project.registry.store(), "${{ cell }}-stable"
    promote(project.planner.project, store, Choice(f"26010{day}05", ["v-1"]), template=template, to=None)


@pytest.mark.parametrize("moment", ["PUT nightly-records prune-.*", "DELETE app .*"])
def test_a_promoted_tag_that_a_rollback_takes_back_beside_a_prune_keeps_its_image(project, monkeypatch, moment):
    monkeypatch.setattr(inventory, "PRESUMED_DEAD", timedelta())  # so that the promotions are old
    first, _, _ = (night(project, day, cell="v-1") for day in (1, 2, 3))
    promote_as_stable(project, 1)
    promote_as_stable(project, 3)
    store = interrupted_by(project, moment, lambda: roll_back(project.planner, project.registry.store(), ["v-1"], None))
    project.prune(store, keep_last=2)
    for result in first.values():
        assert public_tags(project, result.image).get("v-1-stable") == result.digest


@pytest.mark.parametrize(("days", "rolls_back"), [((1, 2), False), ((2, 1), False), ((1, 2), True), ((2,), True)])
def test_a_restore_gives_a_promoted_tag_only_to_the_newest_promotion_that_stands(project, days, rolls_back):
    digests = {day: night(project, day, cell="v-1")["v-1/app"].digest for day in (1, 2)}
    for day in days:
        promote_as_stable(project, day)
    if rolls_back:
        roll_back(project.planner, project.registry.store(), ["v-1"], None)
    del project.registry.tags["app"]["v-1-stable"]
    doomed = [DoomedImage(image="app", digest=digest) for digest in digests.values()]
    notice = PruneNotice(known_runs=set(), images=doomed, backups={})
    restore_from_notice(project.registry.store(), project.planner.project.config, notice)
    standing = [digests[day] for day in days if not (rolls_back and day == 2)]
    assert public_tags(project, "app").get("v-1-stable") == (standing[-1] if standing else None)


def test_an_old_notice_does_not_undo_a_later_prune_that_knew_of_the_run(project):
    def killed(method, repository, tag):
        if method == "DELETE":
            raise Interrupted

    pruned = night(project, 1)["v-1/app"]
    night(project, 2)
    with contextlib.suppress(Interrupted):
        project.prune(project.registry.store(killed), keep_last=1)
    night(project, 3, version=1)
    night(project, 4)
    project.prune(interrupted_by(project, "DELETE nightly-records .*", lambda: night(project, 5)), keep_last=1)
    assert pruned.digest not in project.registry.labels["app"]
