"""What differs between two nights, as JSON and as tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nightly.config.links import compare_url
from nightly.config.lock import LockedSource
from nightly.contents.layers import ImageGone
from nightly.contents.packages import PackageChange, changed_packages, unread_bytes
from nightly.night.workspace import Workspace
from nightly.records.queries import Latest
from nightly.records.record import LISTED_TESTS, JobId, TestCounts
from nightly.records.words import cell_list, tests_in_words
from nightly.report import console
from nightly.report.problems import IsWithdrawn
from nightly.report.sides import Side
from nightly.support import text
from nightly.support.errors import logger, only_warning

Pair = dict[str, Any]  # {"old": ..., "new": ...}

_UNASKED_DOWNLOAD = 500 * 10**6


def package_changes(old: Side, new: Side, space: Workspace, *, at_any_size: bool) -> dict[JobId, list[PackageChange]]:
    """The changed packages of each job that has an image on both sides, if its layers are worth reading."""
    jobs: dict[tuple[str, str, str], list[JobId]] = {}  # by image and digests, which cells can share
    for job_id, after in new.results.items():
        before = old.results.get(job_id)
        if before and before.result.digest and after.result.digest:
            jobs.setdefault((job_id.image, before.result.digest, after.result.digest), []).append(job_id)
    to_read = []
    for image, was, now in jobs:
        if was != now:
            to_read += [(image, was), (image, now)]
    found: dict[JobId, list[PackageChange]] = {}
    with only_warning("compare the packages"):
        unread = 0 if at_any_size else unread_bytes(space.store, to_read, space.state)
        if unread > _UNASKED_DOWNLOAD:
            advice = "add --packages, and perhaps --cell"
            logger.warning(f"packages are left out, since {text.size(unread)} must be read; {advice}")
            return {}
        for (image, was, now), job_ids in jobs.items():
            try:
                found |= dict.fromkeys(job_ids, changed_packages(space.store, image, was, now, space.state))
            except ImageGone:
                cell = job_ids[0].cell
                logger.warning(f"the packages of {image} in {cell} are left out, since one of its images is gone")
    return found


def difference(
    old: Side, new: Side, packages: Mapping[JobId, list[PackageChange]], is_withdrawn: IsWithdrawn
) -> dict[str, Any]:
    """The comparison as `diff --json` prints it."""
    images, benchmarks = [], []
    for job_id in {**new.results, **old.results}:
        before, after = old.results.get(job_id), new.results.get(job_id)
        fields = _pairs(_image_facts(before, is_withdrawn), _image_facts(after, is_withdrawn))
        changes = [change._asdict() for change in packages[job_id]] if job_id in packages else None
        images.append({**job_id._asdict(), **fields, "packages": changes, "tests": _tests(before, after)})
        old_medians = _medians(before)
        for metric, value in _medians(after).items():
            names = dict(zip(("benchmark", "platform", "name", "unit"), metric, strict=True))
            benchmarks.append({**job_id._asdict(), **names, "value": {"old": old_medians.get(metric), "new": value}})
    bases = []
    for base, digests in _pairs(old.lock.bases, new.lock.bases).items():
        if digests["old"] != digests["new"]:
            bases.append({"base": base, "digest": digests})
    nights = {"old": old.lock.date, "new": new.lock.date}
    sources = _moved_sources(old, new)
    return {"format": 1, **nights, "sources": sources, "bases": bases, "images": images, "benchmarks": benchmarks}


def _pairs(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, Pair]:
    return {key: {"old": old.get(key), "new": new.get(key)} for key in {**old, **new}}


def _image_facts(latest: Latest | None, is_withdrawn: IsWithdrawn) -> dict[str, object]:
    if not latest:
        return {"withdrawn": False, "held": []}
    night, result = latest
    facts = result.model_dump(include={"status", "size", "seconds", "pull"})
    return facts | {
        "night": night.lock.date,
        "withdrawn": result.good and is_withdrawn(result),
        "held": list(result.held),
    }


def _tests(before: Latest | None, after: Latest | None) -> list[dict[str, Any]]:
    """For each check with tests, those that fail on only one side, and how many fail on both."""
    earlier = {(check.name, check.platform): check.junit for check in before.result.checks} if before else {}
    found = []
    for check in after.result.checks if after else ():
        old, new = earlier.get((check.name, check.platform)), check.junit
        if new:
            # A run that was not whole has no news. Lists that were cut cannot be compared, so the night's own count.
            is_whole = check.status == "passed" or new.newly_failed
            if old and is_whole and max(len(old.failed_tests), len(new.failed_tests)) < LISTED_TESTS:
                was, now = set(old.failed_tests), set(new.failed_tests)
                new = TestCounts(newly_failed=sorted(now - was), fixed=sorted(was - now), known_failures=len(was & now))
            facts = new.model_dump(include={"newly_failed", "fixed", "known_failures"})
            found.append({"check": check.name, "platform": check.platform, **facts})
    return found


def _medians(latest: Latest | None) -> dict[tuple[str, str | None, str, str], float]:
    runs = latest.result.benchmarks if latest else ()
    return {(run.name, run.platform, metric.name, metric.unit): metric.value for run in runs for metric in run.metrics}


def _moved_sources(old: Side, new: Side) -> list[dict[str, Any]]:
    def facts(source: LockedSource | None) -> dict[str, object]:
        if not source:
            return {}
        return {"commit": source.revision, "version": source.version, "patches": source.patch_label}

    moved = []
    for name, sources in _pairs(_published(old), _published(new)).items():
        before, after = sources.values()
        if not (before and after) or (before.commit, before.patch_label) != (after.commit, after.patch_label):
            link = compare_url(before, after) if before and after else None
            moved.append({"source": name, **_pairs(facts(before), facts(after)), "compare": link})
    return moved


def _published(side: Side) -> dict[str, LockedSource]:
    """The lock's sources as the images have them. A head that every cell holds back is in none."""
    lock = side.lock
    held: set[str] = set()
    free: set[str] = set()
    for cell in lock.cells.values():
        for name, key in cell.sources.items():
            (held if name in cell.held else free).add(key)
    sources = {key: source for key, source in lock.sources.items() if key in free or key not in held}
    for name in list(sources):
        users = [latest.result for latest in side.results.values() if name in latest.result.inputs.sources]
        if users and all(name in result.held for result in users):
            sources[name] = users[0].inputs.sources[name]
    return sources


