"""What differs between two nights."""

from typing import Any

from nightly.config.links import compare_url
from nightly.report import console
from nightly.store.record import Record, Result
from nightly.support import text


def _pair(old: object, new: object, field: str) -> dict[str, Any]:
    return {"old": getattr(old, field, None), "new": getattr(new, field, None)}


def _medians(result: Result | None) -> dict[tuple[str, str, str], float]:
    return {(b.name, m.name, m.unit): m.value for b in (result.benchmarks if result else ()) for m in b.metrics}


def difference(old: Record, new: Record) -> dict[str, Any]:
    sources = []
    for name in {**old.lock.sources, **new.lock.sources}:
        before, after = old.lock.sources.get(name), new.lock.sources.get(name)
        if getattr(before, "commit", None) != getattr(after, "commit", None):
            link = compare_url(before, after) if before and after else None
            fields = {field: _pair(before, after, field) for field in ("commit", "version")}
            sources.append({"source": name, **fields, "compare": link})
    bases = [
        {"base": reference, "digest": {"old": old.lock.bases.get(reference), "new": new.lock.bases.get(reference)}}
        for reference in {**old.lock.bases, **new.lock.bases}
        if old.lock.bases.get(reference) != new.lock.bases.get(reference)
    ]
    earlier, later = ({result.job_id: result for result in night.images} for night in (old, new))
    images, metrics = [], []
    for job_id in {**later, **earlier}:
        first, second = earlier.get(job_id), later.get(job_id)
        where = {"cell": job_id.cell, "image": job_id.image}
        images.append(where | {field: _pair(first, second, field) for field in ("status", "size", "seconds")})
        then = _medians(first)
        metrics += [
            {
                **where,
                "benchmark": key[0],
                "name": key[1],
                "unit": key[2],
                "value": {"old": then.get(key), "new": value},
            }
            for key, value in _medians(second).items()
        ]
    nights = {"format": 1, "old": old.lock.date, "new": new.lock.date}
    return {**nights, "sources": sources, "bases": bases, "images": images, "benchmarks": metrics}


def _arrow(pair: dict[str, Any], show: Any = str, relative: bool = False) -> str:
    old, new = (show(value) if value else "-" for value in pair.values())
    change = f" ({pair['new'] / pair['old'] - 1:+.1%})" if relative and all(pair.values()) else ""
    return old if pair["old"] == pair["new"] else f"{old} → {new}{change}"


def print_difference(found: dict[str, Any]) -> None:
    console.out(f"night {found['old']} → {found['new']}")
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("SOURCE", "COMMIT", "VERSION", "COMPARE"): [
            (s["source"], _arrow(s["commit"], lambda c: c[:7]), _arrow(s["version"]), s["compare"] or "")
            for s in found["sources"]
        ],
        ("BASE", "DIGEST"): [(b["base"], _arrow(b["digest"], lambda d: d[:19])) for b in found["bases"]],
        ("CELL", "IMAGE", "STATUS", "SIZE", "BUILD TIME"): [
            (
                i["cell"],
                i["image"],
                _arrow(i["status"]),
                _arrow(i["size"], text.size, True),
                _arrow(i["seconds"], text.duration),
            )
            for i in found["images"]
        ],
        ("CELL", "BENCHMARK", "MEDIAN", "UNIT"): [
            (m["cell"], f"{m['benchmark']}/{m['name']}", _arrow(m["value"], "{:.4g}".format, True), m["unit"])
            for m in found["benchmarks"]
        ],
    }
    if not found["sources"] and not found["bases"]:
        console.out("no source or base moved")
    for header, rows in tables.items():
        if rows:
            console.out()
            console.table(header, rows)
