"""Fills in `${{ }}`: says what each name stands for. What a name gives is not read again as a template."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Any, NamedTuple

from nightly.config import expression
from nightly.config.expression import MAX_LENGTH, TOO_LONG, Value, as_text, evaluate
from nightly.config.lock import Lock
from nightly.config.matrix import Values, find_key
from nightly.config.model import Config, Source
from nightly.config.yamlfile import MAX_DEPTH, Address, Mistake
from nightly.support import secrets
from nightly.support.errors import unknown

SHORTEST_SECRET = 8  # a shorter value, such as `true`, turns up elsewhere by chance
_SOURCE_PARTS = ("commit", "short", "version")
_WORKFLOW_ONLY = ("github", "inputs", "needs", "steps", "runner", "job", "strategy")
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?:ACCESS|API|PRIVATE)_?KEY)(?:_|$)",
    re.IGNORECASE,
)


class TemplateError(Exception):
    """A template cannot be filled in. It carries every mistake that was found."""

    def __init__(self, mistakes: list[Mistake]) -> None:
        super().__init__(mistakes[0].message)
        self.mistakes = mistakes


@contextlib.contextmanager
def collecting(mistakes: list[Mistake]) -> Iterator[None]:
    """Adds the mistakes of a TemplateError in the block to a list, and goes on."""
    try:
        yield
    except TemplateError as error:
        mistakes += error.mistakes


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


class Template(NamedTuple):
    """A text that may hold `${{ }}`, and where the configuration has it."""

    address: Address
    text: str


class Names:
    """What templates can see. Without a lock or a cell, their names are not available."""

    def __init__(
        self, sources: Mapping[str, Source], vars: Mapping[str, Template], lock: Lock | None, cell: Cell | None
    ) -> None:
        self.sources, self.vars, self.lock, self.cell = sources, vars, lock, cell
        self.sources_read: set[tuple[str, str]] = set()  # NAME and PART of each `sources.NAME.PART` read so far
        # Each var is filled in once, even a broken one, or vars that repeat one another would take exponential time.
        self._filled: dict[str, str | TemplateError] = {}
        self._filling: list[str] = []

    def render(self, text: str, address: Address) -> str:
        """Fills in a text's templates. A mistake is reported at `address`."""
        if "${{" not in text:
            return text
        mistakes: list[Mistake] = []
        rendered = ""
        for part in expression.parse(text):
            try:
                piece = self._text_of(part)
                if len(rendered) + len(piece) > MAX_LENGTH:
                    raise ValueError(TOO_LONG)
                rendered += piece
            except ValueError as error:
                mistakes.append(Mistake(address, str(error)))
            except RecursionError:
                mistakes.append(Mistake(address, "the expression is nested too deeply"))
            except TemplateError as error:
                mistakes += error.mistakes
        if mistakes:
            raise TemplateError(list(dict.fromkeys(mistakes)))
        return rendered

    def read_by(self, texts: Iterable[str]) -> set[tuple[str, str]]:
        """Gives what these templates read of the sources, directly or through vars."""
        fresh = Names(self.sources, self.vars, self.lock, self.cell)
        for text in texts:
            fresh.render(text, ())
        return fresh.sources_read

    def var(self, name: str) -> str:
        """Gives a var's value, with its own templates filled in."""
        if name not in self.vars:
            raise ValueError(unknown("name", f"vars.{name}", (f"vars.{known}" for known in self.vars)))
        if name in self._filling:
            cycle = [*self._filling[self._filling.index(name) :], name]
            raise ValueError("vars form a cycle: " + " -> ".join(cycle))
        if name not in self._filled:
            if len(self._filling) >= MAX_DEPTH:
                raise ValueError(f"vars use one another deeper than the limit of {MAX_DEPTH} levels")
            self._filling.append(name)
            try:
                self._filled[name] = self.render(self.vars[name].text, self.vars[name].address)
            except TemplateError as error:
                self._filled[name] = error
            finally:
                self._filling.pop()
        value = self._filled[name]
        if isinstance(value, TemplateError):
            raise TemplateError(value.mistakes)
        return value

    def _text_of(self, part: expression.Expression | expression.Invalid) -> str:
        if isinstance(part, expression.Invalid):
            raise ValueError(part.message)
        value = evaluate(part, self.look_up)
        if isinstance(part, expression.Name) and isinstance(value, dict | list):
            raise ValueError(f"{part} holds several values; name one of them")
        return as_text(value)

    def look_up(self, name: expression.Name) -> Value:
        """Gives a name's value. An optional matrix key or var that this cell lacks is null."""
        rest = ".".join(name.steps[1:])
        match name.steps:
            case ["vars", _, *_]:
                return self._var_or_null(rest) if name.optional else self.var(rest)
            case ["matrix", *_]:
                return _in_matrix(self._need_cell(), name)
            case ["variant"]:
                return self._need_cell().variant
            case ["cell"]:
                if not self._need_cell().name:
                    raise ValueError("a cell's name cannot use `cell`")
                return self._need_cell().name
            case [expression.NIGHTS_TIME]:
                return self._need_lock("strftime()").time.astimezone(UTC)
            case ["date"]:
                return self._need_lock("'date'").date
            case ["sources", *_]:
                return self._of_source(rest, self._need_lock(repr(str(name))))
            case ["env", _, *_]:
                return _in_env(self._need_lock(repr(str(name))), rest)
        raise ValueError(self._why_unknown(name))

    def _var_or_null(self, name: str) -> str | None:
        if name in self.vars:
            return self.var(name)
        self._need_cell()  # another cell's variant may have it
        return None

    def _why_unknown(self, name: expression.Name) -> str:
        if name.steps[0] == "secrets":
            return "a template's value is stored and published; pass a secret through `build.secrets`"
        if name.steps[0] in _WORKFLOW_ONLY:
            return f"only a workflow knows {name}; put it in an environment variable and use env.NAME"
        axes = self.cell.matrix if self.cell else {}
        known = ["date", "cell", "variant", *(f"vars.{v}" for v in self.vars), *(f"matrix.{key}" for key in axes)]
        return unknown("name", str(name), known + self._source_names())

    def _need_cell(self) -> Cell:
        if not self.cell:
            raise NeedsCell
        return self.cell

    def _need_lock(self, what: str) -> Lock:
        if not self.lock:
            raise ValueError(f"a cell keeps its name from night to night, so it cannot use {what}")
        return self.lock

    def _source_names(self) -> list[str]:
        return [f"sources.{name}.{part}" for name in self.sources for part in _SOURCE_PARTS]

    def _of_source(self, path: str, lock: Lock) -> str:
        name, _, part = path.rpartition(".")
        if name not in self.sources or part not in _SOURCE_PARTS:
            raise ValueError(unknown("name", f"sources.{path}", self._source_names()))
        if part == "version" and self.sources[name].git and not self.sources[name].version_file:
            raise ValueError(f"the source {name!r} has no version; give it a version-file")
        self.sources_read.add((name, part))
        value: str | None = getattr(lock.sources.get(name), part, None)
        if value is None:
            raise Unresolved(lock.errors.get(name, f"the lock has no {part} of {name}; resolve again"))
        return value


