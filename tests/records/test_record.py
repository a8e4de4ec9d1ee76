import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.config.lock import Lock
from nightly.records.record import Record, cell_status, lane_times
from nightly.support.errors import NightlyError, UsageError
from tests.helpers.records import history, lock, result, span


def test_a_record_reads_back_even_with_fields_of_the_future():
    [record] = history(nights=1, cells=3)
    grown = json.loads(record.model_dump_json()) | {"novelty": 1}
    assert Record.parse(json.dumps(grown), "the record") == record


@pytest.mark.parametrize(("data", "words"), [('{"format": 2}', "upgrade nightly"), ("{", "damaged"), ("{}", "damaged")])
def test_unreadable_records_say_why(data, words):
    with pytest.raises(NightlyError, match=words):
        Record.parse(data, "the record")


@pytest.mark.parametrize("wrong", [{"commit": "--force"}, {"version": "1\n"}, {"version": "-1"}, {"version": "<b>"}])
def test_a_lock_admits_no_strange_commit_or_version(tmp_path, wrong):
    path = tmp_path / "lock.json"
    sources = {"a": {"git": "x", "commit": "a" * 40, **wrong}}
    path.write_text(json.dumps(lock().model_dump(mode="json") | {"sources": sources}))
    with pytest.raises(UsageError, match=f"sources.a.{next(iter(wrong))}"):
        Lock.read(path)


def test_a_cell_is_as_bad_as_its_worst_image():
    assert cell_status(result(status=status) for status in ("reused", "blocked", "failed")) == "failed"
    assert cell_status(result(status=status) for status in ("reused", "built")) == "built"


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 30), st.integers(0, 10))))
def test_a_lane_counts_each_busy_second_once(stretches):
    busy = {}
    for lane, start, seconds in stretches:
        busy.setdefault(lane, set()).update(range(start, start + seconds))
    times = lane_times(result(spans=[span(*stretch)]) for stretch in stretches)
    assert times == {lane: len(seconds) for lane, seconds in busy.items()}
