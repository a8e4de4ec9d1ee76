"""A test suite whose tests fail for each kind of reason: a commit, the world outside, and chance."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

from nightly.records.record import Result

BROKEN_BY_COMMITS = ("test_sum", "test_product")
_NEEDS_HUB, _FLAKY = "test_download", "test_timing"


class Suite:
    """Its check has `fail-on: new-failures`, so only what a commit broke may reject an image."""

    def __init__(self, dice: random.Random, tally: Counter[str]) -> None:
        self._dice, self._tally = dice, tally
        self._hub_is_down = False

    def next_night(self) -> None:
        """Now and then the hub goes or comes back, for the images of all nights alike."""
        self._hub_is_down ^= self._dice.random() < 0.2

    def run(self, fault: str | None, tests: Sequence[str]) -> dict[str, bool]:
        """Runs these tests, or all, in an image whose commit has this fault."""
        results = {test: test != fault for test in BROKEN_BY_COMMITS}
        results[_NEEDS_HUB] = not self._hub_is_down
        results[_FLAKY] = bool(tests) or self._dice.random() < 0.8  # it fails only among all the others
        self._tally["runs of some tests" if tests else "runs of the whole suite"] += 1
        return {test: results[test] for test in tests or results}

    def broken_promises(self, result: Result, fault: str | None) -> Iterator[str]:
        """Judges what a run has told its user of an image whose commit has this fault."""
        for check in result.checks:
            if check.junit and not check.remembered:
                self._tally["known failures"] += check.junit.known_failures
                self._tally["fixed tests"] += len(check.junit.fixed)
                self._tally["flaky tests"] += check.flaky
                self._tally["new failures"] += len(check.new_failures)
            has_baseline = "--rebaseline" not in check.reason
            if has_baseline and set(check.new_failures) - {fault}:
                yield f"an innocent commit is blamed for {', '.join(check.new_failures)} in {result.job_id}"
            if check.status == "passed" and check.junit and {_FLAKY, *BROKEN_BY_COMMITS} & {*check.junit.failed_tests}:
                yield f"a failure has become known in {result.job_id}: {', '.join(check.junit.failed_tests)}"
