"""Expands a matrix by GitHub Actions' rules, on scalars that kept their typed text."""

import difflib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nightly.config.yamlfile import Address, Mistake
from nightly.support.errors import unknown

MAX_CELLS = 10_000
MAX_KEYS = 100
# Every cell holds each axis and meets each include and exclude, so their product bounds time and memory.
MAX_COMPARISONS = 2_000_000

Values = dict[str, Any]


@dataclass
class Expansion:
    """The cells that a matrix gives, with its axes and whatever is wrong with it."""

    axes: list[str] = field(default_factory=list)
    cells: list[Values] = field(default_factory=list)
    errors: list[Mistake] = field(default_factory=list)
    warnings: list[Mistake] = field(default_factory=list)


def find_key(mapping: Values, key: str) -> str | None:
    """Gives the mapping's own spelling of a key, since keys compare ignoring case; None if it has no such key."""
    if key in mapping:
        return key
    return next((name for name in mapping if name.lower() == key.lower()), None)


def matches(pattern: Any, value: Any) -> bool:
    """Says whether a value fits a pattern. Only the keys that the pattern names count, and null equals empty text."""
    if isinstance(pattern, dict):
        inner = value if isinstance(value, dict) else {}
        return all(matches(part, inner.get(find_key(inner, key) or key)) for key, part in pattern.items())
    if isinstance(pattern, list):
        items = value if isinstance(value, list) else []
        return all(matches(part, items[i] if i < len(items) else None) for i, part in enumerate(pattern))
    return not isinstance(value, dict | list) and (pattern or "").lower() == (value or "").lower()


def leaves(value: Any) -> Iterator[str]:
    """Yields each text inside a matrix value, in order."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    elif value:
        yield value


def as_list(value: Any) -> list[Any]:
    """Gives an `include` or `exclude` as a list, since it may be blank or a single entry."""
    return value if isinstance(value, list) else [value] if value else []


def _templates(value: Any, address: Address) -> Iterator[Address]:
    if isinstance(value, dict | list):
        for step, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [(*address, step)] if "${{" in str(step) else _templates(part, (*address, step))
    elif value and "${{" in value:
        yield address


def expand(matrix: Values) -> Expansion:
    """Crosses the axes, removes what `exclude` matches, and applies `include`."""
    refusal = "a matrix cannot use ${{ }}; write its values out, or override them with -c"
    found = Expansion(errors=[Mistake(address, refusal) for address in _templates(matrix, ())])
    if found.errors:
        return found
    excludes, includes = _entries(matrix, "exclude", found), _entries(matrix, "include", found)
    if len({*matrix, *(key for _, entry in excludes + includes for key in entry)}) > MAX_KEYS:
        found.errors.append(Mistake((), f"the matrix has more than the limit of {MAX_KEYS} different keys"))
        return found
    axes: dict[str, list[Any]] = {}
    for name, values in matrix.items():
        if name in ("include", "exclude"):
            continue
        if _is_misspelt_list(name, values, matrix):
            found.errors.append(Mistake((name,), unknown("key", name, ["include", "exclude"])))
        elif twin := find_key(axes, name):
            found.errors.append(Mistake((name,), f"{name!r} repeats the axis {twin!r}; case does not count"))
        elif values is None or values == []:
            found.errors.append(Mistake((name,), f"the axis {name!r} is empty; give it a value or remove it"))
        axes[name] = values if isinstance(values, list) else [values]
    found.axes = list(axes)
    for address, entry in excludes:
        for key in entry:
            if not find_key(axes, key):
                found.errors.append(Mistake((*address, key), "exclude names an " + unknown("axis", key, axes)))
    count = math.prod(map(len, axes.values())) if axes else 0
    if not axes and not matrix.get("include"):
        found.errors.append(Mistake((), "the matrix is empty; give it an axis or an include"))
    elif count > MAX_CELLS:
        found.errors.append(Mistake((), f"the matrix crosses to more than the limit of {MAX_CELLS:,} cells"))
    elif count * (len(axes) + _weight([entry for _, entry in excludes + includes])) > MAX_COMPARISONS:
        found.errors.append(Mistake((), f"cells times the values to compare is over the limit of {MAX_COMPARISONS:,}"))
    if found.errors:
        return found

    product = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())] if axes else []
    excluded: set[int] = set()
    for address, entry in excludes:
        hit = {index for index, cell in enumerate(product) if matches(entry, cell)}
        if not hit:
            found.warnings.append(Mistake(address, "this exclude matches no cell"))
        excluded |= hit
    kept = [cell for index, cell in enumerate(product) if index not in excluded]
    found.cells = kept + [entry for _, entry in includes if not _extend(kept, entry, axes)]
    if not found.cells:
        found.errors.append(Mistake(("exclude",), "every cell is excluded; remove an exclude, or the variant"))
    return found


def _is_misspelt_list(name: str, values: Any, matrix: Values) -> bool:
    """`excludes:` would pass for an axis of mappings, and multiply the cells that it was meant to remove."""
    entries = values if isinstance(values, list) else [values]
    names_an_axis = any(key in matrix for entry in entries if isinstance(entry, dict) for key in entry)
    return names_an_axis and bool(difflib.get_close_matches(name.lower(), ["include", "exclude"], cutoff=0.8))


def _weight(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_weight, value.values() if isinstance(value, dict) else value)) or 1
    return 1


def _entries(matrix: Values, key: str, found: Expansion) -> list[tuple[Address, Values]]:
    entries: list[tuple[Address, Values]] = []
    for index, entry in enumerate(as_list(matrix.get(key))):
        if isinstance(entry, dict) and entry:
            entries.append(((key, index), entry))
        else:
            found.errors.append(Mistake((key, index), f"each {key} must be a mapping with at least one key"))
    return entries


def _extend(cells: list[Values], include: Values, axes: Values) -> bool:
    """Adds an include's other keys to the cells that its axis keys match, and says whether there was one."""
    pattern = {key: value for key, value in include.items() if find_key(axes, key)}
    matching = [cell for cell in cells if matches(pattern, cell)]
    for cell in matching:
        cell.update({find_key(cell, key) or key: value for key, value in include.items() if key not in pattern})
    return bool(matching)
