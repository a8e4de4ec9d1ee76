"""Locks and records as tables and paragraphs. The Markdown for GitHub is made of the same rows and lines."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from nightly.config.lock import Lock
from nightly.records.record import LANE_PREFIX, JobId, Metric, Record, Result, TestCounts
from nightly.records.words import check_name, suite_lines
from nightly.report import console
from nightly.report.problems import Problem, failures_and_holds, find_problems
from nightly.support.text import counted, duration, size

_SLOWEST, _SLOW = 3, 10  # so many steps are named, if they took so many seconds
PLAN_HEADER = ("Cell", "Image", "Action", "Why")
RESULT_HEADER = ("Cell", "Image", "Status", "Time", "ccache", "To pull", "Checks", "Why")


def plan_rows(record: Record) -> list[console.Row]:
    """A row under `PLAN_HEADER` for each job."""
    return [(result.cell, result.image, result.status, result.reason) for result in record.images]


def result_rows(record: Record, reason_width: int) -> dict[JobId, console.Row]:
    """A row under `RESULT_HEADER` for each job."""
    reasons = {result.job_id: result.reason for result in record.images}
    for problem in find_problems(record.images):
        first, *others = problem.results
        if problem.severity in ("failed", "rejected"):
            reasons |= {other.job_id: f"as in {first.cell}" for other in others if other.reason == first.reason}
    return {result.job_id: _row(result, reasons[result.job_id][:reason_width]) for result in record.images}


def remarks(result: Result) -> list[str]:
    """What a reader must know about an image that passed."""
    facts = {"held": result.held, "untested": result.untested, "paused": result.paused}
    return [word for word, fact in facts.items() if fact and result.good]


def _row(result: Result, reason: str) -> console.Row:
    status = ", ".join([result.status, *remarks(result)])
    time = duration(result.seconds) if result.seconds else ""
    hits = f"{result.cache.hits}/{result.cache.hits + result.cache.misses} hits" if result.cache else ""
    pull = ""
    if result.good and result.pull is not None:
        pull = f"{size(result.pull)} of {size(result.size)}" if result.size else size(result.pull)
    verdicts = []
    for check in result.outcomes:
        extras = [_tests(check.junit)] if check.junit else []
        if check.flaky:
            extras.append("flaky")
        verdicts.append(f"{check_name(check)} {check.status}" + (f" ({', '.join(extras)})" if extras else ""))
    return result.cell, result.image, status, time, hits, pull, ", ".join(verdicts), reason


def notes(record: Record) -> Iterator[str]:
    """Lists the news of tests, the checks that did not run or were flaky, measurements, shards, and where time went."""
    for result in record.images:
        yield from (f"{result.cell} {line}" for line in suite_lines(result))
        for outcome in result.outcomes:
            where = f"{result.cell} {result.image} {check_name(outcome)}"
            if outcome.status in ("skipped", "unchecked"):
                yield f"{where}: {outcome.status}, {outcome.reason}"
            if outcome.flaky:
                yield f"{where}: {outcome.reason}"
            if not outcome.remembered:
                yield from (f"{where}: {_metric_text(metric)}" for metric in outcome.metrics)
    for shard in sorted(record.shards, key=lambda shard: (shard.cell, shard.image, shard.platform, shard.index)):
        compiles = f", {shard.cache.misses} compiled" if shard.cache else ""
        took = f"{shard.status} on {shard.builder or 'no builder'} in {duration(shard.seconds)}{compiles}"
        yield f"{shard.cell} {shard.image} shard {shard.index} of {shard.count}: {took}"
    for seconds, result, step in slowest_steps(record)[:_SLOWEST]:
        yield f"{result.cell} {result.image}: {duration(seconds)} in {textwrap.shorten(step, 100)}"
    if record.lanes:
        yield "wall time: " + ", ".join(f"{_lane(lane)} {duration(seconds)}" for lane, seconds in record.lanes.items())


def slowest_steps(record: Record) -> list[tuple[float, Result, str]]:
    """The steps of a night's builds that ran for long enough to matter, the slowest first."""
    steps = {(step.seconds, result.job_id, step.name): result for result in record.results for step in result.steps}
    return [(key[0], steps[key], key[2]) for key in sorted(steps, reverse=True) if key[0] >= _SLOW]


