import json

import pytest

from nightly.config.lock import Lock
from nightly.records.record import Record
from nightly.support.errors import NightlyError, UsageError
from tests.helpers.records import history, lock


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
