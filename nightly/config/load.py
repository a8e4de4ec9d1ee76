"""Finds, merges and validates the configuration files, and reports all their mistakes at once."""

import difflib
import os
import typing
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nightly.config import expression, template, validate, yamlfile
from nightly.config.cells import add_cells
from nightly.config.expression import function_of
from nightly.config.model import Config
from nightly.config.prepare import Preparation, Relocate
from nightly.config.project import Project
from nightly.config.template import Names, NeedsCell
from nightly.config.values import explain
from nightly.config.yamlfile import Address, Mistake, Node
from nightly.support.errors import UsageError, nearest, unknown


def _misspellings(project: Project) -> Iterator[Mistake]:
    """Yields each unknown function, misspelt name and secret in the project's templates."""
    for address, name, _ in template.variables(project.templates):
        if template.is_secret(project.config, name):
            yield Mistake(address, template.refusal(name))
    checker = _Checker(project)
    for address, text in project.templates:
        for found in (inner for part in expression.parse(text) for inner in expression.within(part)):
            try:
                if isinstance(found, expression.Call) and found.function[0].isalpha():
                    function_of(found)
                elif isinstance(found, expression.Name) and found.optional:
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

    def check(self, name: expression.Name, address: Address) -> None:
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

    def _check_matrix(self, name: expression.Name, address: Address) -> None:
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


DEFAULT_FILES = (Path("nightly.yml"), Path("configurations/nightly.yml"))


def find(given: Sequence[Path]) -> list[Path]:
    """Gives the configuration files to read: those given, else NIGHTLY_CONFIG's, else the default one."""
    if given:
        return list(given)
    if named := os.environ.get("NIGHTLY_CONFIG"):
        return [Path(part) for part in named.split(os.pathsep) if part]
    for path in DEFAULT_FILES:
        if path.exists():
            return [path]
    raise UsageError("no nightly.yml or configurations/nightly.yml here; name a file with -c, or run `nightly init`")


def load(files: Sequence[Path], relocate: Relocate = lambda path: path) -> Project:
    """Reads the files as one project. `relocate` redirects each path, to load the project from another revision."""
    problems: list[str] = []
    found = Preparation(relocate, problems)
    root = found.prepare(_merge(files, relocate, problems))
    if (config := _validate(root, problems, found.refusals)) and found.complete:
        project = Project(config, root, found.templates, found.deferred)
        mistakes = [*validate.links(config), *add_cells(project)]
        mistakes += [*_misspellings(project), *validate.templates(project)]
        # One mistake in a template shows in every cell, and a few examples are enough.
        shown: Counter[Address] = Counter()
        for address, message in dict.fromkeys(mistakes):
            shown[address] += 1
            if shown[address] <= 3:
                problems.append(project.locate(address, message))
        if not problems:
            project.warnings = list(dict.fromkeys(project.warnings))  # an anchor repeats its line's warning
            return project
    raise UsageError("\n".join(dict.fromkeys(problems)))


def _merge(files: Sequence[Path], relocate: Relocate, problems: list[str]) -> Node:
    root = None
    readable = True
    for path in files:
        try:
            node = yamlfile.read(relocate(path), problems)
            if node.value is None and len(files) > 1:
                continue
            if not isinstance(node.value, dict):
                raise UsageError(f"{node.where}: expected a mapping with keys such as sources, variants and images")
            kept = {key: child for key, child in node.value.items() if not key.startswith("x-")}
            if root is None and "variants" in kept:
                _keep_blanks(kept["variants"])
            if root is None and "sign" in kept and kept["sign"].value is None:
                kept["sign"] = replace(kept["sign"], value={})
            root = yamlfile.overlay(root, replace(node, value=kept))
        except UsageError as error:
            problems.append(str(error))
            readable = False
    if not (root and readable):
        raise UsageError("\n".join(problems or [f"{files[0]}:1: the configuration is empty"]))
    return root


def _keep_blanks(variants: Node) -> None:
    """The first file has nothing to remove, so there a blank variant or axis is empty, and must not vanish."""
    named = variants.value if isinstance(variants.value, dict) else {}
    for name, variant in named.items():
        if variant.value is None:
            named[name] = replace(variant, value={})
        elif isinstance(variant.value, dict) and (matrix := variant.value.get("matrix")):
            axes = matrix.value if isinstance(matrix.value, dict) else {}
            axes.update({key: replace(axis, value=[]) for key, axis in axes.items() if axis.value is None})


def _validate(root: Node, problems: list[str], refusals: Mapping[str, Address]) -> Config | None:
    """Reports each wrong key or value, then mends or drops it, so that the later checks can still run."""
    while True:
        try:
            return Config.model_validate(root.plain())
        except ValidationError as failure:
            errors = failure.errors()
        misspelt = [error for error in errors if error["type"] == "extra_forbidden"]
        repaired = False
        for error in misspelt or errors:
            address = tuple(step for step in error["loc"] if step != "[key]")
            key, holder, where = str(address[-1]), root.at(address[:-1]).value, root.at(address).where
            name = ".".join(map(str, address))
            if misspelt and isinstance(holder, dict) and key in holder:
                known = _keys_at(address[:-1])
                # The key that was meant may well take a template.
                problems[:] = [said for said in problems if refusals.get(said, ())[: len(address)] != address]
                problems.append(f"{where}: {unknown('key', key, known)}")
                node = holder.pop(key)
                if meant := nearest(key, known):
                    holder.setdefault(meant, node)
                repaired = True
            elif error["type"] == "missing":
                problems.append(f"{where}: {name} is required")
            else:
                if not (isinstance(error["input"], str) and "${{" in error["input"] and problems):  # said already
                    problems.append(f"{where}: {name}: {explain(error)}")
                if isinstance(holder, dict) and key in holder and _keys_at(address[:-1]).get(key):
                    del holder[key]
                    repaired = True
        if not repaired:
            return None


def _keys_at(address: Address) -> dict[str, bool]:
    """The keys of the section at that address, and for each whether nothing else depends on it."""
    kind: Any = Config
    for step in address:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            field = kind.model_fields.get(str(step).replace("-", "_"))
            kind = field.annotation if field else None
            if type(None) in typing.get_args(kind):
                kind = typing.get_args(kind)[0]
        else:
            kind = next((arg for arg in reversed(typing.get_args(kind)) if arg is not ...), None)
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return {}
    depended_on = {"git", "pypi", "matrix", "vars", "sources", "variants", "images", "checks", "lanes"}
    return {
        name.replace("_", "-"): not field.is_required() and name not in depended_on
        for name, field in kind.model_fields.items()
    }
