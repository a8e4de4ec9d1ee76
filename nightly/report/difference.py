"""What `nightly diff` shows: which two nights to compare, and what differs between them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nightly.config.links import compare_url
from nightly.config.lock import Lock
from nightly.report import console, recent
from nightly.report.problems import short_id
from nightly.store.history import Latest, latest_results, read_latest_results
from nightly.store.record import JobId, Record, Result
from nightly.store.records import Records
from nightly.support import text
from nightly.support.errors import UsageError

Pair = dict[str, Any]  # {"old": ..., "new": ...}


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a night's lock, and the results that stood once that night had run."""

    lock: Lock
    results: Mapping[JobId, Latest]


class MetricId(NamedTuple):
    """Names one number that a benchmark measures."""

    benchmark: str
    name: str
    unit: str


def choose_sides(
    records: Records, jobs: Collection[JobId] | None, old: str | None, new: str | None, say: Callable[[str], None]
) -> tuple[Side, Side]:
    """The named nights. The default for `new` is each job's newest result, and for `old` the last all-good night.

    `jobs` are the configuration's, if there is one.
    """
    after = _named_side(records, new) if new else _newest_side(records, jobs)
    return _named_side(records, old) if old else _last_good_side(records, after, say), after


def _named_side(records: Records, date: str) -> Side:
    night = records.night(date)
    return Side(night.lock, latest_results([night]))


def _newest_side(records: Records, jobs: Collection[JobId] | None) -> Side:
    nights = _nights_back(records, records.dates(), 1 if jobs else recent.RECENT_NIGHTS)
    if not nights:
        raise recent.none_readable(records)
    results = recent.newest_results(nights, jobs)
    return Side(nights[-1].lock, results | read_latest_results(records, set(jobs or ()) - results.keys()))


def _last_good_side(records: Records, after: Side, say: Callable[[str], None]) -> Side:
    earlier = [date for date in records.dates() if date < after.lock.date]
    # No night after a failing job's last good one has passed in every cell, so those need not be read.
    failing = (records.last_good(job_id) for job_id, latest in after.results.items() if not latest.result.good)
    end = min((good.date for good in failing if good and good.date in earlier), default=after.lock.date)
    nights = _nights_back(records, [date for date in earlier if date <= end], recent.RECENT_NIGHTS)
    if not nights:
        raise UsageError(f"only night {after.lock.date} has a record to read, so there is nothing to compare")
    sides = [_side_after(nights[: count + 1], after.results.keys()) for count in reversed(range(len(nights)))]
    if good := next((side for side in sides if all(latest.result.good for latest in side.results.values())), None):
        return good
    say(f"no recent night passed in every cell; comparing with night {sides[0].lock.date}")
    return sides[0]


def _side_after(nights: Sequence[Record], jobs: Collection[JobId]) -> Side:
    return Side(nights[-1].lock, recent.newest_results(nights, jobs))


def _nights_back(records: Records, dates: list[str], count: int) -> list[Record]:
    """The newest of these nights that have results to read, oldest first."""
    nights: list[Record] = []
    for date in reversed(dates):
        if len(nights) < count and (night := records.find_night(date)) and night.images:
            nights.insert(0, night)
    return nights


def difference(old: Side, new: Side) -> dict[str, Any]:
    """The comparison as `diff --json` prints it."""
    images, benchmarks = [], []
    for job_id in {**new.results, **old.results}:
        ends = old.results.get(job_id), new.results.get(job_id)
        before, after = (end.result if end else None for end in ends)
        fields = {field: _pair(before, after, field) for field in ("status", "size", "seconds", "pull")}
        fields["night"] = _old_and_new(end.night.lock.date if end else None for end in ends)
        fields["held"] = _old_and_new(list(end.result.held) if end else [] for end in ends)
        images.append(job_id._asdict() | fields)
        then = _medians(before)
        benchmarks += [
            {**job_id._asdict(), **metric._asdict(), "value": _old_and_new([then.get(metric), value])}
            for metric, value in _medians(after).items()
        ]
    return {
        "format": 1,
        "old": old.lock.date,
        "new": new.lock.date,
        "sources": _moved_sources(old.lock, new.lock),
        "bases": _moved_bases(old.lock, new.lock),
        "images": images,
        "benchmarks": benchmarks,
    }