def matrix_value(value: Any, steps: Sequence[str]) -> Any:
    """Follows keys and indexes into a matrix. A KeyError carries the path that was found, and the keys below it."""
    walked = ""
    for step in steps:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        entries = value if isinstance(value, dict) else {}
        key = find_key(entries, step)
        if key is None:
            raise KeyError(walked, list(entries))
        value, walked = entries[key], f"{walked}{key}."
    return value


def _in_env(lock: Lock, name: str) -> str:
    if name not in lock.env:
        raise Unresolved(f"the lock has no value for env.{name}; use it in the configuration and resolve again")
    return lock.env[name]


def _in_matrix(cell: Cell, name: expression.Name) -> Value:
    try:
        return matrix_value(cell.matrix, name.steps[1:])
    except KeyError as error:
        if name.optional:
            return None
        walked, keys = error.args
        message = unknown("name", str(name), (f"matrix.{walked}{key}" for key in keys))
        raise ValueError(f"in variant {cell.variant!r}, {message}") from None


def variables(templates: Iterable[Template], root: str = "env") -> Iterator[tuple[Address, str, bool]]:
    """Yields each use of `ROOT.NAME`: its address, the NAME, and whether it is tested or has a fallback."""
    for address, text in templates:
        for found in expression.every_part(text):
            if isinstance(found, expression.Name) and found.steps[0] == root and found.steps[1:]:
                yield address, ".".join(found.steps[1:]), found.optional


def is_secret(config: Config, name: str) -> bool:
    """Says whether the configuration uses a variable as a secret, or its name marks it as one."""
    return name in config.secret_variables or bool(_SECRET_NAME.search(name))


def holds_secret(config: Config, value: str) -> bool:
    """Says whether a value has a URL's password in it, or the value of a variable that is a secret."""
    others = (text for name, text in os.environ.items() if is_secret(config, name))
    return secrets.redact(value) != value or any(len(text) >= SHORTEST_SECRET and text in value for text in others)


def secret_refusal(name: str) -> str:
    """Words why a template may not read this variable."""
    return f"env.{name} is a secret, and its value would be stored in the lock; pass it through `build.secrets`"
