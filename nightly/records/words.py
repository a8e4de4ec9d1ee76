"""The phrases that the views and the webhooks have in common."""

from nightly.config.lock import Hold
from nightly.records.record import CheckResult, Result, TestCounts, name_some
from nightly.support.text import counted

_NAMED_CELLS = 6


def cell_list(cells: list[str]) -> str:
    """Names the cells, or of many the first few."""
    if len(cells) <= _NAMED_CELLS:
        return ", ".join(cells)
    return f"{', '.join(cells[: _NAMED_CELLS - 1])} and {len(cells) - _NAMED_CELLS + 1} more cells"


def check_name(check: CheckResult) -> str:
    """A check's name, with the platform if the image has several."""
    return f"{check.name} on {check.platform}" if check.platform else check.name


def hold_event(hold: Hold) -> str:
    """Says where a source or base is held and since when, as in `is held at 1a2b3c4 since night 26122505`."""
    return f"is held at {hold.label(hold.commit)} since night {hold.since} (the head is {hold.label(hold.head)})"


def tests_in_words(tests: TestCounts) -> str:
    """Names the tests that newly fail or are fixed, and counts the known failures. Empty if there is nothing to say."""
    parts = {
        f"newly failed: {name_some(tests.newly_failed)}": tests.newly_failed,
        f"fixed: {name_some(tests.fixed)}": tests.fixed,
        counted(tests.known_failures, "known failure"): tests.known_failures,
        f"{tests.missing} missing or skipped that had passed": tests.missing,
    }
    return "; ".join(part for part, count in parts.items() if count)


def suite_lines(result: Result) -> list[str]:
    """A line for each of an image's checks that has something to say of its tests."""
    said = [(check, tests_in_words(check.junit)) for check in result.checks if check.junit]
    return [f"{check_name(check)} of {result.image}: {words}" for check, words in said if words]


def suites_json(result: Result) -> list[dict[str, object]]:
    """The same for programs."""
    fields = {"newly_failed", "fixed", "known_failures", "missing"}
    suites = [(check, check.junit.model_dump(include=fields)) for check in result.checks if check.junit]
    return [{"check": check.name, "platform": check.platform, **tests} for check, tests in suites]
