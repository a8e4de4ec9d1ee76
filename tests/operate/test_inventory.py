from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.config.lock import Lock
from nightly.config.model import Retention
from nightly.operate.inventory import SCOPE_DAYS, Inventory
from nightly.records.record import PRESUMED_DEAD, LastGood, Record, Result
from nightly.support import clock
from sandbox.fakes.memory.registry import MemoryRegistry

NOW = datetime(2026, 6, 30, 12, tzinfo=UTC)


def run(age, running=False, updated=None, **cells):
    """A run of so many days ago. Each result's key is its cell and that age."""
    time = NOW - timedelta(days=age)
    images = [Result(cell=cell, image="app", key=f"{cell}{age}", status=status) for cell, status in cells.items()]
    return Record(lock=Lock.at(time), images=images, running=running, updated=updated or time)


def inventory(runs, last=None, days=None, good=(), scope=""):
    store = MemoryRegistry().store()
    for one in runs:
        store.records.scoped(scope).add_run(one)
    for note in good:
        store.records.save_last_good(note)
    project = SimpleNamespace(config=SimpleNamespace(sources={}, images={"app": None}), cells=[])
    with mock.patch.object(clock, "system_time", lambda: NOW):
        return Inventory(project, store, Retention.model_validate({"keep-last": last, "keep-days": days}))


def kept(runs, **options):
    return {entry.key for entry in inventory(runs, **options).kept}


def test_keep_last_counts_for_each_cell_and_failures_push_out_nothing_good():
    runs = [run(age, a="built", b="failed" if age < 4 else "built") for age in range(1, 8)]
    assert kept(runs, last=2) == {"a1", "a2", "b1", "b2", "b4", "b5"}


def test_two_runs_of_a_night_count_once():
    assert kept([run(1, a="failed"), run(1, a="built"), run(1, a="reused"), run(2, a="built")], last=2) == {"a1", "a2"}


def test_keep_days_spares_the_last_good_image_however_old():
    runs = [run(1, a="rejected"), run(5, a="failed"), run(40, a="built"), run(41, a="built")]
    assert kept(runs, days=3) == {"a1", "a40"}


def test_either_rule_keeps_and_the_reason_names_both():
    runs = [run(age, a="built") for age in (1, 2, 3, 9)]
    assert kept(runs, last=1, days=3) == {"a1", "a2"}
    assert kept(runs, last=3, days=2) == {"a1", "a2", "a3"}
    taken = inventory(runs, last=3, days=2)
    [why] = map(taken.why_dropped, taken.dropped)
    assert why == "night 26062112 is not among the last 3 and older than 2 days"


def test_what_a_killed_run_promoted_is_kept():
    killed = run(9, a="cancelled")
    good = LastGood(date=killed.lock.date, time=killed.lock.time, result=run(9, a="built").images[0])
    assert inventory([run(1, a="failed"), killed], last=1, good=[good]).dropped == []


def test_a_running_night_is_kept_until_it_must_be_dead():
    alive = run(8, running=True, updated=NOW, a="cancelled")
    dead = run(9, running=True, updated=NOW - PRESUMED_DEAD, a="cancelled")
    assert kept([run(1, a="built"), alive, dead], last=1) == {"a1", "a8"}


def test_a_scope_goes_by_age_alone():
    runs = [run(SCOPE_DAYS - 1, a="built"), run(SCOPE_DAYS, a="built", b="built")]
    assert kept(runs, last=5, scope="pr-1") == {f"a{SCOPE_DAYS - 1}"}
    assert kept(runs, days=1, scope="pr-1") == set()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.dictionaries(st.integers(0, 30), st.sampled_from(["built", "failed"])), st.integers(1, 5), st.integers(1, 9))
def test_pruning_twice_drops_no_more_and_never_the_newest_good(history, last, days):
    runs = [run(age, a=status) for age, status in history.items()]
    first = kept(runs, last=last, days=days)
    assert kept([one for one in runs if one.images[0].key in first], last=last, days=days) == first
    assert {f"a{age}" for age in sorted(age for age in history if history[age] == "built")[:last]} <= first
