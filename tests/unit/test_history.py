"""What stands, what is current, and what it costs to know that."""

import copy
import json
import threading
import tracemalloc
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest

from nightly.operate.promote import Choice, promote
from nightly.operate.rollback import resume, roll_back
from nightly.records.record import JobId
from nightly.report import page, status
from nightly.support.clock import now
from nightly.support.errors import NightlyError, UsageError
from sandbox.memory.upstreams import commit_id
from tests.nights import lock, night, public_tags, statuses

MIRROR = "mirror.invalid/ml"
REGISTRIES = Path(__file__).parents[1] / "stored/e6784fb/registries"


def grid(project):
    return status.grid(project.registry.store(), project.planner.project, (), 7, None)


def promoted(project, *choice, tag="${{ cell }}-stable"):
    return promote(project.planner.project, project.registry.store(), Choice(*choice), template=tag, to=None)


def test_what_is_built_on_an_untested_image_goes_back_with_it(project):
    project.config["lanes"] = {"gpu": {}}
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True, "lane": "gpu"}
    project.engine.can_run = lambda check: check.run != ("gpu",)
    first, _ = night(project, 1), night(project, 2)
    project.engine.can_run, project.engine.passes = lambda check: True, lambda order, check: check.name != "gpu"
    night(project, 3, version=2)
    for image in ("app", "child"):
        assert public_tags(project, image)["v-1"] == first[f"v-1/{image}"].digest
    html = page.render(grid(project), "Nightly")
    assert "app:v-1-26010105" in html and "app:v-1-26010205" not in html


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


def test_a_night_with_a_hold_and_a_bisection_has_one_pool_and_counts_all_its_builds(project):
    project.config["recover"] = {"hold": "7d", "bisect": True}
    night(project, 1)
    project.engine.pools, asked = 0, []
    good = {commit_id("up", number) for number in range(5)}
    project.engine.compiles = lambda order: not asked.append(order) and order.build.inputs.sources["up"].commit in good
    record = project.run(lock(project, 2, version=9))
    assert project.engine.pools == 1 and record.images[0].culprit.commit == commit_id("up", 5)
    for told in (record, project.history().nights[-1]):
        assert len({span.started for result in told.results for span in result.spans}) == len(asked)
        assert "build:memory" in told.lanes


def test_a_held_cell_is_tagged_while_a_healthy_one_still_builds(project):
    project.config["recover"] = {"hold": "7d"}
    night(project, 1)
    tagged = threading.Event()
    project.registry.on_tag = lambda image, tag, digest: (image, tag) == ("child", "v-1-26010205") and tagged.set()
    project.engine.compiles = lambda order: order.build.first_cell == "v-2" and tagged.wait(30)
    results = night(project, 2)
    assert results["v-1/child"].held and results["v-2/child"].status == "built" and not results["v-2/child"].held


def test_a_night_that_cannot_start_is_recorded_and_finished_by_the_next_run(project):
    project.engine.is_down = True
    with pytest.raises(NightlyError, match="cannot be reached"):
        night(project, 1)
    assert grid(project).rows[0].nights == {"26010105": "failed"}
    assert "the night could not start: the engine" in grid(project).ended[0].reason
    project.engine.is_down = False
    night(project, 1)
    assert grid(project).rows[0].nights == {"26010105": "built"}


@pytest.mark.parametrize("tag", ["${{ cell }}-v1", "${{ cell }}-${{ date }}"])
def test_status_says_that_an_image_whose_tag_has_no_date_is_never_refreshed(project, tag):
    project.config["images"] = {"app": project.config["images"]["app"] | {"tags": [tag]}}
    for day in (1, 90):
        night(project, day, version=1)
    said = "app in v-1 has not been refreshed since night 26010105; a refresh needs a new tag, so put ${{ date }} in"
    assert [caution.startswith(said) for caution in status.cautions(grid(project))][:1] == [True] * ("v1" in tag)


def test_a_cell_that_has_left_the_matrix_is_warned_of_once(project):
    night(project, 1)
    project.config["variants"]["v"]["matrix"]["n"] = [1]
    warnings = [project.run(lock(project, day)).warnings for day in (2, 3)]
    assert warnings == [["v-2 has left the matrix, so its tags no longer move"], []]


def test_the_small_records_of_a_pruned_night_stay_for_the_page(project):
    for age in (100, 20, 10):
        project.run(project.lock(now() - timedelta(days=age), {"up": age}))
    project.prune(keep_last=1)
    assert len(project.history().nights) == 2 and len(project.registry.labels["app"]) == 2
    assert project.prune(keep_last=1).deletions == []


