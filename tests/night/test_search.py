import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightly.night.search import Inconsistent, first_bad, first_bad_in_rounds, shrinking_holds, to_blame


def search(count, culprit, unbuildable=()):
    asked = []

    def test(position):
        asked.append(position)
        return "skip" if position in unbuildable else "bad" if position >= culprit else "good"

    return first_bad(count, test), asked


def test_every_culprit_among_128_takes_seven_tries():
    for culprit in range(128):
        found, asked = search(128, culprit)
        assert (found, len(asked)) == ((culprit - 1, culprit), 7)


@given(st.data(), st.integers(1, 40))
def test_the_range_is_as_narrow_as_what_builds_allows(data, count):
    culprit = data.draw(st.integers(0, count - 1))
    unbuildable = data.draw(st.sets(st.integers(0, count - 1))) - {count - 1}
    testable = set(range(-1, count)) - unbuildable
    found, asked = search(count, culprit, unbuildable)
    assert found == (max(p for p in testable if p < culprit), min(p for p in testable if p >= culprit))
    assert len(asked) == len(set(asked)) and not {-1, count - 1} & set(asked)


def test_a_run_of_unbuildable_commits_is_not_walked_through():
    found, asked = search(128, 110, range(50, 80))
    assert found == (109, 110) and len(asked) <= 10


def test_every_set_of_inputs_can_be_blamed():
    for size in range(1, 5):
        for guilty in itertools.combinations("abcd", size):
            verdict = lambda moved, guilty=guilty: "bad" if set(guilty) <= set(moved) else "good"  # noqa: E731
            assert to_blame("abcd", verdict) == (list(guilty), [])


def test_an_input_that_is_only_needed_to_build_is_not_blamed():
    def verdict(moved):
        return "good" if "vision" not in moved else "bad" if "torch" in moved else "skip"

    assert to_blame(["torch", "audio", "vision"], verdict) == (["vision"], ["torch"])


@pytest.mark.parametrize("broken", [set(some) for size in range(5) for some in itertools.combinations("abcd", size)])
@pytest.mark.parametrize("guess", ["", "a", "bc", "abcdx"])
def test_exactly_the_broken_inputs_are_held_whatever_the_guess(broken, guess):
    assert list(shrinking_holds("abcd", [guess], broken.issubset))[-1] == broken


def test_two_inputs_that_only_move_together_are_let_go_together():
    *_, held = shrinking_holds("abc", [], lambda held: "c" in held and ("a" in held) == ("b" in held))
    assert held == {"c"}


def test_nothing_is_held_if_even_the_old_inputs_fail():
    assert not list(shrinking_holds("ab", ["a"], lambda held: False))


def test_three_builders_find_every_culprit_among_64_in_three_rounds():
    for culprit in range(64):
        rounds = []

        def test(positions, culprit=culprit, rounds=rounds):
            rounds.append(positions)
            return ["bad" if position >= culprit else "good" for position in positions]

        assert (first_bad_in_rounds(64, test, 3), len(rounds)) == ((culprit - 1, culprit), 3)


def test_a_good_commit_after_a_bad_one_fits_no_culprit():
    with pytest.raises(Inconsistent) as raised:
        first_bad_in_rounds(64, lambda positions: ["bad" if position < 20 else "good" for position in positions], 3)
    assert (raised.value.bad, raised.value.good) == (15, 31)
