"""What is wrong with a set of results. Every view takes its failures, holds and warnings from here."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from nightly.engine.progress import without_mounts
from nightly.records.loading import load_history
from nightly.records.record import REPRODUCIBLE, WITHDRAWN, CheckResult, Culprit, Record, Result
from nightly.records.store import Store
from nightly.records.words import cell_list, check_name, hold_event
from nightly.support import stop
from nightly.support.errors import NightlyError

Severity = Literal["failed", "rejected", "withdrawn", "blocked", "held", "warned"]  # the worst first
IsWithdrawn = Callable[[Result], bool]

_FAULTS = {
    "network": "network fault",
    "memory": "out of memory",
    "disk": "disk full",
    "timeout": "timed out",
    "login": "login refused",
    "builder": "builder fault",
}
# Durations, progress counts and addresses differ between two runs of one failure.
_INCIDENTAL = re.compile(r"\d+(\.\d+)? ?m?s\b|\[ *\d+(/\d+|%)\]|0x[0-9a-f]+")


@dataclass
class Problem:
    """One failure, hold or warning, and all the results that have it."""

    severity: Severity
    subject: str  # such as `torch`, or `imports of torch`
    event: str  # what became of the subject, such as `failed`
    reason: str
    excerpt: str = ""
    step: str = ""
    fault: str = ""  # of a machine or a service, such as `out of memory`; empty if the code is to blame
    check: CheckResult | None = None
    culprit: Culprit | None = None
    results: list[Result] = field(default_factory=list)

    @property
    def cells(self) -> list[str]:
        """The names of the cells that have the problem."""
        return list(dict.fromkeys(result.cell for result in self.results))

    @property
    def short_step(self) -> str:
        """The failed step without its mounts."""
        return without_mounts(self.step)

    @property
    def title(self) -> str:
        """The problem in one line."""
        step = f" at {self.short_step}" if self.step else ""
        reason = f": {self.reason}" if self.reason else ""
        first, *others = self.cells
        shared = f" (the same in {cell_list(others)})" if others else ""
        return f"{self.subject} in {first} {self.event}{step}{reason}{shared}"

    @property
    def culprit_lines(self) -> list[str]:
        """What is known of its culprit, if anything is."""
        return self.culprit.lines() if self.culprit else []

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

    @property
    def shell(self) -> list[str]:
        """The words after `nightly` that open a shell where the first cell failed, if there is such a place."""
        first = self.results[0]
        words = ["shell", first.cell, "--image", first.image]
        if self.check:
            return [*words, "--check", self.check.name] if self.check.log and self.check.name != REPRODUCIBLE else []
        is_at_step = self.severity == "failed" and re.match(r"\[[^]]*\d/\d+\]", self.step)
        return words if is_at_step or self.severity == "held" else []


def find_problems(results: Iterable[Result], is_withdrawn: IsWithdrawn = lambda result: False) -> list[Problem]:
    """Lists each problem once, however many cells share it, and the worst first."""
    found: dict[tuple[str, ...], Problem] = {}
    for result in results:
        for problem in (*_of_image(result, is_withdrawn), *_of_checks(result), *_of_holds(result)):
            shared = found.setdefault(_signature(problem, result.cell), problem)
            shared.results.append(result)
            shared.culprit = shared.culprit or problem.culprit
    return sorted(found.values(), key=lambda problem: problem.rank)


def failures_and_holds(record: Record) -> list[Problem]:
    """The problems that deserve a paragraph of their own. A table of the results says enough of the others."""
    return [problem for problem in find_problems(record.images) if problem.is_failure or problem.severity == "held"]


def culprit_link(culprit: Culprit) -> str | None:
    """The culprit's web page, if its address can stand in HTML and Markdown as it is."""
    return culprit.link if re.fullmatch(r"https?://[\w./:-]+", culprit.link or "", re.ASCII) else None


def _of_image(result: Result, is_withdrawn: IsWithdrawn) -> Iterator[Problem]:
    if result.status == "failed":
        problem = Problem("failed", result.image, "failed", result.reason, culprit=result.culprit)
        if result.failure:
            problem.step, problem.excerpt = result.failure.step, result.failure.excerpt
            problem.fault = _FAULTS.get(result.failure.cause, "")
        yield problem
    elif result.status == "blocked":
        yield Problem("blocked", result.image, "is blocked", result.reason)
    elif result.status == "rejected" and not any(check.rejects for check in result.outcomes):
        yield Problem("rejected", result.image, "was rejected", result.reason)
    elif result.good and is_withdrawn(result):
        yield Problem("withdrawn", result.image, "was withdrawn", "`nightly rollback` took it back")


