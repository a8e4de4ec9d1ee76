"""`rollback`, `resume` and `promote`."""

import contextlib
import copy
from datetime import timedelta

import pytest

from nightly.notify import webhooks
from nightly.operate.promote import Choice, promote
from nightly.operate.rollback import resume, roll_back
from nightly.support.errors import TransientError, UsageError
from nightly.support.stop import Interrupted
from tests.nights import interrupted_by, lock, night, public_tags, statuses

MIRROR, PRODUCTION = "mirror.invalid/ml", "production.invalid/ml"


def rollback(project, cell="v-1", date=None, store=None):
    return roll_back(project.planner, store or project.registry.store(), [cell], date)


def resumed(project, cell="v-1"):
    return resume(project.planner, project.registry.store(), [cell])


def promoted(project, date, tag, *cells, to=None, store=None):
    return promote(project.planner.project, store or project.registry.store(), Choice(date, cells), template=tag, to=to)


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


def test_a_named_night_withdraws_all_that_came_after_it(project):
    first, _, _ = (night(project, day) for day in (1, 2, 3))
    rollback(project, "v-*", "26010105")
    assert moving(project) == digests(first)
    assert night(project, 2)["v-2/app"].status == "paused"
    refused(project, "app in v-1 of night 26010205 was withdrawn", rollback, "v-1", "26010205")


def test_what_another_cell_built_on_a_withdrawn_image_goes_back_too(project):
    del project.config["images"]["app"]["args"]
    first, _ = night(project, 1), night(project, 2)
    assert len(rollback(project).moves) == 4
    assert moving(project) == digests(first)


def test_a_moving_tag_that_the_older_image_never_had_is_removed(project):
    project.config["images"]["app"]["moving-tags"].append("${{ cell }}-${{ sources.up.short }}")
    project.config["mirrors"] = [MIRROR]
    night(project, 1)
    (_, newer_only) = night(project, 2)["v-1/app"].moving_tags
    assert rollback(project).moves[0].removed == [newer_only]
    assert newer_only.rpartition(":")[2] not in public_tags(project, "app")
    assert project.registry.other(MIRROR).tags["app"] == public_tags(project, "app")


@pytest.mark.parametrize(
    "moment", ["PUT nightly-records pause-", "PUT nightly-records withdrawn-", "PUT child v-1", "-"]
)
def test_a_second_rollback_only_finishes_the_first(project, moment):
    first, second, third = (night(project, day) for day in (1, 2, 3))

    def network(*request):
        if " ".join(request).startswith(moment):
            raise Interrupted

    with contextlib.suppress(Interrupted):
        rollback(project, store=project.registry.store(network))
    assert [move.left.date for move in rollback(project).moves] == ["26010305"] * 2
    assert moving(project) == digests(second, "v-1") | digests(third, "v-2")
    rollback(project, "v-1", "26010105")
    assert moving(project) == digests(first, "v-1") | digests(third, "v-2")


def test_a_rollback_lasts_until_resume(project):
    first, _ = night(project, 1), night(project, 2)
    rollback(project)
    for day in (2, 3):  # a replay and a quiet night
        record = project.run(lock(project, day, version=2), cell="v-1")
        assert [(result.status, result.ended_well) for result in record.images] == [("paused", True)] * 2
        assert "nightly resume --cell v-1" in record.warnings[0]

    fourth = night(project, 4)
    project.prune(keep_last=1)
    assert (fourth["v-1/app"].paused, fourth["v-1/app"].moving_tags, fourth["v-2/app"].paused) == ("26010105", [], None)
    assert public_tags(project, "app")["v-1-26010405"] == fourth["v-1/app"].digest
    assert moving(project) == digests(first, "v-1") | digests(fourth, "v-2")
    refused(project, "`nightly resume` goes forward", rollback, "v-1", "26010405")
    refused(project, "no rollback has paused v-2", resumed, "v-2")

    for _ in range(2):
        assert [move.reached.date for move in resumed(project).moves] == ["26010405"] * 2
        assert moving(project) == digests(fourth)
    assert moving(project) != digests(night(project, 5)) == moving(project)


def test_the_webhooks_hear_once_of_a_rollback_and_of_its_end(project, monkeypatch):
    posted = []
    monkeypatch.setattr(webhooks, "_post", lambda hook, date, events: posted.extend(events) or True)
    project.config["notify"] = [{"url": "http://hook.invalid"}]
    night(project, 1), night(project, 2)
    for command in (rollback, rollback, resumed, resumed):
        webhooks.of_pauses(project.planner.project, project.registry.store(), command(project).pauses)
    assert [(event.kind, event.details["night"]) for event in posted] == [
        ("rolled-back", "26010105"),
        ("resumed", None),
    ]


