import copy
import json

import pytest

from nightly.operate.rollback import resume, roll_back
from nightly.records.record import JobId
from sandbox.fakes.memory.upstreams import commit_id
from tests.helpers import ROOT
from tests.helpers.nights import night, public_tags, statuses

REGISTRIES = ROOT / "tests/stored/e6784fb/registries"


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
