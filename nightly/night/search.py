"""The searches for a commit to blame and for inputs to hold, as pure functions of a test."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from nightly.records.kinds import Verdict

T = TypeVar("T")


class Inconsistent(Exception):
    """A position is bad, and a later one is good."""

    def __init__(self, bad: int, good: int) -> None:
        self.bad, self.good = bad, good


def first_bad(count: int, test: Callable[[int], Verdict]) -> tuple[int, int]:
    """The last good and the first bad position, given that -1 is good and `count - 1` is bad.

    Whatever lies between the two could not be tested.
    """
    return first_bad_in_rounds(count, lambda positions: list(map(test, positions)), 1)


def first_bad_in_rounds(count: int, test: Callable[[list[int]], list[Verdict]], width: int) -> tuple[int, int]:
    """The same, testing up to `width` positions in each round. It may raise Inconsistent."""
    good, bad = -1, count - 1
    skipped: list[int] = []
    while positions := _spread([good, *(one for one in sorted(skipped) if good < one < bad), bad], width):
        for position, verdict in zip(positions, test(positions), strict=True):
            if verdict == "skip":
                skipped.append(position)
            elif verdict == "bad":
                bad = min(bad, position)
            elif position > bad:
                raise Inconsistent(bad, position)
            else:
                good = position
    return good, bad


def _spread(walls: Sequence[int], width: int) -> list[int]:
    """Cuts the open stretches between the walls into even pieces. Commits that do not build come in runs."""
    cuts = dict.fromkeys(itertools.pairwise(walls), 0)
    for _ in range(width):
        low, high = max(cuts, key=lambda stretch: (stretch[1] - stretch[0]) / (cuts[stretch] + 1))
        if cuts[low, high] < high - low - 1:
            cuts[low, high] += 1
    positions = []
    for (low, high), count in cuts.items():
        positions += [low + (high - low) * cut // (count + 1) for cut in range(1, count + 1)]
    return positions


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
    moved: Sequence[T],
    guesses: Iterable[Iterable[T]],
    passes: Callable[[frozenset[T]], bool],
    coming: Callable[[list[frozenset[T]]], object] = lambda _: None,
) -> Iterator[frozenset[T]]:
    """Yields ever smaller sets of inputs whose hold passes. Of the last, none can be let go.

    It starts from the first guess that passes, or else from all that moved, and lets inputs go in their order.
    Before each question, `coming` hears it together with those that follow if the answer is no.
    """

    def first_that_passes(candidates: list[frozenset[T]]) -> frozenset[T] | None:
        for index, candidate in enumerate(candidates):
            coming(candidates[index:])
            if passes(candidate):
                return candidate
        return None

    held = first_that_passes([frozenset(guess).intersection(moved) for guess in (*guesses, moved)])
    order = list(moved)
    while held is not None:
        yield held
        # Two sources may build only if both move, so that neither can be let go alone.
        alone = [frozenset([name]) for name in moved if name in held and len(held) > 2]
        smaller = first_that_passes([*(held - {name} for name in order if name in held), *alone])
        if smaller is not None:  # those that have just proved needed are tried again last
            place = max(map(order.index, held - smaller))
            order = order[place:] + order[:place]
        held = smaller