def test_a_label_with_the_date_does_not_bring_the_withdrawn_commit_back(project):
    project.config["images"]["app"]["labels"] = {"night": "${{ date }}"}
    first, _ = night(project, 1), night(project, 2)
    rollback(project, "v-*")
    assert night(project, 3, version=2)["v-1/app"].status == "paused"
    assert moving(project) == digests(first)


def test_what_was_withdrawn_is_not_built_again_after_a_prune(project):
    _, second, _ = (night(project, day) for day in (1, 2, 3))
    night(project, 4, version=2)
    rollback(project, "v-*")
    resumed(project, "v-*")
    night(project, 5)
    project.prune(keep_last=1)
    assert second["v-1/app"].digest not in project.registry.labels["app"]
    built = len(project.engine.built)
    assert night(project, 6, version=2)["v-1/app"].status == "rejected"
    assert len(project.engine.built) == built
    assert night(project, 7, version=2, force=True)["v-1/app"].moving_tags


def test_a_rollback_takes_back_a_forced_build_with_its_layers(project):
    night(project, 1)
    kept = night(project, 2, version=1, force=True)
    night(project, 3, version=1, force=True)
    rollback(project, "v-*")
    assert digests(night(project, 4, version=1)) == digests(kept)
    busts = [project.engine.built[results["v-1/app"].digest].cache_bust for results in (kept, night(project, 5))]
    assert busts[0] == busts[1] != ""


@pytest.mark.parametrize(("tag", "to"), [(None, PRODUCTION), ("${{ cell }}-stable", None)])
def test_a_promoted_tag_follows_a_rollback_or_the_rollback_says_so(project, monkeypatch, tag, to):
    monkeypatch.setattr("nightly.operate.inventory.PRESUMED_DEAD", timedelta())
    registry, name = (project.registry.other(to), "v-1") if to else (project.registry, "v-1-stable")
    nights = {day: night(project, day) for day in (1, 2, 3)}
    for date in ("26010205", "26010305"):
        promoted(project, date, tag, to=to)
    project.prune(keep_last=3)
    assert rollback(project).shortfalls == []
    assert registry.tags["app"][name] == nights[2]["v-1/app"].digest
    assert f"app:{name}: its image was withdrawn" in "".join(rollback(project, "v-1", "26010105").shortfalls)


def test_a_promotion_reaches_a_mirror_that_was_down_in_the_next_run(project):
    project.config["mirrors"] = [MIRROR]
    _, second = night(project, 1), night(project, 2)
    promoted(project, "26010105", "stable", "v-1")

    def network(method, repository, tag):
        if repository.startswith(MIRROR):
            raise TransientError("down")

    promoted(project, "26010205", "stable", "v-1", store=project.registry.store(network))
    assert project.registry.other(MIRROR).tags["app"]["stable"] != second["v-1/app"].digest
    night(project, 3, cell="v-2")
    assert project.registry.other(MIRROR).tags["app"]["stable"] == second["v-1/app"].digest


def test_a_tag_that_somebody_has_moved_by_hand_is_not_taken_back(project):
    project.config["mirrors"] = [MIRROR]
    first, _ = night(project, 1), night(project, 2)
    promoted(project, "26010205", "stable", "v-1")
    project.registry.store().images.tag("app", first["v-2/app"].digest, "stable")
    night(project, 3)
    assert public_tags(project, "app")["stable"] == first["v-2/app"].digest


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
    refused(project, "app in v-1 of night 26010305 was rejected", rollback, "v-1", "26010305")
    refused(project, "unknown night", rollback, "v-1", "26020105")
    refused(project, "unknown cell", rollback, "v-9")
    project.registry.store().images.delete("child", public_tags(project, "child")["v-1-26010105"])
    refused(project, "child in v-1 of night 26010205 has been pruned", rollback)


def test_prune_keeps_a_promoted_night_until_its_tag_moves_on(project, monkeypatch):
    monkeypatch.setattr("nightly.operate.inventory.PRESUMED_DEAD", timedelta())
    first, _, _ = (night(project, day) for day in (1, 2, 3))
    promoted(project, "26010105", "${{ cell }}-stable")
    project.prune(keep_last=1)
    assert public_tags(project, "app")["v-1-stable"] == first["v-1/app"].digest
    assert set(statuses(night(project, 1)).values()) == {"reused"}

    promoted(project, "26010305", "${{ cell }}-stable")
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
        refused(project, words, promoted, "26010105", *arguments)
    assert len(promoted(project, "26010105", "${{ cell }}-stable")) == 3
    assert "child in v-2 was rejected" in caplog.messages[-1]
    project.registry.store().images.delete("child", first["v-1/child"].digest)
    refused(project, "has been pruned", promoted, "26010105", "other", "v-1")
