"""What is wrong with a set of results. Every view takes its failures, holds and warnings from here."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from nightly.config.lock import Hold
from nightly.records.record import CheckResult, Culprit, Failure, Result
from nightly.records.records import Records
from nightly.support import stop
from nightly.support.errors import NightlyError

Severity = Literal["failed", "rejected", "withdrawn", "blocked", "held", "warned"]  # the worst first

_FAULTS = {
    "network": "network fault",
    "memory": "out of memory",
    "disk": "disk full",
    "timeout": "timed out",
    "login": "login refused",
    "builder": "builder fault",
}
_NAMED_CELLS = 6
# Durations, progress counts and addresses differ between two runs of one failure.
_INCIDENTAL = re.compile(r"\d+(\.\d+)? ?m?s\b|\[ *\d+(/\d+|%)\]|0x[0-9a-f]+")


@dataclass
class Problem:
    """One failure, hold or warning, and all the results that have it."""

    severity: Severity
    subject: str  # such as `torch`, or `imports of torch`
    event: str  # what became of the subject, such as `failed`
    reason: str
    step: str = ""
    excerpt: str = ""
    fault: str = ""  # of a machine or a service, such as `out of memory`; empty if the code is to blame
    check: CheckResult | None = None
    culprit: Culprit | None = None
    results: list[Result] = field(default_factory=list)

    @property
    def cells(self) -> list[str]:
        """The names of the cells that have the problem."""
        return list(dict.fromkeys(result.cell for result in self.results))

    @property
    def title(self) -> str:
        """The problem in one line."""
        step = f" at {self.step}" if self.step else ""
        reason = f": {self.reason}" if self.reason else ""
        first, *others = self.cells
        shared = f" (the same in {cell_list(others)})" if others else ""
        return f"{self.subject} in {first} {self.event}{step}{reason}{shared}"

    @property
    def rank(self) -> int:
        """The place of its severity among all, counted from the worst."""
        return get_args(Severity).index(self.severity)

    @property
    def is_failure(self) -> bool:
        """Whether a build, a check or a benchmark failed, even one that is not required."""
        return self.severity in ("failed", "rejected") or bool(self.check and self.check.status != "passed")

    @property
    def log(self) -> str | None:
        """The path of the first cell's log, on the machine that ran it."""
        if self.check:
            return self.check.log
        return self.results[0].log if self.severity == "failed" else None


def find_problems(
    results: Iterable[Result], is_withdrawn: Callable[[str | None], bool] = lambda digest: False
) -> list[Problem]:
    """Lists each problem once, however many cells share it, and the worst first."""
    found: dict[tuple[str, ...], Problem] = {}
    for result in results:
        for problem in (*_of_image(result, is_withdrawn), *_of_checks(result), *_of_holds(result)):
            shared = found.setdefault(_signature(problem, result.cell), problem)
            shared.results.append(result)
            shared.culprit = shared.culprit or problem.culprit
    return sorted(found.values(), key=lambda problem: problem.rank)


def cell_list(cells: list[str]) -> str:
    """Names the cells, or of many the first few."""
    more = f" and {len(cells) - _NAMED_CELLS + 1} more cells" if len(cells) > _NAMED_CELLS else ""
    return ", ".join(cells[: _NAMED_CELLS - 1] if more else cells) + more


def check_name(check: CheckResult) -> str:
    """A check's name, with the platform if the image has several."""
    return f"{check.name} on {check.platform}" if check.platform else check.name


def hold_event(hold: Hold) -> str:
    """Says where a source or base is held and since when, as in `is held at 1a2b3c4 since night 26122505`."""
    return f"is held at {short_id(hold.commit)} since night {hold.since} (the head is {short_id(hold.head)})"


def culprit_lines(culprit: Culprit) -> list[str]:
    """Says what broke an image, where to read about it, and how to build on without it."""
    lines = [f"culprit: {culprit.message}", culprit.subject and f"subject: {culprit.subject}", culprit.link]
    lines += [f"changed package: {change}" for change in culprit.packages]
    if culprit.revert:
        lines.append(f"to build the head without it, add to the `patches` of {culprit.source}: {culprit.revert}")
    return [line for line in lines if line]


def culprit_link(culprit: Culprit) -> str | None:
    """The culprit's web page, if its address can stand in HTML and Markdown as it is."""
    return culprit.link if re.fullmatch(r"https?://[\w./:-]+", culprit.link or "", re.ASCII) else None


def short_id(commit_or_digest: str) -> str:
    """The start of a commit id or of a digest, as git and Docker shorten them."""
    return commit_or_digest[: 19 if ":" in commit_or_digest else 7]


def _of_image(result: Result, is_withdrawn: Callable[[str | None], bool]) -> Iterator[Problem]:
    if result.status == "failed":
        failure = result.failure or Failure(cause="other")
        fault = _FAULTS.get(failure.cause, "")
        yield Problem(
            "failed",
            result.image,
            "failed",
            result.reason,
            failure.step,
            failure.excerpt,
            fault,
            culprit=result.culprit,
        )
    elif result.status == "blocked":
        yield Problem("blocked", result.image, "is blocked", result.reason)
    elif result.status == "rejected" and not any(check.rejects for check in result.outcomes):
        yield Problem("rejected", result.image, "was rejected", result.reason)
    elif result.good and is_withdrawn(result.digest):
        yield Problem("withdrawn", result.image, "was withdrawn", "`nightly rollback` took it back")


def _of_checks(result: Result) -> Iterator[Problem]:
    # A check that only waited for a failed one is not news.
    has_failed = any(check.rejects and check.status in ("failed", "regressed") for check in result.outcomes)
    for check in result.outcomes:
        if check.flaky or check.status in ("failed", "regressed") or (check.rejects and not has_failed):
            yield Problem(
                "rejected" if check.rejects else "warned",
                f"{check_name(check)} of {result.image}",
                check.status,
                check.reason,
                excerpt=check.excerpt,
                check=check,
                culprit=result.culprit if check.rejects or not result.held else None,
            )


def _of_holds(result: Result) -> Iterator[Problem]:
    source = result.culprit.source if result.culprit else None
    blamed = max(result.held, key=lambda name: (name == source, result.held[name].since), default=None)
    for name, hold in result.held.items():
        culprit = result.culprit if result.good and name == blamed else None
        if hold.culprit and not culprit:
            message = f"the first bad commit is {name} {hold.culprit}"
            culprit = Culprit(kind="commit", message=message, source=name, commit=hold.culprit)
        yield Problem("held", name, hold_event(hold), hold.reason, culprit=culprit)


def _signature(problem: Problem, cell: str) -> tuple[str, ...]:
    """Equal for the same problem in two cells."""
    # A compiler's first error tells failures apart, whatever else was printed. A reason like "exit code 1" does not.
    is_telling = not problem.check and problem.reason and problem.reason in problem.excerpt
    output = "" if is_telling or problem.fault else _INCIDENTAL.sub("", problem.excerpt)
    text = re.sub(rf"\b{re.escape(cell)}\b", "", f"{problem.reason}\n{output}")
    return problem.severity, problem.subject, problem.event, problem.fault, text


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
