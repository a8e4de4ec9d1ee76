"""The searches for a commit to blame and for inputs to hold, as pure functions of a test."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from nightly.records.notes import Verdict

T = TypeVar("T")


def first_bad(count: int, test: Callable[[int], Verdict]) -> tuple[int, int]:
    """The last good and the first bad position, given that -1 is good and `count - 1` is bad.

    Whatever lies between the two could not be tested.
    """
    good, bad = -1, count - 1
    skipped: list[int] = []
    while True:
        # Commits that do not build come in runs, so take the middle of the longest stretch that is still open.
        walls = sorted([good, bad, *(position for position in skipped if good < position < bad)])
        low, high = max(itertools.pairwise(walls), key=lambda pair: pair[1] - pair[0])
        if high - low <= 1:
            return good, bad
        position = (low + high) // 2
        verdict = test(position)
        if verdict == "skip":
            skipped.append(position)
        elif verdict == "good":
            good = position
        else:
            bad = position


def to_blame(moved: Sequence[T], test: Callable[[Sequence[T]], Verdict]) -> tuple[list[T], list[T]]:
    """Of inputs that are bad when all have moved: those to blame, and those that must move with them just to build."""
    good, bad = first_bad(len(moved), lambda position: test(moved[: position + 1]))
    last, needed = moved[bad], list(moved[:bad])
    if not needed or test([last]) == "bad":
        return [last], []
    partners, only_to_build = [], []
    for other in list(needed):
        verdict = test([*(name for name in needed if name != other), last])
        if verdict == "bad":
            needed.remove(other)
        elif verdict == "skip" and other in moved[: good + 1]:
            only_to_build.append(other)
        else:
            partners.append(other)
    return [*partners, last], only_to_build


def shrinking_holds(
    moved: Sequence[T], guesses: Iterable[Iterable[T]], passes: Callable[[frozenset[T]], bool]
) -> Iterator[frozenset[T]]:
    """Yields ever smaller sets of inputs whose hold passes. Of the last, none can be let go.

    It starts from the first guess that passes, or else from all that moved, and lets inputs go in their order.
    """
    for guess in (*guesses, moved):
        held = frozenset(guess).intersection(moved)
        if passes(held):
            break
    else:
        return
    yield held
    before = None
    while held != before:
        before = held
        for name in moved:
            if name in held and passes(held - {name}):
                held -= {name}
                yield held
        # Two sources may build only if both move, so that neither can be let go alone.
        for name in moved:
            if name in held and len(held) > 2 and passes(frozenset([name])):
                held = frozenset([name])
                yield held
