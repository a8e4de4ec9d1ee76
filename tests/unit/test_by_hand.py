"""`rollback` and `promote`."""

import copy
from datetime import timedelta

import pytest

from nightly.publish.promote import promote
from nightly.records.record import JobId
from nightly.recover.rollback import roll_back
from nightly.support.errors import TransientError, UsageError
from tests.nights import interrupted_by, night, public_tags, statuses


def rollback(project, cell="v-1", date=None, store=None):
    return roll_back(project.planner, store or project.registry.store(), [cell], date)


def promoted(project, date, tag, *cells):
    store = project.registry.store()
    return promote(project.planner.project, store, date, cells, template=tag, to=None)


def moving(project):
    return {
        f"{cell}/{image}": public_tags(project, image)[cell] for cell in ("v-1", "v-2") for image in ("app", "child")
    }


def digests(results, cell=""):
    return {name: result.digest for name, result in results.items() if name.startswith(cell)}


def refused(project, words, action, *arguments):
    before = copy.deepcopy((project.registry.tags, project.registry.documents))
    with pytest.raises(UsageError, match=words):
        action(project, *arguments)
    assert (project.registry.tags, project.registry.documents) == before


def test_nothing_puts_a_withdrawn_image_back_until_a_new_one_passes(project):
    first, second = night(project, 1), night(project, 2)
    night(project, 3, version=2)
    rollback(project)
    back = digests(first, "v-1") | digests(second, "v-2")
    assert moving(project) == back
    assert project.registry.store().records.last_good(JobId("v-1", "app")).date == "26010105"

    for day in (2, 4):  # a replay and a quiet night
        results = night(project, day, version=2, cell="v-1")
        assert statuses(results) == {"v-1/app": "rejected", "v-1/child": "blocked"}
    project.prune(keep_last=1)
    assert moving(project) == back and "v-1-26010405" not in public_tags(project, "app")

    baselines = {}
    project.engine.passes = lambda order, check: baselines.setdefault(order.job.id, order.baseline)
    assert moving(project) != digests(night(project, 5)) == moving(project)
    assert baselines["v-1", "app"].endswith(first["v-1/app"].digest)


def test_a_named_night_withdraws_all_that_came_after_it(project):
    first, _, _ = (night(project, day) for day in (1, 2, 3))
    rollback(project, "v-*", "26010105")
    assert moving(project) == digests(first)
    assert night(project, 2)["v-2/app"].status == "rejected"
    refused(project, "has withdrawn app in v-1 of night 26010205", rollback, "v-1", "26010205")


def test_what_another_cell_built_on_a_withdrawn_image_goes_back_too(project):
    del project.config["images"]["app"]["args"]
    first, _ = night(project, 1), night(project, 2)
    assert len(rollback(project)) == 4
    assert moving(project) == digests(first)


def test_a_moving_tag_that_the_older_image_never_had_is_removed(project):
    project.config["images"]["app"]["moving-tags"].append("${{ cell }}-${{ sources.up.short }}")
    night(project, 1)
    (_, newer_only) = night(project, 2)["v-1/app"].moving_tags
    assert rollback(project)[0].removed == [newer_only]
    assert newer_only.rpartition(":")[2] not in public_tags(project, "app")


def test_a_rollback_that_is_cut_short_is_finished_by_the_same_call(project):
    _, second, third = (night(project, day) for day in (1, 2, 3))

    def network(*request):
        if request == ("PUT", "child", "v-1"):
            raise TransientError("down")

    with pytest.raises(TransientError):
        rollback(project, store=project.registry.store(network))
    rollback(project)
    assert moving(project) == digests(second, "v-1") | digests(third, "v-2")


@pytest.mark.parametrize(
    "moment", ["HEAD app v-1-26010305", "PUT app v-1-26010305", "PUT nightly-records good-v-1-app.*"]
)
def test_a_quiet_night_that_overlaps_a_rollback_does_not_undo_it(project, moment):
    first, _ = night(project, 1), night(project, 2)
    night(project, 3, version=2, store=interrupted_by(project, moment, lambda: rollback(project)), cell="v-1")
    assert moving(project)["v-1/app"] == first["v-1/app"].digest


def test_a_rollback_that_makes_no_sense_changes_nothing(project):
    refused(project, "never had a good image", rollback)
    night(project, 1)
    night(project, 2, version=1)
    refused(project, "no earlier good night", rollback)
    refused(project, "has the images of night 26010105 already", rollback, "v-1", "26010105")
    project.engine.passes = lambda order, check: False
    night(project, 3)
    project.engine.passes = lambda order, check: True
    night(project, 4)
    refused(project, "app in v-1 was rejected in night 26010305", rollback, "v-1", "26010305")
    refused(project, "unknown night", rollback, "v-1", "26020105")
    refused(project, "unknown cell", rollback, "v-9")
    project.registry.store().images.delete("child", public_tags(project, "child")["v-1-26010105"])
    refused(project, "child in v-1 of night 26010205 has been pruned", rollback)


def test_prune_keeps_a_promoted_night_until_its_tag_moves_on(project, monkeypatch, caplog):
    monkeypatch.setattr("nightly.upkeep.inventory.PRESUMED_DEAD", timedelta())
    first, _, _ = (night(project, day) for day in (1, 2, 3))
    promoted(project, "26010105", "${{ cell }}-stable")
    project.prune(keep_last=1)
    assert public_tags(project, "app")["v-1-stable"] == first["v-1/app"].digest
    assert set(statuses(night(project, 1)).values()) == {"reused"}

    promoted(project, "26010305", "${{ cell }}-stable")
    project.prune(keep_last=1)
    assert first["v-1/app"].digest not in project.registry.labels["app"]
    night(project, 4)
    promoted(project, "26010405", "stable", "v-1")
    rollback(project)
    assert "app:stable still names a withdrawn image" in "".join(caplog.messages)


def test_a_promotion_that_makes_no_sense_changes_nothing(project, caplog):
    project.engine.passes = lambda order, check: order.job.id != ("v-2", "child")
    first = night(project, 1)
    for words, *arguments in [
        ("say what to do", None),
        ("child in v-2 was rejected", "${{ cell }}-stable", "v-2"),
        ("app differs between v-1 and v-2", "stable"),
        ("cannot be a tag", "a b", "v-1"),
        ("unknown name", "${{ cel }}", "v-1"),
        ("the nights write app:v-1 themselves", "v-1", "v-1"),
    ]:
        refused(project, words, promoted, "26010105", *arguments)
    assert len(promoted(project, "26010105", "${{ cell }}-stable")) == 3
    assert "child in v-2 was rejected" in caplog.messages[-1]
    project.registry.store().images.delete("child", first["v-1/child"].digest)
    refused(project, "has been pruned", promoted, "26010105", "other", "v-1")