def _of_checks(result: Result) -> Iterator[Problem]:
    # A check that only waited for a failed one is not news.
    has_failed = any(check.rejects and check.status in ("failed", "regressed") for check in result.outcomes)
    for check in result.outcomes:
        if check.flaky or check.status in ("failed", "regressed") or (check.rejects and not has_failed):
            severity: Severity = "rejected" if check.rejects else "warned"
            subject = f"{check_name(check)} of {result.image}"
            # A held image's culprit is that of its hold, and has nothing to do with a warning.
            culprit = result.culprit if check.rejects or not result.held else None
            yield Problem(severity, subject, check.status, check.reason, check.excerpt, check=check, culprit=culprit)


def _of_holds(result: Result) -> Iterator[Problem]:
    # A result has one culprit, which goes with the hold of its source, or else with the newest hold.
    source = result.culprit.source if result.culprit else None
    blamed = max(result.held, key=lambda name: (name == source, result.held[name].since), default=None)
    for name, hold in result.held.items():
        culprit = result.culprit if result.good and name == blamed else None
        if hold.culprit and not (culprit or hold.versions):
            message = f"the first bad commit is {name} {hold.culprit}"
            culprit = Culprit(kind="commit", message=message, source=name, commit=hold.culprit)
        yield Problem("held", name, hold_event(hold), hold.reason, culprit=culprit)


def _signature(problem: Problem, cell: str) -> tuple[str, ...]:
    """Equal for the same problem in two cells."""
    # A compiler's first error tells failures apart, whatever else was printed. A reason like "exit code 1" does not.
    is_telling = not problem.check and problem.reason and problem.reason in problem.excerpt
    output = "" if is_telling or problem.fault else _INCIDENTAL.sub("", problem.excerpt)
    text = re.sub(rf"\b{re.escape(cell)}\b", "", f"{problem.reason}\n{output}")
    place = problem.step.partition("]")[0]  # the rest has the cell's build arguments
    return problem.severity, problem.subject, problem.event, problem.fault, place, text


def next_steps(results: Sequence[Result], date: str | None, store: Store, options: Sequence[str]) -> str:
    """Says what to run about these results of one night, or, without a date, about each job's newest.

    `options` are the words that lead another command to the same project and records.
    """
    failures = [problem for problem in find_problems(results) if problem.severity in ("failed", "rejected")]
    night = ["--night", date] if date else []
    to_bisect = None
    with contextlib.suppress(NightlyError, stop.Interrupted):  # advice is no reason for a command to fail
        if store.records.dates()[-1:] == [date]:
            night = []
        to_bisect = _worth_bisecting(failures, store)

    steps = {}
    logged = [problem.cells[0] for problem in failures if problem.log]
    if logged:
        steps["to read the failure in full"] = ["logs", logged[0], "--failed-step"]
    if to_bisect:
        steps["to find the commit that broke it"] = ["bisect", "--cell", to_bisect.cell, "--image", to_bisect.image]
    else:
        steps |= _ways_to_build_again(results)
    return "\n".join(f"{why}:\n  nightly {shlex.join([*words, *night, *options])}" for why, words in steps.items())


def _ways_to_build_again(results: Sequence[Result]) -> dict[str, list[str]]:
    unwell = [result for result in results if not result.ended_well]
    if any(result.status == "cancelled" for result in unwell):
        return {"to finish the night": ["build", "--failed"]}
    if withdrawn := [result.cell for result in unwell if result.reason == WITHDRAWN]:
        return {"to build it anew without a new commit": ["build", "--force", "--cell", withdrawn[0]]}
    return {"to try again, once the cause is mended": ["build", "--failed"]} if unwell else {}


def _worth_bisecting(failures: Sequence[Problem], store: Store) -> Result | None:
    """The first failure that lies with the code, has no culprit yet, and passed with other inputs in a real night."""
    for problem in failures:
        first = problem.results[0]
        has_run = problem.check and problem.check.span
        lies_with_code = has_run or (first.failure and first.failure.cause == "step")
        if lies_with_code and not problem.culprit and not store.scope:
            good = load_history(store, [first.job_id], recent=1).current(first.job_id)
            if good and good.result.key != first.key:
                return first
    return None
