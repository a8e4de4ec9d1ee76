from datetime import timedelta

from nightly.records.merging import merge
from tests.helpers.records import START, lock, night, result, span


def run(minute, status, finished=True, cell="a", **fields):
    time = START + timedelta(minutes=minute)
    return night(0, result(cell, status=status, finished=time if finished else None, **fields), updated=time)


def test_merging_keeps_the_latest_finished_word():
    runs = [run(1, "failed"), run(2, "built"), run(3, "cancelled", finished=False), run(4, "failed", cell="b")]
    for ordered in (runs, runs[::-1]):
        assert [(r.cell, r.status) for r in merge(lock(), ordered).images] == [("a", "built"), ("b", "failed")]


def test_repeating_a_night_keeps_its_build():
    merged = merge(lock(), [run(1, "built", digest="d", spans=[span()], seconds=60), run(2, "reused", digest="d")])
    assert (merged.images[0].status, merged.images[0].seconds, merged.lanes) == ("built", 60, {"builder": 60})
