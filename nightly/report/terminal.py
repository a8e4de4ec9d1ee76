"""Locks and records as tables and paragraphs."""

import shlex
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.report import console
from nightly.store.record import LANE_PREFIX, Metric, Record, Result
from nightly.support.text import duration


class Problem(NamedTuple):
    title: str
    excerpt: str
    hints: list[str]


def problems(record: Record) -> Iterator[Problem]:
    """Each failed build and check, once, however many cells share it."""
    seen = set()
    for result in record.images:
        where = f"{result.image} in {result.cell}"
        if result.status == "failed" and (result.key, result.reason) not in seen:
            seen.add((result.key, result.reason))
            step = f" at {result.failure.step}" if result.failure and result.failure.step else ""
            excerpt = result.failure.excerpt if result.failure else ""
            yield Problem(f"{where} failed{step}: {result.reason}", excerpt, _log_hint(result.log))
        for outcome in result.outcomes:
            if outcome.status in ("failed", "regressed") and (result.digest, outcome.name) not in seen:
                seen.add((result.digest, outcome.name))
                shell = f"shell: docker run --rm -it --entrypoint sh {shlex.quote(result.reference or '')}"
                title = f"{outcome.name} {outcome.status} for {where}: {outcome.reason}"
                yield Problem(title, outcome.excerpt, [*_log_hint(outcome.log), shell])


def _log_hint(log: str | None) -> list[str]:
    return [f"log: {log}"] if log else []


def checks_text(result: Result) -> str:
    return ", ".join(
        f"{outcome.name} {outcome.status}" + (f" ({outcome.junit.tests} tests)" if outcome.junit else "")
        for outcome in result.outcomes
    )


def cache_text(result: Result) -> str:
    return f"{result.cache.hits}/{result.cache.hits + result.cache.misses} hits" if result.cache else ""


def metric_text(metric: Metric) -> str:
    text = f"{metric.name}: {metric.value:.4g} {metric.unit}"
    if metric.baseline is not None and metric.slowdown is not None:
        change = f"{abs(metric.slowdown):.1%} {'worse' if metric.slowdown > 0 else 'better'}"
        text += f", against {metric.baseline:.4g} ({change}{', a regression' if metric.regressed else ''})"
    return text


def notes(record: Record) -> Iterator[str]:
    """Skips, measurements and lane times."""
    for result in record.images:
        for outcome in result.outcomes:
            where = f"{result.cell} {result.image} {outcome.name}"
            if outcome.status == "skipped":
                yield f"{where}: skipped, {outcome.reason}"
            if not outcome.remembered:
                yield from (f"{where}: {metric_text(metric)}" for metric in outcome.metrics)
    if record.lanes:
        yield "wall time: " + ", ".join(f"{_lane(lane)} {duration(seconds)}" for lane, seconds in record.lanes.items())


def _lane(name: str) -> str:
    return f"builder {name.removeprefix(LANE_PREFIX)}" if name.startswith(LANE_PREFIX) else f"lane {name}"


def tally(record: Record) -> str:
    statuses = [result.status for result in record.images]
    return ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)) or "nothing to do"


def print_lock(lock: Lock) -> None:
    console.out(f"night {lock.date}")
    rows = [(name, s.version or "", s.commit, s.git or f"pypi:{s.pypi}") for name, s in lock.sources.items()]
    if rows:
        console.table(("SOURCE", "VERSION", "COMMIT", "FROM"), rows)
    if lock.bases:
        console.out()
        console.table(("BASE", "DIGEST"), lock.bases.items())


def print_plan(record: Record) -> None:
    console.table(("CELL", "IMAGE", "ACTION", "WHY"), ((r.cell, r.image, r.status, r.reason) for r in record.images))
    console.out(f"\nnight {record.lock.date}: {tally(record)}")


def print_record(record: Record) -> None:
    rows = [
        (
            r.cell,
            r.image,
            r.status,
            duration(r.seconds) if r.seconds else "",
            cache_text(r),
            checks_text(r),
            r.reason[:200],
        )
        for r in record.images
    ]
    if rows:
        console.table(("CELL", "IMAGE", "STATUS", "TIME", "CCACHE", "CHECKS", "WHY"), rows)
    for lines in (list(notes(record)), list(dict.fromkeys(tag for result in record.images for tag in result.tags))):
        if lines:
            console.out("\n" + "\n".join(lines))
    print_problems(record)
    console.out(f"\nnight {record.lock.date}: {tally(record)}")


def print_problems(record: Record, to_stderr: bool = False) -> None:
    for title, excerpt, hints in problems(record):
        lines = ["", title, *([textwrap.indent(excerpt, "  | ")] if excerpt else []), *(f"  {hint}" for hint in hints)]
        (console.err if to_stderr else console.out)("\n".join(lines))
