import pytest

from nightly.build import shards
from nightly.config.lock import Lock
from nightly.records.record import CacheCounts, KeyParts, Record, Result, Shard
from nightly.support.clock import now
from nightly.support.errors import collecting_warnings

SETUP = KeyParts(bases={"devel": "sha256:1"})


def shard(index=0, **fields):
    return Shard(cell="a", image="app", key="k", platform="linux/amd64", index=index, count=4, **fields)


def built(compiled, in_shards=0, inputs=SETUP):
    """A build of 100 files."""
    result = Result(
        cell="a", image="app", key="k", inputs=inputs, cache=CacheCounts(hits=100 - compiled, misses=compiled)
    )
    return result, Record(lock=Lock.at(now()), shards=[shard(cache=CacheCounts(hits=0, misses=in_shards))])


@pytest.mark.parametrize(
    ("earlier", "is_worth"),
    [
        ([], True),
        ([built(100)], False),
        ([built(2), built(3), built(100)], False),
        ([built(2), built(50), built(100)], True),
        ([built(0, in_shards=50), built(100)], True),
        ([built(1), built(1), built(1), built(90), built(100)], False),
        ([built(2, inputs=KeyParts(bases={"devel": "sha256:0"}))] * 2, True),
        ([built(100), built(1, inputs=KeyParts()), built(1, inputs=KeyParts())], False),
    ],
)
def test_shards_run_for_a_cold_build_and_where_nights_change_much(earlier, is_worth):
    assert shards.is_worth_sharding(SETUP, earlier) == is_worth


def test_a_shard_is_slow_only_beside_others_that_have_ended(monkeypatch):
    clock, shown = [0], []
    monkeypatch.setattr(shards.time, "monotonic", lambda: clock[0])
    progress = shards.ShardProgress(4, shown.append)
    progress.count(shard(3, builder="big"), "[5/9]")
    progress.end(shard(0, seconds=100))
    clock[0] = 1000
    assert not progress.is_slow(shard(3))
    progress.end(shard(1, seconds=450))
    assert progress.is_slow(shard(3)) and shown[-1] == "shards, 2 of 4 ended; 3 on big [5/9]"
    progress.end(shard(2, seconds=480))
    assert not progress.is_slow(shard(3))


@pytest.mark.parametrize(("compiled", "in_shards", "warns"), [(100, 100, True), (20, 80, False), (100, 0, False)])
def test_a_build_that_misses_what_its_shards_compiled_warns(compiled, in_shards, warns):
    result, night = built(compiled, in_shards)
    with collecting_warnings() as warnings:
        shards.warn_if_in_vain(result, night.shards)
    assert ["compiled 100 files, but its build found only 0" in text for text in warnings] == [True] * warns