def _metric_text(metric: Metric) -> str:
    text = f"{metric.name}: {metric.value:.4g} {metric.unit}"
    if metric.baseline is not None and metric.slowdown is not None:
        change = f"{abs(metric.slowdown):.1%} {'worse' if metric.slowdown > 0 else 'better'}"
        text += f", against {metric.baseline:.4g} ({change}{', a regression' if metric.regressed else ''})"
    return text


def _lane(name: str) -> str:
    return f"builder {name.removeprefix(LANE_PREFIX)}" if name.startswith(LANE_PREFIX) else f"lane {name}"


def tags(record: Record) -> str:
    """The tags that the images got, one to a line."""
    return "\n".join(dict.fromkeys(tag for result in record.images for tag in result.tags))


def _tests(counts: TestCounts) -> str:
    failed = counts.failures + counts.errors
    return f"{failed} of {counted(counts.tests, 'test')} failed" if failed else counted(counts.tests, "test")


def headline(record: Record) -> str:
    """The night's name and a count of its results, as in `26122505: 3 built, 1 failed`."""
    counts = Counter(result.status for result in record.images)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    if not tally:
        tally = counted(len(record.shards), "shard") if record.shards else "nothing to do"
    held = dict.fromkeys(name for result in record.images for name in result.held)
    if untested := sum(bool(result.untested) for result in record.images):
        tally += f"; {untested} untested"
    if regressed := sum(check.status == "regressed" for result in record.images for check in result.benchmarks):
        tally += f"; {counted(regressed, 'benchmark')} regressed"
    return f"{record.lock.date}: {tally}" + (f"; held: {', '.join(held)}" if held else "")


def details(problem: Problem, record: Record, options: Sequence[str]) -> Iterator[str]:
    """Lists a problem's log, the command for a shell there, and the culprit. `options` lead to these records."""
    if problem.log:
        yield f"log: {problem.log}"
    if problem.shell:
        yield f"shell: nightly {shlex.join([*problem.shell, '--night', record.lock.date, *options])}"
    yield from problem.culprit_lines


def problem_text(problem: Problem, record: Record, options: Sequence[str]) -> str:
    """A problem as a paragraph."""
    excerpt = [textwrap.indent(problem.excerpt, "  | ")] if problem.excerpt else []
    return "\n".join([problem.title, *excerpt, *(f"  {line}" for line in details(problem, record, options))])


def print_lock(lock: Lock) -> None:
    """Prints a lock's sources and bases."""
    console.out(f"night {lock.date}")
    rows = [
        (name, source.version or "", source.commit, source.origin, source.patch_label)
        for name, source in lock.sources.items()
    ]
    console.table(("SOURCE", "VERSION", "COMMIT", "FROM", "PATCHES"), rows, skip_empty_columns=True)
    console.tables({("BASE", "DIGEST"): list(lock.bases.items())})


def print_plan(record: Record) -> None:
    """Prints what `build` would do."""
    console.table([title.upper() for title in PLAN_HEADER], plan_rows(record))
    console.out(f"\nnight {headline(record)}")


def print_record(record: Record, options: Sequence[str] = ()) -> None:
    """Prints what `build` did: a table, the notes, the tags, each problem once, and the count."""
    rows = result_rows(record, reason_width=200).values()
    console.table([title.upper() for title in RESULT_HEADER], rows, skip_empty_columns=True)
    problems = [problem_text(problem, record, options) for problem in failures_and_holds(record)]
    console.paragraphs("\n".join(notes(record)), tags(record), *problems)
    console.out(f"\nnight {headline(record)}")
