"""Expands a variant's matrix by GitHub Actions' rules, on scalars that kept their typed text."""

import difflib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nightly.config.model import Variant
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

    axes: Values = field(default_factory=dict)
    cells: list[Values] = field(default_factory=list)
    errors: list[Mistake] = field(default_factory=list)
    warnings: list[Mistake] = field(default_factory=list)

    def refuse(self, address: Address, message: str) -> None:
        """Notes an error."""
        self.errors.append(Mistake(address, message))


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


def walk(value: Any, address: Address = ()) -> Iterator[tuple[Address, Any]]:
    """Yields each value inside a list or mapping with its address, at any depth and in order."""
    if isinstance(value, dict | list):
        for step, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*address, step), part
            yield from walk(part, (*address, step))


def _as_list(value: Any) -> list[Any]:
    """An `include` or `exclude` may be blank, or a single entry."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def expand_variant(variant: Variant) -> Expansion:
    """Expands the matrix less `drop`, with the variant's `exclude` and `include`. Addresses start at the variant."""
    if variant.matrix is None and not variant.include and not variant.exclude:
        return Expansion(cells=[{}])
    written = variant.matrix or {}
    matrix = {key: value for key, value in written.items() if key not in variant.drop}
    dropped_from_includes = set(variant.drop) - {*written, "include", "exclude"}
    origins: dict[Address, Address] = {}  # where the configuration has each entry of the joined lists
    for key, added in (("exclude", variant.exclude), ("include", variant.include)):
        entries: dict[Address, Any] = {}
        for index, entry in enumerate(_as_list(matrix.get(key))):
            if key == "include" and isinstance(entry, dict) and dropped_from_includes & entry.keys():
                entry = {name: value for name, value in entry.items() if name not in dropped_from_includes}
                if not entry:
                    continue
            entries["matrix", key, index] = entry
        entries |= {(key, index): entry for index, entry in enumerate(added)}
        origins |= {(key, index): address for index, address in enumerate(entries)}
        matrix[key] = list(entries.values())

    found = expand(matrix)
    for mistakes in (found.errors, found.warnings):
        for index, (address, message) in enumerate(mistakes):
            origin = origins.get(address[:2], ("matrix", *address[:2]))
            mistakes[index] = Mistake((*origin, *address[2:]), message)
    included = {key for entry in _as_list(written.get("include")) if isinstance(entry, dict) for key in entry}
    for key in sorted(dropped_from_includes - included):
        found.refuse(("drop",), unknown("matrix key", key, {*written, *included}))
    return found


def default_names(variant: str, found: Expansion) -> list[str]:
    """Names each cell by its variant and its values on the axes."""

    def name(values: Values) -> str:
        words = [value for _, value in walk(values) if value and isinstance(value, str)]
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", "-".join([variant, *words]))

    short = []
    for cell in found.cells:
        keys = [find_key(cell, axis) for axis in found.axes]
        short.append(name({key: cell[key] for key in keys if key} or cell))
    # Cells that includes made can agree on every axis; then their other values tell them apart.
    uses = Counter(short)
    return [text if uses[text] == 1 else name(cell) for text, cell in zip(short, found.cells, strict=True)]


def expand(matrix: Values) -> Expansion:
    """Crosses the axes, removes what `exclude` matches, and applies `include`."""
    found = Expansion()
    for address, value in walk(matrix):
        if "${{" in str(address[-1]) or (isinstance(value, str) and "${{" in value):
            found.refuse(address, "a matrix cannot use ${{ }}; write its values out, or override them with -c")
    if found.errors:
        return found
    excludes, includes = _entries(matrix, "exclude", found), _entries(matrix, "include", found)
    entries = [*excludes.values(), *includes.values()]
    if len(set(matrix).union(*entries)) > MAX_KEYS:
        found.refuse((), f"the matrix has more than the limit of {MAX_KEYS} different keys")
        return found
    axes = found.axes = _axes(matrix, found)
    for address, entry in excludes.items():
        for key in entry:
            if not find_key(axes, key):
                found.refuse((*address, key), "exclude names an " + unknown("axis", key, axes))
    count = math.prod(map(len, axes.values())) if axes else 0
    compared = sum(1 for _, value in walk(entries) if not (value and isinstance(value, dict | list)))
    if not axes and not matrix.get("include"):
        found.refuse((), "the matrix is empty; give it an axis or an include")
    elif count > MAX_CELLS:
        found.refuse((), f"the matrix crosses to more than the limit of {MAX_CELLS:,} cells")
    elif count * (len(axes) + compared) > MAX_COMPARISONS:
        found.refuse((), f"cells times the values to compare is over the limit of {MAX_COMPARISONS:,}")
    if found.errors:
        return found

    crossed = _crossed(found, excludes)
    found.cells = crossed + _apply_includes(crossed, axes, includes.values())
    if not found.cells:
        found.refuse(("exclude",), "every cell is excluded; remove an exclude, or the variant")
    return found


def _crossed(found: Expansion, excludes: dict[Address, Values]) -> list[Values]:
    """Every combination of the axes' values that no exclude matches."""
    combinations = itertools.product(*found.axes.values()) if found.axes else ()
    kept = product = [dict(zip(found.axes, values, strict=True)) for values in combinations]
    for address, entry in excludes.items():
        if not any(matches(entry, cell) for cell in product):
            found.warnings.append(Mistake(address, "this exclude matches no cell"))
        kept = [cell for cell in kept if not matches(entry, cell)]
    return kept


def _apply_includes(cells: list[Values], axes: Values, includes: Iterable[Values]) -> list[Values]:
    """An include adds its other keys to the cells that its axis keys match. Those that match none are returned."""
    new_cells = []
    for entry in includes:
        pattern = {key: value for key, value in entry.items() if find_key(axes, key)}
        matching = [cell for cell in cells if matches(pattern, cell)]
        for cell in matching:
            cell.update({find_key(cell, key) or key: value for key, value in entry.items() if key not in pattern})
        if not matching:
            new_cells.append(entry)
    return new_cells


def _entries(matrix: Values, key: str, found: Expansion) -> dict[Address, Values]:
    entries: dict[Address, Values] = {}
    for index, entry in enumerate(_as_list(matrix.get(key))):
        if isinstance(entry, dict) and entry:
            entries[key, index] = entry
        else:
            found.refuse((key, index), f"each {key} must be a mapping with at least one key")
    return entries


def _axes(matrix: Values, found: Expansion) -> Values:
    axes: Values = {}
    for name, written in matrix.items():
        if name in ("include", "exclude"):
            continue
        values = written if isinstance(written, list) else [written]
        # `excludes:` would pass for an axis of mappings, and multiply the cells that it was meant to remove.
        names_an_axis = any(isinstance(value, dict) and value.keys() & matrix.keys() for value in values)
        if names_an_axis and difflib.get_close_matches(name.lower(), ["include", "exclude"], cutoff=0.8):
            found.refuse((name,), unknown("key", name, ["include", "exclude"]))
        elif twin := find_key(axes, name):
            found.refuse((name,), f"{name!r} repeats the axis {twin!r}; case does not count")
        elif written is None or written == []:
            found.refuse((name,), f"the axis {name!r} is empty; give it a value or remove it")
        axes[name] = values
    return axes
