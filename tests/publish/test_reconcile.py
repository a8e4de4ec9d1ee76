from datetime import timedelta

import pytest

from nightly.records.record import JobId
from nightly.support.clock import now
from tests.helpers.nights import interrupted_by, night, public_tags


@pytest.mark.parametrize("slow", ["PUT app v-1", "PUT nightly-records good-v-1-app-.*", "HEAD app v-1"])
def test_an_older_nights_slow_write_does_not_outlast_a_newer_night(project, slow):
    newer = {}
    store = interrupted_by(project, slow, lambda: newer.update(night(project, 2)))
    night(project, 1, store=store, cell="v-1", image="app")
    assert public_tags(project, "app")["v-1"] == newer["v-1/app"].digest
    assert project.history().notes[JobId("v-1", "app")].date == "26010205"


def test_a_night_that_a_wrong_clock_dated_ahead_does_not_freeze_the_moving_tags(project):
    night(project, 1)
    records, ahead = project.registry.store().records, now() + timedelta(days=30)
    for good in project.history().notes.values():
        records.save_last_good(good.model_copy(update={"time": ahead, "written": ahead}))
    assert night(project, 2)["v-1/app"].digest == public_tags(project, "app")["v-1"]
