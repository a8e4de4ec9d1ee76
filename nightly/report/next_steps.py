"""The commands that are worth running after something has failed."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nightly.report.problems import Problem, find_problems
from nightly.store.record import Result
from nightly.store.records import Records
from nightly.support import stop
from nightly.support.errors import NightlyError


class NextStep(NamedTuple):
    """A command line, and what it is for."""

    purpose: str
    command: str


def next_steps(results: Sequence[Result], date: str | None, records: Records, options: Sequence[str]) -> list[NextStep]:
    """Says what to run about these results of one night, or, without a date, about each job's newest.

    `options` are the words that lead another command to the same project and records.
    """

    def step(purpose: str, *words: str) -> NextStep:
        return NextStep(purpose, shlex.join(["nightly", *words, *night, *options]))

    def steps() -> Iterator[NextStep]:
        failures = [problem for problem in find_problems(results) if problem.severity in ("failed", "rejected")]
        if logged := next((problem for problem in failures if problem.log), None):
            yield step("to read the failure in full", "logs", logged.cells[0], "--failed-step")
        if regression := next((problem for problem in failures if _is_worth_bisecting(problem, records)), None):
            first = regression.results[0]
            yield step("to find the commit that broke it", "bisect", "--cell", first.cell, "--image", first.image)
        elif any(result.status == "cancelled" for result in results):
            yield step("to finish the night", "build", "--failed")
        elif not all(result.good for result in results):
            yield step("to try again, once the cause is mended", "build", "--failed")

    night = ["--night", date] if date and not _is_newest(date, records) else []
    return list(steps())


def steps_text(steps: Sequence[NextStep]) -> str:
    """The steps as a paragraph, with each command on a line of its own."""
    return "\n".join(f"{step.purpose}:\n  {step.command}" for step in steps)


def _is_newest(date: str, records: Records) -> bool:
    with _if_readable():
        return records.dates()[-1:] == [date]
    return False


def _is_worth_bisecting(problem: Problem, records: Records) -> bool:
    first = problem.results[0]
    lies_with_code = problem.check or (first.failure and first.failure.cause == "step")
    if lies_with_code and not problem.culprit and not records.scope:
        with _if_readable():
            good = records.last_good(first.job_id)
            return bool(good and good.result.key != first.key)
    return False


def _if_readable() -> contextlib.suppress:
    """Advice is no reason for a command to fail."""
    return contextlib.suppress(NightlyError, stop.Interrupted)
