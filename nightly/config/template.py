"""Fills in `${{ }}`: says what each name stands for. What a name gives is not read again as a template."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nightly.config import expression
from nightly.config.expression import MAX_LENGTH, TOO_LONG, Value, as_text, evaluate
from nightly.config.lock import Lock
from nightly.config.matrix import Values, find_key
from nightly.config.model import Config, Source
from nightly.config.yamlfile import MAX_DEPTH, Address, Mistake
from nightly.support import secrets
from nightly.support.errors import unknown

_SOURCE_PARTS = ("commit", "short", "version")
_WORKFLOW_ONLY = ("github", "inputs", "needs", "steps", "runner", "job", "strategy")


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


class Template(NamedTuple):
    """A text that may hold `${{ }}`, and where the configuration has it."""

    address: Address
    text: str


class SourceRead(NamedTuple):
    """A use of `sources.SOURCE.PART` by a template."""

    source: str
    part: str


@dataclass
class Names:
    """What templates can see. Without a lock or a cell, their names are not available."""

    sources: Mapping[str, Source]
    vars: Mapping[str, Template]
    lock: Lock | None = None
    cell: Cell | None = None
    sources_read: set[SourceRead] = field(default_factory=set)  # by all that was rendered so far
    _values: dict[str, str] = field(default_factory=dict)
    _read_by_var: dict[str, set[SourceRead]] = field(default_factory=dict)
    _broken: dict[str, TemplateError] = field(default_factory=dict)
    _open: list[str] = field(default_factory=list)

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

    def read_by(self, texts: Iterable[str]) -> set[SourceRead]:
        """Gives what these templates read of the sources, directly or through vars."""
        earlier, self.sources_read = self.sources_read, set()
        try:
            for text in texts:
                self.render(text, ())
            return set(self.sources_read)
        finally:
            self.sources_read |= earlier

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
            earlier, self.sources_read = self.sources_read, set()
            try:
                self._values[name] = self.render(text, address)
            except TemplateError as error:
                self._broken[name] = error
                raise
            finally:
                self._open.pop()
                self._read_by_var[name], self.sources_read = self.sources_read, earlier
        self.sources_read |= self._read_by_var[name]
        return self._values[name]

    def _text_of(self, part: expression.Expression | expression.Invalid) -> str:
        if isinstance(part, expression.Invalid):
            raise ValueError(part.message)
        value = evaluate(part, self.look_up)
        if isinstance(part, expression.Name) and isinstance(value, dict | list):
            raise ValueError(f"{part} holds several values; name one of them")
        return as_text(value)

    def look_up(self, name: expression.Name) -> Value:
        """Gives a name's value. An optional matrix key or var that this cell lacks is null."""
        root, rest = name.steps[0], ".".join(name.steps[1:])
        if root == "vars" and rest:
            if name.optional and rest not in self.vars:
                self._need_cell()
                return None
            return self.var(rest)
        if root == "matrix":
            return _in_matrix(self._need_cell(), name)
        if str(name) == "variant":
            return self._need_cell().variant
        if str(name) == "cell":
            if not self._need_cell().name:
                raise ValueError("a cell's name cannot use `cell`")
            return self._need_cell().name
        if str(name) == "date" or root == "sources" or (root == "env" and rest):
            if not self.lock:
                raise ValueError(f"a cell keeps its name from night to night, so it cannot use {str(name)!r}")
            if root == "env" and rest not in self.lock.env:
                raise Unresolved(f"the lock has no value for env.{rest}; use it in the configuration and resolve again")
            if root == "sources":
                return self._of_source(rest, self.lock)
            return self.lock.env[rest] if root == "env" else self.lock.date
        if root == "secrets":
            raise ValueError("a template's value is stored and published; pass a secret through `build.secrets`")
        if root in _WORKFLOW_ONLY:
            raise ValueError(f"only a workflow knows {name}; put it in an environment variable and use env.NAME")
        axes = self.cell.matrix if self.cell else {}
        known = ["date", "cell", "variant", *(f"vars.{v}" for v in self.vars), *(f"matrix.{key}" for key in axes)]
        raise ValueError(unknown("name", str(name), known + self._source_names()))

    def _need_cell(self) -> Cell:
        if not self.cell:
            raise NeedsCell
        return self.cell

    def _source_names(self) -> list[str]:
        return [f"sources.{name}.{part}" for name in self.sources for part in _SOURCE_PARTS]

    def _of_source(self, path: str, lock: Lock) -> str:
        name, _, part = path.rpartition(".")
        if name not in self.sources or part not in _SOURCE_PARTS:
            raise ValueError(unknown("name", f"sources.{path}", self._source_names()))
        if part == "version" and self.sources[name].git and not self.sources[name].version_file:
            raise ValueError(f"the source {name!r} has no version; give it a version-file")
        self.sources_read.add(SourceRead(name, part))
        value: str | None = getattr(lock.sources.get(name), part, None)
        if value is None:
            raise Unresolved(lock.errors.get(name, f"the lock has no {part} of {name}; resolve again"))
        return value


