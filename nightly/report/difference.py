"""What differs between two nights, as JSON and as tables."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from nightly.config.links import compare_url
from nightly.config.lock import Lock, LockedSource
from nightly.contents.layers import ImageGone
from nightly.contents.packages import PackageChange, changed_packages, unread_bytes
from nightly.report import console
from nightly.report.problems import cell_list, short_id
from nightly.report.sides import Side
from nightly.store.record import JobId, Result
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import text
from nightly.support.failures import Warn, only_warning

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
    old: Side, new: Side, store: Store, state: State, at_any_size: bool, warn: Warn
) -> dict[JobId, list[PackageChange]]:
    """The changed packages of each job that has an image on both sides, if its layers are worth reading."""
    jobs: dict[_ImagePair, list[JobId]] = {}
    for job_id, after in new.results.items():
        if (before := old.results.get(job_id)) and before.result.digest and after.result.digest:
            jobs.setdefault(_ImagePair(job_id.image, before.result.digest, after.result.digest), []).append(job_id)
    found: dict[JobId, list[PackageChange]] = {}
    with only_warning(warn, "compare the packages"):
        images = [(pair.image, digest) for pair in jobs if pair.old != pair.new for digest in (pair.old, pair.new)]
        if not at_any_size and (unread := unread_bytes(store, images, state)) > _UNASKED_DOWNLOAD:
            warn(f"packages are left out, since {text.size(unread)} must be read; add --packages, and perhaps --cell")
            return {}
        for pair, job_ids in jobs.items():
            try:
                found |= dict.fromkeys(job_ids, changed_packages(store, pair.image, pair.old, pair.new, state))
            except ImageGone:
                warn(f"the packages of {pair.image} in {job_ids[0].cell} are left out, since one of its images is gone")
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
