"""Locks and records as tables and paragraphs."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator

from nightly.config.lock import Lock
from nightly.records.record import LANE_PREFIX, CheckResult, JobId, Metric, Record, Result
from nightly.report import console
from nightly.report.problems import Problem, check_name, culprit_lines, find_problems
from nightly.support.text import duration, size

_REASON_WIDTH = 200


def status_text(result: Result) -> str:
    """A result's status, and whether it stands on a held source."""
    return f"{result.status}, held" if result.good and result.held else result.status


def checks_text(result: Result) -> str:
    """The verdicts of a result's checks and benchmarks, in one line."""
    return ", ".join(map(_verdict, result.outcomes))


def _verdict(check: CheckResult) -> str:
    remarks = [*([f"{check.junit.tests} tests"] if check.junit else []), *(["flaky"] if check.flaky else [])]
    return f"{check_name(check)} {check.status}" + (f" ({', '.join(remarks)})" if remarks else "")


def cache_text(result: Result) -> str:
    """How many of a build's compiles came from the compiler cache."""
    return f"{result.cache.hits}/{result.cache.hits + result.cache.misses} hits" if result.cache else ""


def pull_text(result: Result) -> str:
    """How much of a good image a machine with the previous one must fetch, as in `310 MB of 4.2 GB`."""
    if not result.good or result.pull is None:
        return ""
    return f"{size(result.pull)} of {size(result.size)}" if result.size else size(result.pull)


def reasons(record: Record) -> dict[JobId, str]:
    """Each result's reason. Of cells that share a failure, all but the first only point to the first."""
    found = {result.job_id: result.reason for result in record.images}
    for problem in find_problems(record.images):
        first, *others = problem.results
        if problem.severity in ("failed", "rejected"):
            found |= {other.job_id: f"as in {first.cell}" for other in others if other.reason == first.reason}
    return found


def notes(record: Record) -> Iterator[str]:
    """Lists the checks that did not run or were flaky, the measurements, and the lanes' times."""
    for result in record.images:
        for outcome in result.outcomes:
            where = f"{result.cell} {result.image} {check_name(outcome)}"
            if outcome.status in ("skipped", "unchecked"):
                yield f"{where}: {outcome.status}, {outcome.reason}"
            if outcome.flaky:
                yield f"{where}: {outcome.reason}"
            if not outcome.remembered:
                yield from (f"{where}: {_metric_text(metric)}" for metric in outcome.metrics)
    if record.lanes:
        yield "wall time: " + ", ".join(f"{_lane(lane)} {duration(seconds)}" for lane, seconds in record.lanes.items())


def _metric_text(metric: Metric) -> str:
    text = f"{metric.name}: {metric.value:.4g} {metric.unit}"
    if metric.baseline is not None and metric.slowdown is not None:
        change = f"{abs(metric.slowdown):.1%} {'worse' if metric.slowdown > 0 else 'better'}"
        text += f", against {metric.baseline:.4g} ({change}{', a regression' if metric.regressed else ''})"
    return text


def _lane(name: str) -> str:
    return f"builder {name.removeprefix(LANE_PREFIX)}" if name.startswith(LANE_PREFIX) else f"lane {name}"


def tally(record: Record) -> str:
    """Counts the results by status, as in `3 built, 1 failed`."""
    counts = Counter(result.status for result in record.images)
    text = ", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing to do"
    held = dict.fromkeys(name for result in record.images for name in result.held)
    return f"{text}; held: {', '.join(held)}" if held else text


def failures_and_holds(record: Record) -> list[Problem]:
    """The problems that deserve a paragraph of their own. The table says enough of the others."""
    return [problem for problem in find_problems(record.images) if problem.is_failure or problem.severity == "held"]


def hints(problem: Problem) -> Iterator[str]:
    """Lists where a problem's log is, and how to get a shell in an image that a check failed in."""
    if problem.log:
        yield f"log: {problem.log}"
    if problem.check and (reference := problem.results[0].reference):
        platform = ["--platform", problem.check.platform] if problem.check.platform else []
        yield f"shell: docker run --rm -it --entrypoint sh {shlex.join([*platform, reference])}"


def problem_text(problem: Problem, in_full: bool = True) -> str:
    """A problem as a paragraph: its title and culprit, and in full also its excerpt and hints."""
    lines = [problem.title]
    if in_full:
        lines += [textwrap.indent(problem.excerpt, "  | ")] if problem.excerpt else []
        lines += [f"  {hint}" for hint in hints(problem)]
    lines += [f"  {line}" for line in culprit_lines(problem.culprit)] if problem.culprit else []
    return "\n".join(lines)


def print_lock(lock: Lock) -> None:
    """Prints a lock's sources and bases."""
    console.out(f"night {lock.date}")
    rows = [
        (name, source.version or "", source.commit, source.git or f"pypi:{source.pypi}", source.patch_label)
        for name, source in lock.sources.items()
    ]
    if rows:
        console.table_of_filled_columns(("SOURCE", "VERSION", "COMMIT", "FROM", "PATCHES"), rows)
    if lock.bases:
        console.out()
        console.table(("BASE", "DIGEST"), lock.bases.items())


def print_plan(record: Record) -> None:
    """Prints what `build` would do."""
    console.table(("CELL", "IMAGE", "ACTION", "WHY"), ((r.cell, r.image, r.status, r.reason) for r in record.images))
    console.out(f"\nnight {record.lock.date}: {tally(record)}")


def print_record(record: Record) -> None:
    """Prints what `build` did: a table, the notes, the tags, each problem once, and the tally."""
    why = reasons(record)
    rows = [
        (
            result.cell,
            result.image,
            status_text(result),
            duration(result.seconds) if result.seconds else "",
            cache_text(result),
            pull_text(result),
            checks_text(result),
            why[result.job_id][:_REASON_WIDTH],
        )
        for result in record.images
    ]
    if rows:
        console.table_of_filled_columns(("CELL", "IMAGE", "STATUS", "TIME", "CCACHE", "TO PULL", "CHECKS", "WHY"), rows)
    tags = dict.fromkeys(tag for result in record.images for tag in result.tags)
    paragraphs = ["\n".join(notes(record)), "\n".join(tags), *map(problem_text, failures_and_holds(record))]
    for paragraph in filter(None, paragraphs):
        console.out(f"\n{paragraph}")
    console.out(f"\nnight {record.lock.date}: {tally(record)}")
