"""Finds the mistakes in templates that filling in each cell would not meet: those in a branch that is not taken."""

import difflib
from collections.abc import Iterator
from typing import Any

from nightly.config import environment, syntax
from nightly.config.evaluate import function_of
from nightly.config.project import Project
from nightly.config.template import Names, NeedsCell
from nightly.config.yamlfile import Address, Mistake
from nightly.support.errors import unknown


def mistakes(project: Project) -> Iterator[Mistake]:
    """Yields each unknown function, misspelt name and secret in the project's templates."""
    for address, name, _ in environment.variables(project.templates):
        if environment.is_secret(project.config, name):
            yield Mistake(address, environment.refusal(name))
    checker = _Checker(project)
    for address, text in project.templates:
        for found in (inner for part in syntax.parse(text) for inner in syntax.within(part)):
            try:
                if isinstance(found, syntax.Call) and found.function[0].isalpha():
                    function_of(found)
                elif isinstance(found, syntax.Name) and found.optional:
                    checker.check(found, address)
            except ValueError as error:
                yield Mistake(address, str(error))


class _Checker:
    """Knows every name that some cell has."""

    def __init__(self, project: Project) -> None:
        variants = project.config.variants.values()
        self._project = project
        self._keys = set(_keys([[variant.matrix, list(variant.include)] for variant in variants]))
        self._vars = {*project.config.vars, *(name for variant in variants for name in variant.vars)}
        self._others = Names(project.config.sources, {}, project.stand_in_lock())

    def check(self, name: syntax.Name, address: Address) -> None:
        if name.steps[0] == "matrix":
            self._check_matrix(name, address)
        elif name.steps[0] == "vars" and name.steps[1:]:
            if str(name).removeprefix("vars.") not in self._vars:
                raise ValueError(unknown("name", str(name), (f"vars.{known}" for known in self._vars)))
        else:
            try:
                self._others.look_up(name)
            except NeedsCell:
                return

    def _check_matrix(self, name: syntax.Name, address: Address) -> None:
        """A fallback may stand in for a key that the matrix files have yet to gain, so only a near miss is an error."""
        for step in name.steps[1:]:
            if step.isdigit() or step.lower() in self._keys:
                continue
            if close := difflib.get_close_matches(step.lower(), self._keys, n=1, cutoff=0.75):
                raise ValueError(f"unknown name {str(name)!r}; did you mean {str(name).replace(step, close[0])!r}?")
            self._project.warnings.append(self._project.locate(address, f"no cell has {name}, so it is always empty"))
            return


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key.lower() for key in value)
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _keys(part)