def matrix_value(matrix: Values, path: str) -> Any:
    """Gives the value at a path such as `image.cuda` or `archs[0]`, or raises KeyError."""
    return _follow(matrix, re.sub(r"\[(\d+)\]", r".\1", path).split("."))


def _follow(value: Any, steps: Sequence[str]) -> Any:
    """A KeyError carries the part of the path that was found, and the keys below it."""
    walked = ""
    for step in steps:
        entries = {str(i): item for i, item in enumerate(value)} if isinstance(value, list) else value
        key = find_key(entries, step) if isinstance(entries, dict) else None
        if key is None:
            raise KeyError(walked, list(entries) if isinstance(entries, dict) else [])
        value, walked = entries[key], f"{walked}{key}."
    return value


def _in_matrix(cell: Cell, name: expression.Name) -> Value:
    try:
        return _follow(cell.matrix, name.steps[1:])
    except KeyError as error:
        if name.optional:
            return None
        walked, keys = error.args
        message = unknown("name", str(name), (f"matrix.{walked}{key}" for key in keys))
        raise ValueError(f"in variant {cell.variant!r}, {message}") from None


_SECRET_NAME = re.compile(
    r"(?:^|_)(?:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?:ACCESS|API|PRIVATE)_?KEY)(?:_|$)",
    re.IGNORECASE,
)


class Variable(NamedTuple):
    """One use of an environment variable. It is optional where the expression tests it or has a fallback."""

    address: Address
    name: str
    optional: bool


def variables(templates: Iterable[Template]) -> Iterator[Variable]:
    """Yields each use of `env.NAME` in these templates."""
    for address, text in templates:
        for part in expression.parse(text):
            for found in expression.within(part):
                if isinstance(found, expression.Name) and found.steps[0] == "env" and found.steps[1:]:
                    yield Variable(address, ".".join(found.steps[1:]), found.optional)


def is_secret(config: Config, name: str) -> bool:
    """Says whether the configuration uses a variable as a secret, or its name marks it as one."""
    key = config.sign.key if config.sign else None
    return (
        any(secret.env == name for secret in config.build.secrets.values())
        or any(webhook.url_env == name for webhook in config.notify)
        or key == f"env://{name}"
        or bool(_SECRET_NAME.search(name))
    )


def holds_secret(config: Config, value: str) -> bool:
    """Says whether a value has a URL's password in it, or the value of a variable that is a secret."""
    others = (text for name, text in os.environ.items() if is_secret(config, name))
    # A short one, such as `true`, turns up in other values by chance.
    return secrets.redact(value) != value or any(len(text) >= 8 and text in value for text in others)


def refusal(name: str) -> str:
    """Words why a template may not read this variable."""
    return f"env.{name} is a secret, and its value would be stored in the lock; pass it through `build.secrets`"