def test_one_cells_job_costs_the_same_after_few_nights_and_after_many(project):
    project.config |= {"mirrors": [MIRROR], "build": {"refresh": "never"}}
    del project.config["images"]["child"]
    costs = {}
    for day in range(1, 31):
        night(project, day, cell="v-2")
        requests = Counter()
        tracemalloc.start() if day in (6, 30) else None
        night(project, day, cell="v-1", store=project.registry.store(lambda *made, to=requests: to.update(made[:1])))
        costs[day] = requests["GET"] + requests["HEAD"], tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert costs[30][0] <= costs[6][0] + 2 and costs[30][1] < costs[6][1] * 1.5


@pytest.fixture
def stored(project):
    """Fills the registry with one that e6784fb left, and gives its tags."""

    def fill(name):
        sample = json.loads((REGISTRIES / f"{name}.json").read_text())
        project.config = sample["config"]
        project.registry.tags.update(sample["tags"])
        project.registry.labels.update(sample["labels"])
        project.registry.documents["nightly-records"] = {
            name: text.encode() for name, text in sample["records"].items()
        }
        for _ in range(20):  # so that no new digest is one of the sample's
            project.engine.new_digest(None)
        project.engine.built.clear()
        return copy.deepcopy(sample["tags"])

    return fill


@pytest.mark.parametrize(
    ("name", "day", "version", "expected"),
    [
        ("forced", 4, 2, ["reused", "reused"]),
        ("refreshed", 9, 1, ["reused", "reused"]),
        ("refresh-rolled-back", 9, 1, ["reused", "reused"]),
        ("paused", 4, 3, ["reused", "reused"]),
        ("paused", 9, 2, ["paused", "paused"]),
        ("rolled-back", 3, 2, ["rejected", "blocked"]),
        ("rolled-back", 9, 2, ["rejected", "blocked"]),
        ("held", 3, 3, ["reused", "reused"]),
    ],
)
def test_after_an_upgrade_an_unchanged_night_builds_nothing_and_moves_no_tag(
    project, stored, name, day, version, expected
):
    before = stored(name)
    broken = commit_id("up", 3) if name == "held" else None
    project.engine.passes = lambda order, check: (
        order.job.name == "app" or order.job.build.inputs.sources["up"].commit != broken
    )
    assert list(statuses(night(project, day, version)).values()) == expected
    assert not project.engine.built
    for image, tags in before.items():
        assert project.registry.tags[image].items() >= tags.items()


@pytest.mark.parametrize(("name", "day"), [("held", 2), ("forced", 1), ("forced", 2), ("refreshed", 1)])
def test_after_an_upgrade_a_replay_finds_its_own_images(project, stored, name, day):
    before = stored(name)
    record = project.replay(f"26010{day}05")
    assert [result.digest for result in record.images] == [before[image][f"v-1-26010{day}05"] for image in before]
    assert not project.engine.built and project.registry.tags == before
    assert [hold.ahead for hold in record.images[1].held.values()] == [["app"]] * (name == "held")


def test_after_an_upgrade_builds_keep_their_layers_and_prune_takes_the_images_that_were_in_no_record(project, stored):
    stored("forced")
    assert project.engine.built[night(project, 4)["v-1/child"].digest].cache_bust == "7017db32"
    project.prune(keep_last=1)
    assert [len(project.registry.labels[image]) for image in ("app", "child")] == [1, 1]


def test_after_an_upgrade_a_withdrawn_commit_does_not_come_back_on_a_newer_generation(project, stored):
    stored("rolled-back")
    assert night(project, 9)["v-1/app"].refreshed == "26010905"
    assert night(project, 10, version=2)["v-1/app"].status == "rejected"


def test_after_an_upgrade_a_pause_ends_and_a_refresh_can_be_rolled_back(project, stored):
    before = stored("paused")
    resume(project.planner, project.registry.store(), ["v-1"])
    assert public_tags(project, "app")["v-1"] == before["app"]["v-1-26010305"]

    before = stored("refreshed")
    roll_back(project.planner, project.registry.store(), ["v-1"], None)
    resume(project.planner, project.registry.store(), ["v-1"])
    assert night(project, 9, version=1)["v-1/child"].digest == before["child"]["v-1-26010105"]
    assert project.history().current(JobId("v-1", "app")).digest == before["app"]["v-1-26010105"]
