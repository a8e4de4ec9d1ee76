"""`${{ name }}`: a lookup, never code. What a lookup gives is not read again as a template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nightly.config.lock import Lock
from nightly.config.matrix import Values, find_key
from nightly.config.source import Source
from nightly.config.yamlfile import MAX_DEPTH, Address, Mistake
from nightly.support.errors import unknown

MAX_LENGTH = 1 << 16
_LOOKUP = re.compile(r"\$\{\{(.*?)(\}\}|\Z)", re.DOTALL)


class TemplateError(Exception):
    """A template cannot be filled in. It carries every mistake that was found."""

    def __init__(self, mistakes: list[Mistake]) -> None:
        super().__init__(mistakes[0].message)
        self.mistakes = mistakes


class NeedsCell(Exception):
    """The text differs from cell to cell, and there is no cell here."""


class Unresolved(Exception):
    """The lock lacks an input."""


@dataclass(frozen=True)
class Cell:
    """One combination of a variant's matrix values. Each cell makes its own images."""

    name: str
    variant: str
    matrix: Values


@dataclass
class Names:
    """What templates can see. Without a lock or a cell, their names are not available."""

    sources: Mapping[str, Source]
    vars: Mapping[str, tuple[Address, str]]
    lock: Lock | None = None
    cell: Cell | None = None
    _values: dict[str, str] = field(default_factory=dict)
    _broken: dict[str, TemplateError] = field(default_factory=dict)
    _open: list[str] = field(default_factory=list)

    def render(self, text: str, address: Address) -> str:
        """Fills in a text's templates. A mistake is reported at `address`."""
        if "${{" not in text:
            return text
        mistakes: list[Mistake] = []
        length = len(text)

        def replace(found: re.Match[str]) -> str:
            nonlocal length
            try:
                if not found[2]:
                    raise ValueError("a ${{ is never closed; add }}")
                value = self._look_up(found[1].strip())
                if (length := length + len(value)) > MAX_LENGTH:
                    raise ValueError(f"expands past the limit of {MAX_LENGTH:,} characters")
                return value
            except ValueError as error:
                mistakes.append(Mistake(address, str(error)))
            except TemplateError as error:
                mistakes.extend(error.mistakes)
            return ""

        rendered = _LOOKUP.sub(replace, text)
        if mistakes:
            raise TemplateError(list(dict.fromkeys(mistakes)))
        return rendered

    def var(self, name: str) -> str:
        """Gives a var's value, with its own templates filled in."""
        if name in self._broken:
            raise TemplateError(self._broken[name].mistakes)
        if name not in self._values:
            if name not in self.vars:
                raise ValueError(unknown("name", f"vars.{name}", (f"vars.{known}" for known in self.vars)))
            if name in self._open:
                raise ValueError("vars form a cycle: " + " -> ".join([*self._open[self._open.index(name) :], name]))
            if len(self._open) >= MAX_DEPTH:
                raise ValueError(f"vars use one another deeper than the limit of {MAX_DEPTH} levels")
            address, text = self.vars[name]
            self._open.append(name)
            try:
                self._values[name] = self.render(text, address)
            except TemplateError as error:
                self._broken[name] = error
                raise
            finally:
                self._open.pop()
        return self._values[name]

    def _look_up(self, name: str) -> str:
        root, _, rest = name.partition(".")
        if root == "vars" and rest:
            return self.var(rest)
        if name in ("cell", "variant") or (root == "matrix" and rest):
            if not self.cell:
                raise NeedsCell
            if name == "cell" and not self.cell.name:
                raise ValueError("a cell's name cannot use `cell`")
            return _in_matrix(self.cell, rest) if rest else self.cell.name if name == "cell" else self.cell.variant
        if name == "date" or root == "sources":
            if not self.lock:
                raise ValueError(f"a cell keeps its name from night to night, so it cannot use {name!r}")
            return self.lock.date if name == "date" else self._of_source(rest, self.lock)
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name[:80]!r} is not a name; ${{{{ }}}} only looks a value up")
        axes = self.cell.matrix if self.cell else {}
        known = ["date", "cell", "variant", *(f"vars.{v}" for v in self.vars), *(f"matrix.{key}" for key in axes)]
        raise ValueError(unknown("name", name, known + self._source_names()))

    def _source_names(self) -> list[str]:
        return [f"sources.{name}.{part}" for name in self.sources for part in ("commit", "short", "version")]

    def _of_source(self, path: str, lock: Lock) -> str:
        name, _, part = path.rpartition(".")
        if name not in self.sources or part not in ("commit", "short", "version"):
            raise ValueError(unknown("name", f"sources.{path}", self._source_names()))
        if part == "version" and self.sources[name].git and not self.sources[name].version_file:
            raise ValueError(f"the source {name!r} has no version; give it a version-file")
        value: str | None = getattr(lock.sources.get(name), part, None)
        if value is None:
            raise Unresolved(lock.errors.get(name, f"the lock has no {part} of {name}; resolve again"))
        return value


def matrix_value(matrix: Values, path: str) -> Any:
    """Follows a dotted path. A KeyError carries the part that was found and the keys below it."""
    value: Any = matrix
    walked = ""
    for step in re.sub(r"\[(\d+)\]", r".\1", path).split("."):
        entries = {str(i): item for i, item in enumerate(value)} if isinstance(value, list) else value
        key = find_key(entries, step) if isinstance(entries, dict) else None
        if key is None:
            raise KeyError(walked, list(entries) if isinstance(entries, dict) else [])
        value, walked = entries[key], f"{walked}{key}."
    return value


def _in_matrix(cell: Cell, path: str) -> str:
    try:
        value = matrix_value(cell.matrix, path)
    except KeyError as error:
        walked, keys = error.args
        message = unknown("name", f"matrix.{path}", (f"matrix.{walked}{key}" for key in keys))
        raise ValueError(f"in variant {cell.variant!r}, {message}") from None
    if isinstance(value, dict | list):
        raise ValueError(f"matrix.{path} holds several values; name one of them")
    return value or ""
