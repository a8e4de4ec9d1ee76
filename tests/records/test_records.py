import json
from collections import Counter

import pytest

from nightly.records import kinds
from nightly.records.record import JobId
from nightly.report.status import grid
from nightly.support.clock import now
from nightly.support.errors import UsageError
from tests.helpers.nights import night, public_tags, statuses


def documents(project):
    return project.registry.documents["nightly-records"]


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
