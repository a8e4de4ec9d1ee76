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
Entries = dict[Address, Any]  # of an `include` or `exclude`, by where the configuration has them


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


def expand(variant: Variant) -> Expansion:
    """Crosses the axes, removes what `exclude` matches, and applies `include`. Addresses start at the variant."""
    if variant.matrix is None and not variant.include and not variant.exclude:
        return Expansion(cells=[{}])
    found = Expansion()
    written = variant.matrix or {}
    axes = {key: value for key, value in written.items() if key not in variant.drop}
    excludes = _entries(("matrix", "exclude"), axes.pop("exclude", None)) | _entries(("exclude",), variant.exclude)
    includes = _entries(("matrix", "include"), axes.pop("include", None))
    includes = _without_dropped(includes, set(variant.drop), written, found) | _entries(("include",), variant.include)

    _refuse_templates({("matrix",): axes, **excludes, **includes}, found)
    if found.errors:
        return found
    excludes, includes = _mappings(excludes, found), _mappings(includes, found)
    if len(set(axes).union(*excludes.values(), *includes.values())) > MAX_KEYS:
        found.refuse(("matrix",), f"the matrix has more than the limit of {MAX_KEYS} different keys")
        return found
    found.axes = _axes(axes, found)
    _refuse_unknown_axes(excludes, found)
    _refuse_too_many([*excludes.values(), *includes.values()], found)
    if found.errors:
        return found

    crossed = _crossed(found, excludes)
    found.cells = crossed + _apply_includes(crossed, found.axes, includes.values())
    if not found.cells and found.axes:
        found.refuse(("matrix", "exclude"), "every cell is excluded; remove an exclude, or the variant")
    elif not found.cells:
        found.refuse(("matrix",), "the matrix is empty; give it an axis or an include")
    return found


def _entries(address: Address, written: Any) -> Entries:
    """An `include` or `exclude` may be blank, or a single entry."""
    entries = written if isinstance(written, list | tuple) else filter(None, [written])
    return {(*address, index): entry for index, entry in enumerate(entries)}


def _without_dropped(includes: Entries, dropped: set[str], matrix: Values, found: Expansion) -> Entries:
    """Takes the dropped keys that are no axes out of the includes. An include with no other key goes too."""
    dropped = dropped - {*matrix, "include", "exclude"}
    known = set(matrix)
    kept = dict(includes)
    for address, entry in includes.items():
        if entry and isinstance(entry, dict):
            known.update(entry)
            kept[address] = {key: value for key, value in entry.items() if key not in dropped}
            if not kept[address]:
                del kept[address]
    for key in sorted(dropped - known):
        found.refuse(("drop",), unknown("matrix key", key, known))
    return kept


def _refuse_templates(parts: Entries, found: Expansion) -> None:
    for top, part in parts.items():
        for address, value in [(top, part), *walk(part, top)]:
            if "${{" in str(address[-1]) or (isinstance(value, str) and "${{" in value):
                found.refuse(address, "a matrix cannot use ${{ }}; write its values out, or override them with -c")


def _refuse_unknown_axes(excludes: Entries, found: Expansion) -> None:
    for address, entry in excludes.items():
        for key in entry:
            if not find_key(found.axes, key):
                found.refuse((*address, key), "exclude names an " + unknown("axis", key, found.axes))


def _refuse_too_many(entries: list[Values], found: Expansion) -> None:
    count = math.prod(map(len, found.axes.values()))
    compared = sum(1 for _, value in walk(entries) if not (value and isinstance(value, dict | list)))
    if count > MAX_CELLS:
        found.refuse(("matrix",), f"the matrix crosses to more than the limit of {MAX_CELLS:,} cells")
    elif count * (len(found.axes) + compared) > MAX_COMPARISONS:
        found.refuse(("matrix",), f"cells times the values to compare is over the limit of {MAX_COMPARISONS:,}")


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


def _crossed(found: Expansion, excludes: Entries) -> list[Values]:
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


def _mappings(entries: Entries, found: Expansion) -> Entries:
    kept = {}
    for address, entry in entries.items():
        if isinstance(entry, dict) and entry:
            kept[address] = entry
        else:
            found.refuse(address, f"each {address[-2]} must be a mapping with at least one key")
    return kept


def _axes(matrix: Values, found: Expansion) -> Values:
    axes: Values = {}
    for name, written in matrix.items():
        values = written if isinstance(written, list) else [written]
        # `excludes:` would pass for an axis of mappings, and multiply the cells that it was meant to remove.
        names_an_axis = any(isinstance(value, dict) and value.keys() & matrix.keys() for value in values)
        if names_an_axis and difflib.get_close_matches(name.lower(), ["include", "exclude"], cutoff=0.8):
            found.refuse(("matrix", name), unknown("key", name, ["include", "exclude"]))
        elif twin := find_key(axes, name):
            found.refuse(("matrix", name), f"{name!r} repeats the axis {twin!r}; case does not count")
        elif written in (None, []):
            found.refuse(("matrix", name), f"the axis {name!r} is empty; give it a value or remove it")
        axes[name] = values
    return axes