def _moved_sources(old: Lock, new: Lock) -> list[dict[str, Any]]:
    moved = []
    for name in {**old.sources, **new.sources}:
        before, after = old.sources.get(name), new.sources.get(name)
        fields = {field: _pair(before, after, field) for field in ("commit", "version")}
        fields["patches"] = _pair(before, after, "patch_label")
        if any(fields[field]["old"] != fields[field]["new"] for field in ("commit", "patches")):
            moved.append(
                {"source": name, **fields, "compare": compare_url(before, after) if before and after else None}
            )
    return moved


def _moved_bases(old: Lock, new: Lock) -> list[dict[str, Any]]:
    return [
        {"base": base, "digest": _old_and_new([old.bases.get(base), new.bases.get(base)])}
        for base in {**old.bases, **new.bases}
        if old.bases.get(base) != new.bases.get(base)
    ]


def _old_and_new(values: Iterable[object]) -> Pair:
    return dict(zip(("old", "new"), values, strict=True))


def _pair(old: object, new: object, field: str) -> Pair:
    return _old_and_new(getattr(side, field, None) for side in (old, new))


def _medians(result: Result | None) -> dict[MetricId, float]:
    benchmarks = result.benchmarks if result else ()
    return {MetricId(run.name, metric.name, metric.unit): metric.value for run in benchmarks for metric in run.metrics}


def print_difference(found: dict[str, Any]) -> None:
    """Prints what `difference` gave, as tables."""
    console.out(f"night {found['old']} → {found['new']}")
    if not found["sources"] and not found["bases"]:
        console.out("no source or base moved")
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("SOURCE", "COMMIT", "VERSION", "PATCHES", "COMPARE"): [
            (s["source"], _arrow(s["commit"], short_id), _arrow(s["version"]), _arrow(s["patches"]), s["compare"] or "")
            for s in found["sources"]
        ],
        ("BASE", "DIGEST"): [(base["base"], _arrow(base["digest"], short_id)) for base in found["bases"]],
        ("CELL", "IMAGE", "STATUS", "NIGHT", "HELD", "SIZE", "TO PULL", "BUILD TIME"): [
            (
                image["cell"],
                image["image"],
                _arrow(image["status"]),
                _other_nights(image["night"], found),
                _arrow(image["held"], ", ".join),
                _arrow(image["size"], text.size, relative=True),
                text.size(image["pull"]["new"]) if image["pull"]["new"] is not None else "",
                _arrow(image["seconds"], text.duration),
            )
            for image in found["images"]
        ],
        ("CELL", "BENCHMARK", "MEDIAN", "UNIT"): [
            (m["cell"], f"{m['benchmark']}/{m['name']}", _arrow(m["value"], "{:.4g}".format, relative=True), m["unit"])
            for m in found["benchmarks"]
        ],
    }
    for header, rows in tables.items():
        if rows:
            console.out()
            console.table_of_filled_columns(header, rows)


def _other_nights(nights: Pair, compared: Pair) -> str:
    """The nights that an image's results are from, if those are not the two that are compared."""
    return _arrow(nights) if any(date not in (None, compared[side]) for side, date in nights.items()) else ""


def _arrow(pair: Pair, show: Callable[[Any], str] = str, relative: bool = False) -> str:
    if not any(pair.values()):
        return ""
    old, new = (show(value) if value else "-" for value in pair.values())
    change = f" ({pair['new'] / pair['old'] - 1:+.1%})" if relative and all(pair.values()) else ""
    return old if pair["old"] == pair["new"] else f"{old} → {new}{change}"
