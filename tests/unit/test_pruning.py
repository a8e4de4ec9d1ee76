"""What prune leaves of other projects, damaged records and retired cells, and what reading the records costs."""

import json
from collections import Counter

import pytest

from nightly.records import kinds
from nightly.records.record import JobId, Record
from nightly.report.status import grid
from nightly.support.clock import now
from nightly.support.errors import UsageError
from sandbox.memory.project import MemoryProject
from tests.nights import lock, night, public_tags, statuses


def documents(project):
    return project.registry.documents["nightly-records"]


def test_another_project_in_the_same_namespace_is_warned_of_and_left_alone(project, tmp_path):
    other = MemoryProject(tmp_path / "other")
    other.registry, other.engine = project.registry, project.engine
    other.config["images"] = {"tool": other.config["images"]["app"]}
    for day in (1, 2):
        night(other, day)
    theirs, their_records = dict(project.registry.tags["tool"]), set(documents(project))
    (warning,) = project.run(lock(project, 3)).warnings
    assert "another project, which builds tool" in warning and "`name`" in warning
    night(project, 4)
    project.prune(keep_last=1)
    assert project.registry.tags["tool"] == theirs and their_records <= set(documents(project))
    assert set(public_tags(project, "app")) == {"v-1", "v-1-26010405", "v-2", "v-2-26010405"}


def test_an_image_that_left_the_configuration_is_still_ones_own(project):
    for day in (1, 2):
        night(project, day)
    del project.config["images"]["child"]
    assert project.run(lock(project, 3)).warnings == []
    project.prune(keep_last=1)
    assert set(public_tags(project, "child")) == {"v-1", "v-1-26010205", "v-2", "v-2-26010205"}


DAMAGE = {
    "garbage": lambda data: b"\xff{",
    "newer": lambda data: json.dumps(json.loads(data) | {"format": 2}).encode(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["run-26010305", "lock-26010305", kinds.GOOD.name(kinds.job_id(JobId("v-1", "app"))), "pr-1___run-"]
)
def test_a_record_that_cannot_be_read_costs_only_itself(project, name, damage, caplog):
    for day in (1, 2):
        night(project, day)
    third = night(project, 3, version=1)
    project.run(project.lock(now(), {"up": 1}), store=project.registry.store(scope="pr-1"))
    (name,) = (stored for stored in documents(project) if stored.startswith(name))
    documents(project)[name] = DAMAGE[damage](documents(project)[name])

    assert len(grid(project.registry.store(), project.planner.project, (), 7, None).rows) == 2
    project.prune(keep_last=1)
    assert name in documents(project) and any(name in warning for warning in caplog.messages)
    assert public_tags(project, "app")["v-1-26010305"] == third["v-1/app"].digest
    assert set(statuses(night(project, 4, version=1)).values()) == {"reused"}


def test_a_retired_cell_goes_whole_once_its_days_are_over(project):
    night(project, 1)
    project.config["variants"]["v"]["matrix"]["n"] = [1, 3]
    project.prune(keep_last=1)
    project.prune(keep_last=1, retired_days=100_000)
    assert "v-2" in public_tags(project, "app")

    night(project, 2, cell="v-3")
    project.prune(keep_last=1, retired_days=90)
    assert set(public_tags(project, "app")) == {"v-1", "v-1-26010105", "v-3", "v-3-26010205"}
    assert len(project.registry.labels["app"]) == 2
    assert not [name for name in documents(project) if name.startswith("good-v-2")]


def test_nights_with_a_run_for_each_cell_are_read_in_a_request_each(project):
    project.config["variants"]["v"]["matrix"]["n"] = list(range(8))
    del project.config["images"]["child"]
    for day in range(1, 13):
        for cell in range(8):
            night(project, day, cell=f"v-{cell}")
    requests = Counter()
    store = project.registry.store(lambda method, repository, tag: requests.update([method]))
    assert [len(night.images) for night in map(store.records.find_night, store.records.dates())] == [8] * 12
    assert requests["GET"] == 11 + 9  # the newest night is not bundled yet

    night(project, 3, cell="v-0", force=True)
    assert len(project.registry.store().records.runs("26010305").runs) == 9

    requests.clear()
    store = project.registry.store(lambda method, repository, tag: requests.update([method]))
    listed = project.prune(store, yes=False, keep_last=2).deletions
    assert requests.total() < 50
    deleted = project.prune(keep_last=2).deletions
    assert len(project.registry.labels["app"]) == 2 * 8
    assert [one.name for one in deleted if one.why == "night 26010105 is not among the last 2"] == [
        one.name for one in listed if one.why == "night 26010105 is not among the last 2"
    ]


def test_what_a_machine_with_the_last_good_image_must_pull(project):
    assert [night(project, day, version)["v-1/app"].pull for day, version in ((1, 1), (2, 2), (3, 2))] == [1001, 1, 0]


def test_a_run_that_only_added_a_warning_goes_with_its_night(project):
    for day in (1, 2):
        night(project, day)
    project.registry.store().records.add_run(Record(lock=lock(project, 1), warnings=["up is held"]))
    project.prune(keep_last=1)
    assert project.registry.store().records.dates() == ["26010205"]


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("2026-01-01", "that day has 26010105 "),
        ("260102", "that day has 26010205 "),
        ("25120105", "are 26010105, 2601"),
    ],
)
def test_a_wrong_night_is_answered_with_that_days_or_the_newest(project, typed, advice):
    for day in (1, 2):
        night(project, day)
    with pytest.raises(UsageError, match=advice):
        project.registry.store().records.night(typed)
