from datetime import timedelta

import pytest

from nightly.operate.promote import Choice, promote
from nightly.operate.rollback import roll_back
from nightly.report import status
from nightly.support.errors import TransientError
from tests.helpers.nights import night, public_tags, statuses
from tests.helpers.operating import grid, promoted, refused, rollback

MIRROR, PRODUCTION = "mirror.invalid/ml", "production.invalid/ml"


def promote_night(project, date, tag, *cells, to=None, store=None):
    return promote(project.planner.project, store or project.registry.store(), Choice(date, cells), template=tag, to=to)


@pytest.mark.parametrize(("tag", "to"), [(None, PRODUCTION), ("${{ cell }}-stable", None)])
def test_a_promoted_tag_follows_a_rollback_or_the_rollback_says_so(project, monkeypatch, tag, to):
    monkeypatch.setattr("nightly.operate.inventory.PRESUMED_DEAD", timedelta())
    registry, name = (project.registry.other(to), "v-1") if to else (project.registry, "v-1-stable")
    nights = {day: night(project, day) for day in (1, 2, 3)}
    for date in ("26010205", "26010305"):
        promote_night(project, date, tag, to=to)
    project.prune(keep_last=3)
    assert rollback(project).shortfalls == []
    assert registry.tags["app"][name] == nights[2]["v-1/app"].digest
    assert f"app:{name}: its image was withdrawn" in "".join(rollback(project, "v-1", "26010105").shortfalls)


def test_a_promotion_reaches_a_mirror_that_was_down_in_the_next_run(project):
    project.config["mirrors"] = [MIRROR]
    _, second = night(project, 1), night(project, 2)
    promote_night(project, "26010105", "stable", "v-1")

    def network(method, repository, tag):
        if repository.startswith(MIRROR):
            raise TransientError("down")

    promote_night(project, "26010205", "stable", "v-1", store=project.registry.store(network))
    assert project.registry.other(MIRROR).tags["app"]["stable"] != second["v-1/app"].digest
    night(project, 3, cell="v-2")
    assert project.registry.other(MIRROR).tags["app"]["stable"] == second["v-1/app"].digest


def test_a_tag_that_somebody_has_moved_by_hand_is_not_taken_back(project):
    project.config["mirrors"] = [MIRROR]
    first, _ = night(project, 1), night(project, 2)
    promote_night(project, "26010205", "stable", "v-1")
    project.registry.store().images.tag("app", first["v-2/app"].digest, "stable")
    night(project, 3)
    assert public_tags(project, "app")["stable"] == first["v-2/app"].digest


def test_prune_keeps_a_promoted_night_until_its_tag_moves_on(project, monkeypatch):
    monkeypatch.setattr("nightly.operate.inventory.PRESUMED_DEAD", timedelta())
    first, _, _ = (night(project, day) for day in (1, 2, 3))
    promote_night(project, "26010105", "${{ cell }}-stable")
    project.prune(keep_last=1)
    assert public_tags(project, "app")["v-1-stable"] == first["v-1/app"].digest
    assert set(statuses(night(project, 1)).values()) == {"reused"}

    promote_night(project, "26010305", "${{ cell }}-stable")
    project.prune(keep_last=1)
    assert first["v-1/app"].digest not in project.registry.labels["app"]


def test_a_promotion_that_makes_no_sense_changes_nothing(project, caplog):
    project.engine.passes = lambda order, check: order.job.id != ("v-2", "child")
    first = night(project, 1)
    night(project, 2)
    for words, *arguments in [
        ("say what to do", None),
        ("child in v-2 of night 26010105 was rejected", "${{ cell }}-stable", "v-2"),
        ("app differs between v-1 and v-2", "stable"),
        ("cannot be a tag", "a b", "v-1"),
        ("unknown name", "${{ cel }}", "v-1"),
        ("the nights write app:v-1 themselves", "v-1", "v-1"),
        ("the nights write app:v-1-26010205 themselves", "v-1-26010205", "v-1"),
    ]:
        refused(project, words, promote_night, "26010105", *arguments)
    assert len(promote_night(project, "26010105", "${{ cell }}-stable")) == 3
    assert "child in v-2 was rejected" in caplog.messages[-1]
    project.registry.store().images.delete("child", first["v-1/child"].digest)
    refused(project, "has been pruned", promote_night, "26010105", "other", "v-1")


def test_promote_takes_the_current_images_of_the_names_that_it_is_given(project):
    night(project, 1)
    second = night(project, 2, cell="v-1")
    assert [(one.cell, one.night) for one in promoted(project, None, (), ["child"])] == [
        ("v-1", "26010205"),
        ("v-2", "26010105"),
    ]
    assert public_tags(project, "child")["v-1-stable"] == second["v-1/child"].digest
    assert "v-1-stable" not in public_tags(project, "app")


def test_status_tells_of_a_promoted_tag_that_could_not_follow_a_rollback_until_it_is_mended(project):
    night(project, 1), night(project, 2)
    promoted(project, "26010205", ["v-1"], ["app"], tag="stable")
    assert [(tag.reference, tag.behind) for tag in grid(project).promoted] == [
        ("registry.invalid/ml/app:stable", False)
    ]
    roll_back(project.planner, project.registry.store(), ["v-1"], None)
    cell = status.as_json(grid(project), [])["cells"][0]
    assert cell["nights"]["26010205"] == cell["images"][0]["status"] == "withdrawn"
    night(project, 3)
    assert "app:stable still names an image that was withdrawn" in "".join(status.cautions(grid(project)))
    promoted(project, "26010105", ["v-1"], ["app"], tag="stable")
    assert not grid(project).promoted[0].behind


def test_promote_reads_old_nights_only_for_a_tag_that_may_be_theirs(project):
    for day in range(1, 7):
        night(project, day, cell="v-1")
    asked = []
    store = project.registry.store(lambda method, repository, tag: asked.append(tag))
    for _ in range(2):
        promote(project.planner.project, store, Choice(), template="stable", to=None)
    assert "stable" in public_tags(project, "app") and not [name for name in asked if "26010105" in name]
    refused(project, "the nights write app:v-1-26010105 themselves", promote_night, "26010605", "v-1-26010105", "v-1")


@pytest.mark.parametrize("to", [None, PRODUCTION])
def test_a_rollback_reaches_a_shared_image_that_was_promoted_for_a_cell_which_has_moved_on(project, to):
    del project.config["images"]["app"]["args"], project.config["images"]["child"]
    first = night(project, 1)["v-1/app"]
    promote_night(project, "26010105", "stable", "v-1", to=to)
    night(project, 2)
    promote_night(project, "26010205", "stable", "v-1", to=to)
    night(project, 3, cell="v-1")
    assert [pause.cell for pause in roll_back(project.planner, project.registry.store(), ["v-2"], None).pauses] == [
        "v-2"
    ]
    assert (project.registry.other(to) if to else project.registry).tags["app"]["stable"] == first.digest
