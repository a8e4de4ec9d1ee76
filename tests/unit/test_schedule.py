import threading
import time

from nightly.attempt.scheduler import longest_paths
from nightly.build import pool
from nightly.build.pool import UnfinishedBuild, WaitingBuild, share
from nightly.check.model import Slots
from nightly.support.stop import in_parallel


def assign(waiting, free, limit, holders=None):
    return pool.assign(waiting, free, limit, holders or {})


def test_a_short_build_with_a_long_chain_behind_it_goes_first():
    needs = {"triton": [], "torch": ["triton"], "extras": ["torch"], "docs": ["triton"], "alone": []}
    lengths = longest_paths(needs, {"triton": 1, "torch": 50, "extras": 5, "docs": 2, "alone": 30})
    assert lengths == {"triton": 56, "torch": 55, "extras": 5, "docs": 2, "alone": 30}


def test_slots_go_by_priority_platform_and_warmth():
    cold, warm = WaitingBuild(9, ["a", "b"], []), WaitingBuild(5, ["a", "b"], ["a"])
    arm, late = WaitingBuild(7, ["c"], []), WaitingBuild(1, ["a", "b"], [])
    assert assign([late, arm, warm, cold], {"a": 1, "b": 1, "c": 0}, 9) == {cold: "b", warm: "a"}
    assert assign([late, warm], {"a": 0, "b": 2}, 1) == {warm: "b"}


def test_a_build_shares_only_with_those_that_can_run_beside_it():
    unfinished = {"triton": UnfinishedBuild(1, []), **dict.fromkeys("ab", UnfinishedBuild(1, ["triton"]))}
    assert share("triton", unfinished, 4) == 1
    del unfinished["triton"]
    assert [share("a", unfinished, slots) for slots in (1, 4)] == [1, 2]


def test_builds_that_share_a_cache_take_turns_on_a_builder_and_have_its_cores_to_themselves():
    first, second, third = (WaitingBuild(priority, ["a", "b"], ["a"], frozenset(["ccache"])) for priority in (9, 8, 7))
    other = WaitingBuild(1, ["a"], [], frozenset(["pip"]))
    assert assign([first, second, third, other], {"a": 4, "b": 4}, 9) == {first: "a", second: "b", other: "a"}
    assert assign([third], {"a": 3, "b": 3}, 9, {first: "a", second: "b"}) == {}
    assert assign([third], {"a": 3, "b": 3}, 9, {first: "a"}) == {third: "b"}
    unfinished = dict.fromkeys("abc", UnfinishedBuild(1, [], ["ccache"]))
    assert share("b", unfinished, 4) == 1
    assert share("b", unfinished | dict.fromkeys("xy", UnfinishedBuild(1, [], ["other"])), 4) == 2


def test_what_waits_for_a_later_turn_takes_no_share_of_the_builder():
    unfinished = {
        "torch-1": UnfinishedBuild(1, [], ["torch"]),
        "torch-2": UnfinishedBuild(1, [], ["torch"], queued=True),
        "vision-1": UnfinishedBuild(1, ["torch-1"], ["vision"], queued=True),
        "vision-2": UnfinishedBuild(1, ["torch-2"], ["vision"], queued=True),
    }
    assert share("torch-1", unfinished, 4) == 1
    assert share("torch-2", unfinished, 4) == 2


def occupy(requests):
    """Runs all at once, and gives every set of holders that there was."""
    lanes, holding, seen, lock = Slots(), {}, [], threading.Lock()

    def hold(numbered):
        lane, slots, gpus, alone = numbered[1]
        with lanes.hold(lane, slots, gpus, len(gpus[:1]), alone=alone) as chosen:
            with lock:
                holding[numbered[0]] = (numbered[1], next(iter(chosen), None))
                seen.append(list(holding.values()))
            time.sleep(0.1)
            with lock:
                del holding[numbered[0]]

    in_parallel(hold, enumerate(requests), width=len(requests))
    return seen


def test_a_gpu_serves_one_check_even_across_lanes_while_cpu_work_goes_on():
    seen = occupy([("a", 4, ["0", "1"], False), ("b", None, ["1"], False), ("cpu", 1, [], False)] * 3)
    for holders in seen:
        gpus = [gpu for _, gpu in holders if gpu]
        assert len(gpus) == len(set(gpus))
    assert any({gpu for _, gpu in holders} == {"0", "1", None} for holders in seen)


def test_a_benchmark_has_its_lane_to_itself():
    check, benchmark = ("a", 3, [], False), ("a", 3, [], True)
    seen = occupy([check, check, benchmark, check, check])
    assert [holders for holders in seen if (benchmark, None) in holders] == [[(benchmark, None)]]
    assert max(map(len, seen)) > 1
