"""Turns each variant's matrix into named cells."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nightly.config.matrix import MAX_CELLS, Expansion, Values, as_list, expand, find_key, leaves
from nightly.config.model import Variant
from nightly.config.project import Project
from nightly.config.template import Cell, TemplateError
from nightly.config.values import NAME
from nightly.config.yamlfile import Address, Mistake
from nightly.support.errors import unknown


def add_cells(project: Project) -> Iterator[Mistake]:
    """Fills in the project's cells, and yields the mistakes met on the way."""
    if not project.config.variants:
        project.cells.append(Cell("default", "default", {}))
    named: dict[str, Cell] = {}
    for name, variant in project.config.variants.items():
        here = ("variants", name)
        found = _expand(variant)
        yield from (Mistake((*here, *address), message) for address, message in found.errors)
        project.warnings += [project.locate((*here, *address), text) for address, text in found.warnings]
        if len(project.cells) + len(found.cells) > MAX_CELLS:
            yield Mistake(here, f"the variants together have more than the limit of {MAX_CELLS:,} cells")
            return
        clash_reported = False
        for values, cell_name in zip(found.cells, _default_names(name, found), strict=True):
            if variant.cell:
                try:
                    cell_name = project.names(None, Cell("", name, values)).render(variant.cell, (*here, "cell"))
                except TemplateError as error:
                    yield from error.mistakes
            cell = Cell(cell_name, name, values)
            if not NAME.fullmatch(cell_name):
                yield Mistake(
                    (*here, "cell"), f"{cell_name[:80]!r} cannot name a cell; use up to 200 of A-Z a-z 0-9 - _ ."
                )
            elif named.setdefault(cell_name, cell) != cell and not clash_reported:
                clash_reported = True
                yield Mistake((*here, "cell"), f"two cells are named {cell_name!r}; set `cell` to tell them apart")
            project.cells.append(cell)


def _expand(variant: Variant) -> Expansion:
    """Expands the matrix less `drop`, with the variant's `exclude` and `include`. Addresses start at the variant."""
    if variant.matrix is None and not variant.include and not variant.exclude:
        return Expansion(cells=[{}])
    written = variant.matrix or {}
    matrix = {key: value for key, value in written.items() if key not in variant.drop}
    inner_drop = set(variant.drop) - {*written, "include", "exclude"}
    included = {key for entry in as_list(written.get("include")) if isinstance(entry, dict) for key in entry}
    addresses: dict[Address, Address] = {}
    for key, added in (("exclude", variant.exclude), ("include", variant.include)):
        entries: dict[Address, Any] = {}
        for index, entry in enumerate(as_list(matrix.get(key))):
            if key == "include" and isinstance(entry, dict) and inner_drop & entry.keys():
                entry = {name: value for name, value in entry.items() if name not in inner_drop}
                if not entry:
                    continue
            entries["matrix", key, index] = entry
        entries |= {(key, index): entry for index, entry in enumerate(added)}
        addresses |= {(key, index): address for index, address in enumerate(entries)}
        matrix[key] = list(entries.values())

    def placed(mistakes: list[Mistake]) -> list[Mistake]:
        return [Mistake((*addresses.get(at[:2], ("matrix", *at[:2])), *at[2:]), text) for at, text in mistakes]

    found = expand(matrix)
    misspelt = [unknown("matrix key", key, {*written, *included}) for key in sorted(inner_drop - included)]
    errors = [Mistake(("drop",), message) for message in misspelt] + placed(found.errors)
    return replace(found, errors=errors, warnings=placed(found.warnings))


def _default_names(variant: str, found: Expansion) -> list[str]:
    def name(values: Values) -> str:
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", "-".join([variant, *leaves(values)]))

    def on_axes(cell: Values) -> Values:
        return {key: cell[key] for axis in found.axes if (key := find_key(cell, axis))}

    # Cells that includes made can agree on every axis; then their other values tell them apart.
    short = [name(on_axes(cell) or cell) for cell in found.cells]
    uses = Counter(short)
    return [text if uses[text] == 1 else name(cell) for text, cell in zip(short, found.cells, strict=True)]
