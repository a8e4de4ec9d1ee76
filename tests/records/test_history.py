import json

import pytest

from nightly.records import kinds
from nightly.records.loading import require_image
from nightly.report import status
from nightly.support.errors import NightlyError, UsageError
from tests.helpers.nights import lock, night, public_tags
from tests.helpers.operating import grid, promoted

MIRROR = "mirror.invalid/ml"


def test_an_image_that_fails_a_new_check_keeps_its_tag_and_is_called_failing_until_the_check_goes(project):
    project.config["recover"] = {"hold": "7d"}
    good = night(project, 1)["v-1/app"]
    project.config["images"]["app"]["checks"]["new"] = {"run": ["new"]}
    project.engine.passes = lambda order, check: check.name != "new"
    night(project, 2, version=1)
    assert "its last good image fails new too" in "".join(project.run(lock(project, 3)).warnings)
    project.prune(keep_last=1)
    assert public_tags(project, "app")["v-1"] == good.digest
    for images, words in [(["app"], "has failed new since"), (["child"], "has failed new of app since")]:
        with pytest.raises(UsageError, match=words):
            promoted(project, "26010105", ["v-1"], images)
    assert status.as_json(grid(project), [])["cells"][0]["last_good"][0]["failing"] == ["new"]
    assert "the tags of app in v-1 name an image that has failed new" in "".join(status.cautions(grid(project)))

    del project.config["images"]["app"]["checks"]["new"]
    night(project, 4, version=1)
    assert len(promoted(project, "26010105")) == 4


def test_a_failure_in_another_cells_lane_leaves_a_shared_image_standing(project):
    project.config["lanes"] = {"gpu1": {}, "gpu2": {}}
    project.config["images"]["app"] |= {"args": {}, "checks": {"gpu": {"run": ["gpu"], "lane": "gpu${{ matrix.n }}"}}}
    project.engine.passes = lambda order, check: check.spec.lane != "gpu2"
    night(project, 1)
    assert len(promoted(project, None, ["v-1"])) == 2


def test_a_dated_tag_that_a_kill_leaves_is_mirrored_and_pruned_like_any(project):
    project.config["mirrors"], dead = [MIRROR], []

    def network(method, repository, tag):
        if dead:
            raise NightlyError("killed")
        if (method, tag) == ("PUT", "v-1-26010105"):
            dead.append(tag)

    night(project, 1, store=project.registry.store(network), cell="v-1")
    night(project, 2)
    assert "v-1-26010105" in project.registry.other(MIRROR).tags["app"]
    documents = project.registry.documents["nightly-records"]
    for name in [name for name in documents if name.startswith("run-26010105")]:
        documents[name] = json.dumps(json.loads(documents[name]) | {"updated": "2026-01-01T05:00:00Z"}).encode()
    project.prune(keep_last=1)
    assert "v-1-26010105" not in {*public_tags(project, "app"), *project.registry.other(MIRROR).tags["app"]}


def test_a_cell_that_has_left_the_matrix_is_warned_of_once(project):
    night(project, 1)
    project.config["variants"]["v"]["matrix"]["n"] = [1]
    warnings = [project.run(lock(project, day)).warnings for day in (2, 3)]
    assert warnings == [["v-2 has left the matrix, so its tags no longer move"], []]


def test_a_failure_outlives_a_skip_until_the_check_passes(project, skippable):
    no_gpu = project.engine.can_run
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    assert night(project, 1)["v-1/app"].status == "rejected"

    project.engine.can_run = no_gpu
    project.config["images"]["app"]["checks"]["gpu"]["timeout"] = "1h"
    assert "it cannot run now: no GPU" in night(project, 2, version=1)["v-1/app"].reason
    assert public_tags(project, "app") == {}

    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: True
    night(project, 3, version=1)
    project.engine.can_run = no_gpu
    project.config["images"]["app"]["checks"]["gpu"]["timeout"] = "2h"
    assert night(project, 4, version=1)["v-1/app"].status == "reused"


@pytest.mark.parametrize("has_earlier", [True, False])
def test_an_untested_image_loses_its_moving_tags_when_it_fails_the_skipped_check(project, skippable, has_earlier):
    project.config["mirrors"] = [MIRROR]
    earlier = night(project, 1)["v-1/app"].digest if has_earlier else None
    untested = night(project, 2)["v-1/app"]
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    assert night(project, 3, version=2)["v-1/app"].status == "rejected"
    assert public_tags(project, "app").get("v-1") == project.registry.other(MIRROR).tags["app"].get("v-1") == earlier
    with pytest.raises(UsageError, match="was untested, and has failed gpu since"):
        require_image(project.registry.store(), project.history(), untested, "26010205")

    project.engine.passes = lambda order, check: True
    night(project, 4, version=2)
    assert public_tags(project, "app")["v-1"] == untested.digest


@pytest.mark.parametrize("is_one_left", [False, True])
def test_a_failed_image_loses_its_moving_tags_although_those_before_it_are_pruned(project, skippable, is_one_left):
    earlier = [night(project, day)["v-1/app"].digest for day in range(1, 9)]
    night(project, 9)
    for digest in earlier[is_one_left:]:  # their records stay, as when the nights are kept for another cell
        project.registry.store().images.delete("app", digest)
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    for day in (10, 11):
        assert night(project, day, version=9)["v-1/app"].status == "rejected"
        assert public_tags(project, "app").get("v-1") == (earlier[0] if is_one_left else None)


def test_a_failure_outlives_the_prune_of_its_image(project, skippable):
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    failed = night(project, 1)["v-1/app"].digest
    project.engine.passes = lambda order, check: True
    night(project, 2)
    project.prune(keep_last=1)
    assert failed not in project.registry.labels["app"]
    assert project.registry.store().records.failure(kinds.verdict_id(failed, "gpu", None, is_benchmark=False))
