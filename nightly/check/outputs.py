"""Reads what a check left in $NIGHTLY_OUT."""

import json
import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from nightly.check.statistics import Reading
from nightly.store.record import TestCounts
from nightly.support.secrets import redact
from nightly.support.text import printable

_FORM = "benchmark.json must hold [{name, unit, value}] or pytest-benchmark's JSON"
_KEYS = {"name", "unit", "value", "higher_is_better", "range", "extra"}


def junit_counts(folder: Path) -> TestCounts | None:
    """Adds up the JUnit files in a folder, if it has any."""
    found = None
    for path in sorted(folder.rglob("*.xml")):
        try:
            root = ElementTree.parse(path).getroot()
        except (ElementTree.ParseError, OSError):
            continue
        if root.tag in ("testsuite", "testsuites"):
            found = found or TestCounts()
            for case in root.iter("testcase"):
                found.tests += 1
                found.failures += case.find("failure") is not None
                found.errors += case.find("error") is not None
                found.skipped += case.find("skipped") is not None
    return found


def readings(folder: Path) -> dict[str, Reading]:
    """The numbers in a folder's benchmark.json. It raises ValueError with what is wrong."""
    try:
        data: Any = json.loads((folder / "benchmark.json").read_bytes())
        if isinstance(data, dict):
            data = [
                {"name": entry.get("fullname") or entry["name"], "unit": "s", "value": entry["stats"]["median"]}
                for entry in data["benchmarks"]
            ]
        found = dict(map(_reading, data))
    except FileNotFoundError:
        raise ValueError("it wrote no $NIGHTLY_OUT/benchmark.json") from None
    except (KeyError, TypeError, AttributeError, OSError, json.JSONDecodeError) as error:
        raise ValueError(f"{_FORM} ({type(error).__name__}: {error})") from None
    if not found or len(found) < len(data):
        raise ValueError(f"{_FORM}, with at least one entry and no name twice")
    return found


def _reading(entry: dict[str, Any]) -> tuple[str, Reading]:
    entry = {key.replace("-", "_"): value for key, value in entry.items()}
    # Passing over a key that meant "higher is better" would turn the verdict round.
    if extra := sorted(entry.keys() - _KEYS):
        raise ValueError(f"benchmark.json has the unknown key {extra[0]!r}; use name, unit, value and higher_is_better")
    name, unit = (redact(printable(str(text))) for text in (entry["name"], entry.get("unit", "")))
    if isinstance(entry["value"], bool | str) or not math.isfinite(entry["value"]):
        raise ValueError(f"in benchmark.json, the value of {name!r} is not a finite number")
    return name, Reading(entry["value"], unit, entry.get("higher_is_better") is True)
