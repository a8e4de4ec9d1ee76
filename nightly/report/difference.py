"""What differs between two nights, as JSON and as tables."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from nightly.config.lock import Lock, LockedSource, compare_url
from nightly.config.template import Cell
from nightly.contents.layers import ImageGone
from nightly.contents.packages import PackageChange, changed_packages, unread_bytes
from nightly.plan.select import choose_cells
from nightly.records.record import JobId, Record, Result
from nightly.records.records import Latest, Records, latest_results, read_latest_results
from nightly.records.store import Store
from nightly.report import console, recent
from nightly.report.problems import cell_list, short_id
from nightly.support import text
from nightly.support.errors import UsageError
from nightly.support.log import logger, only_warning
from nightly.support.state import State


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a night's lock, and the results that stood once that night had run."""

    lock: Lock
    results: Mapping[JobId, Latest]

    def of_cells(self, cells: Collection[str] | None) -> "Side":
        """The same with only these cells, or with all for None."""
        return Side(self.lock, {job: found for job, found in self.results.items() if not cells or job.cell in cells})


def choose_sides(
    records: Records, jobs: Collection[JobId] | None, old: str | None, new: str | None, globs: Sequence[str]
) -> tuple[Side, Side]:
    """The named nights. The default for `new` is each job's newest result, and for `old` the last all-good night.

    `jobs` are the configuration's, if there is one, and `globs` choose among the cells.
    """
    after = _named(records, new) if new else _newest(records, jobs)
    cells = {cell.name for cell in choose_cells([Cell(job.cell, "", {}) for job in after.results], globs, ())}
    chosen = cells if globs else None
    after = after.of_cells(chosen)
    return _named(records, old).of_cells(chosen) if old else _last_good(records, after, chosen), after


def _named(records: Records, date: str) -> Side:
    night = records.night(date)
    return Side(night.lock, latest_results([night]))


def _newest(records: Records, jobs: Collection[JobId] | None) -> Side:
    nights = list(islice(_nights_back(records, records.dates()), 1 if jobs else recent.RECENT_NIGHTS))[::-1]
    if not nights:
        raise recent.none_readable(records)
    results = recent.newest_results(nights, jobs)
    return Side(nights[-1].lock, results | read_latest_results(records, set(jobs or ()) - results.keys()))


def _last_good(records: Records, after: Side, cells: Collection[str] | None) -> Side:
    earlier = [date for date in records.dates() if date < after.lock.date]
    # No night after a failing job's last good one has passed in every cell, so those need not be read.
    failing = map(records.last_good, _failing(after, records))
    end = min((good.date for good in failing if good and good.date in earlier), default=after.lock.date)
    nights: list[Record] = []
    for night in islice(_nights_back(records, [date for date in earlier if date <= end]), recent.RECENT_NIGHTS):
        nights.insert(0, night)
        if after.results.keys() <= {result.job_id for result in night.images if _stands(result, records)}:
            break
    if not nights:
        raise UsageError(f"no night before {after.lock.date} has a record to read, so there is nothing to compare")
    sides = [
        Side(night.lock, recent.newest_results(nights[:count], after.results.keys())).of_cells(cells)
        for count, night in enumerate(nights, start=1)
    ]
    good = [side for side in sides if side.results and not _failing(side, records)]
    if not good:
        logger.warning(f"no recent night passed in every cell; comparing with night {sides[-1].lock.date}")
    return (good or sides)[-1]


def _failing(side: Side, records: Records) -> list[JobId]:
    return [job_id for job_id, latest in side.results.items() if not _stands(latest.result, records)]


def _stands(result: Result, records: Records) -> bool:
    return result.good and not records.is_withdrawn(result.digest)


def _nights_back(records: Records, dates: list[str]) -> Iterator[Record]:
    """Reads these nights one at a time, newest first, and passes over those that have no results."""
    return (night for night in map(records.find_night, reversed(dates)) if night and night.images)


Pair = dict[str, Any]  # {"old": ..., "new": ...}

_UNASKED_DOWNLOAD = 500 * 10**6


class MetricId(NamedTuple):
    """Names one number that a benchmark measures."""

    benchmark: str
    platform: str | None
    name: str
    unit: str


class _ImagePair(NamedTuple):
    """An image's name, and its digests on the two sides."""

    image: str
    old: str
    new: str