def print_difference(found: dict[str, Any]) -> None:
    """Prints what `difference` gave, as tables."""
    console.out(f"night {found['old']} → {found['new']}")
    if not found["sources"] and not found["bases"]:
        console.out("no source or base moved")
    images = [_image_row(image, found) for image in found["images"]]
    tables: dict[console.Row, Sequence[console.Row]] = {
        ("SOURCE", "COMMIT", "VERSION", "PATCHES", "COMPARE"): [_source_row(source) for source in found["sources"]],
        ("BASE", "DIGEST"): [(base["base"], _arrow(base["digest"], text.short_id)) for base in found["bases"]],
        ("CELL", "IMAGE", "STATUS", "NIGHT", "HELD", "SIZE", "TO PULL", "BUILD TIME"): images,
        ("IMAGE", "PACKAGE", "KIND", "VERSION", "CELLS"): _package_rows(found["images"]),
        ("CELL", "BENCHMARK", "PLATFORM", "MEDIAN", "UNIT"): [_metric_row(metric) for metric in found["benchmarks"]],
    }
    console.tables(tables, skip_empty_columns=True)
    for image in found["images"]:
        for tests in image["tests"]:
            if words := tests_in_words(TestCounts.model_validate(tests)):
                check = " on ".join(filter(None, (tests["check"], tests["platform"])))
                console.out(f"\n{image['cell']} {check} of {image['image']}: {words}")


def _source_row(source: dict[str, Any]) -> console.Row:
    commit = _arrow(source["commit"], text.short_id)
    return source["source"], commit, _arrow(source["version"]), _arrow(source["patches"]), source["compare"] or ""


def _image_row(image: dict[str, Any], compared: Pair) -> console.Row:
    status = {side: "withdrawn" if image["withdrawn"][side] else image["status"][side] for side in ("old", "new")}
    # The nights are news only if the results are not from the two that are compared.
    is_from_others = any(date not in (None, compared[side]) for side, date in image["night"].items())
    nights = _arrow(image["night"]) if is_from_others else ""
    held = _arrow(image["held"], ", ".join)
    size = _arrow(image["size"], text.size, relative=True)
    time = _arrow(image["seconds"], text.duration)
    pull = "" if image["pull"]["new"] is None else text.size(image["pull"]["new"])
    return image["cell"], image["image"], _arrow(status), nights, held, size, pull, time


def _metric_row(metric: dict[str, Any]) -> console.Row:
    median = _arrow(metric["value"], "{:.4g}".format, relative=True)
    return metric["cell"], f"{metric['benchmark']}/{metric['name']}", metric["platform"] or "", median, metric["unit"]


def _package_rows(images: list[dict[str, Any]]) -> list[console.Row]:
    """A row for each change, however many cells have it."""
    cells: dict[tuple[str, ...], list[str]] = {}
    for image in images:
        for change in image["packages"] or ():
            cells.setdefault((image["image"], change["name"], change["kind"], _arrow(change)), []).append(image["cell"])
    return [(*change, cell_list(list(dict.fromkeys(names)))) for change, names in cells.items()]


def _arrow(pair: Pair, show: Callable[[Any], str] = str, *, relative: bool = False) -> str:
    old, new = pair["old"], pair["new"]
    if not old and not new:
        return ""
    if old == new:
        return show(old)
    change = f" ({new / old - 1:+.1%})" if relative and old and new else ""
    return f"{show(old) if old else '-'} → {show(new) if new else '-'}{change}"
