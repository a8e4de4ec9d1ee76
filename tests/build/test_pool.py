from nightly.build import pool
from nightly.build.pool import UnfinishedBuild, WaitingBuild, share


def assign(waiting, free, limit, holders=None):
    return pool.assign(waiting, free, limit, holders or {})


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