def package_changes(
    old: Side, new: Side, store: Store, state: State, at_any_size: bool
) -> dict[JobId, list[PackageChange]]:
    """The changed packages of each job that has an image on both sides, if its layers are worth reading."""
    jobs: dict[_ImagePair, list[JobId]] = {}
    for job_id, after in new.results.items():
        if (before := old.results.get(job_id)) and before.result.digest and after.result.digest:
            jobs.setdefault(_ImagePair(job_id.image, before.result.digest, after.result.digest), []).append(job_id)
    found: dict[JobId, list[PackageChange]] = {}
    with only_warning("compare the packages"):
        images = [(pair.image, digest) for pair in jobs if pair.old != pair.new for digest in (pair.old, pair.new)]
        if not at_any_size and (unread := unread_bytes(store, images, state)) > _UNASKED_DOWNLOAD:
            logger.warning(
                f"packages are left out, since {text.size(unread)} must be read; add --packages, and perhaps --cell"
            )
            return {}
        for pair, job_ids in jobs.items():
            try:
                found |= dict.fromkeys(job_ids, changed_packages(store, pair.image, pair.old, pair.new, state))
            except ImageGone:
                logger.warning(
                    f"the packages of {pair.image} in {job_ids[0].cell} are left out, since one of its images is gone"
                )
    return found


def difference(
    old: Side, new: Side, packages: Mapping[JobId, list[PackageChange]], is_withdrawn: Callable[[str | None], bool]
) -> dict[str, Any]:
    """The comparison as `diff --json` prints it."""
    images, benchmarks = [], []
    for job_id in {**new.results, **old.results}:
        ends = old.results.get(job_id), new.results.get(job_id)
        before, after = (end.result if end else None for end in ends)
        fields = {field: _pair(before, after, field) for field in ("status", "size", "seconds", "pull")}
        fields["night"] = _old_and_new(end.night.lock.date if end else None for end in ends)
        fields["withdrawn"] = _old_and_new(bool(end and is_withdrawn(end.result.digest)) for end in ends)
        fields["held"] = _old_and_new(list(end.result.held) if end else [] for end in ends)
        changes = [change._asdict() for change in packages[job_id]] if job_id in packages else None
        images.append({**job_id._asdict(), **fields, "packages": changes})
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
    earlier, later = _without_holds(old), _without_holds(new)
    for name in earlier | later:
        before, after = earlier.get(name), later.get(name)
        fields = {field: _pair(before, after, field) for field in ("commit", "version")}
        fields["patches"] = _pair(before, after, "patch_label")
        if any(fields[field]["old"] != fields[field]["new"] for field in ("commit", "patches")):
            moved.append(
                {"source": name, **fields, "compare": compare_url(before, after) if before and after else None}
            )
    return moved


def _without_holds(lock: Lock) -> dict[str, LockedSource]:
    """The lock's sources, less the entries that only held cells take. A hold shows with its images."""
    taken = [(key, name in own.held) for own in lock.cells.values() for name, key in own.sources.items()]
    only_held = {key for key, is_held in taken if is_held} - {key for key, is_held in taken if not is_held}
    return {key: source for key, source in lock.sources.items() if key not in only_held}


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
    return {
        MetricId(run.name, run.platform, metric.name, metric.unit): metric.value
        for run in benchmarks
        for metric in run.metrics
    }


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
                _arrow({side: "withdrawn" if image["withdrawn"][side] else s for side, s in image["status"].items()}),
                _other_nights(image["night"], found),
                _arrow(image["held"], ", ".join),
                _arrow(image["size"], text.size, relative=True),
                text.size(image["pull"]["new"]) if image["pull"]["new"] is not None else "",
                _arrow(image["seconds"], text.duration),
            )
            for image in found["images"]
        ],
        ("IMAGE", "PACKAGE", "KIND", "VERSION", "CELLS"): _package_rows(found["images"]),
        ("CELL", "BENCHMARK", "PLATFORM", "MEDIAN", "UNIT"): [
            (
                m["cell"],
                f"{m['benchmark']}/{m['name']}",
                m["platform"] or "",
                _arrow(m["value"], "{:.4g}".format, relative=True),
                m["unit"],
            )
            for m in found["benchmarks"]
        ],
    }
    for header, rows in tables.items():
        if rows:
            console.out()
            console.table_of_filled_columns(header, rows)


def _package_rows(images: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """A row for each change, however many cells have it."""
    cells: dict[tuple[str, ...], list[str]] = {}
    for image in images:
        for change in image["packages"] or ():
            versions = _arrow(_old_and_new([change["old"], change["new"]]))
            cells.setdefault((image["image"], change["name"], change["kind"], versions), []).append(image["cell"])
    return [(*change, cell_list(list(dict.fromkeys(names)))) for change, names in cells.items()]


def _other_nights(nights: Pair, compared: Pair) -> str:
    """The nights that an image's results are from, if those are not the two that are compared."""
    return _arrow(nights) if any(date not in (None, compared[side]) for side, date in nights.items()) else ""


def _arrow(pair: Pair, show: Callable[[Any], str] = str, relative: bool = False) -> str:
    if not any(pair.values()):
        return ""
    old, new = (show(value) if value else "-" for value in pair.values())
    change = f" ({pair['new'] / pair['old'] - 1:+.1%})" if relative and all(pair.values()) else ""
    return old if pair["old"] == pair["new"] else f"{old} → {new}{change}"
