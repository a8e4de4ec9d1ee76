"""Reads the configuration's files, each after those that it extends, and lays each over those before it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nightly.config import shipped, yamlfile
from nightly.config.model import Config
from nightly.config.yamlfile import Node
from nightly.support.errors import UsageError, nearest, unknown


def beside(node: Node, text: str) -> Path:
    """A path as the file that has this node means it."""
    return Path(os.path.abspath(node.file.parent.resolve() / os.path.expanduser(text)))


class Merger:
    """Merges files. Mistakes that leave a file readable go to `problems`."""

    def __init__(self, relocate: Callable[[Path], Path], problems: list[str]) -> None:
        self.files: list[Path] = []  # absolute, in the order in which they were laid
        self._relocate, self._problems = relocate, problems
        self._root: Node | None = None
        self._extending: list[Path] = []  # the files that wait for those that they extend
        self._is_complete = True

    def merge(self, given: Sequence[Path]) -> Node:
        """Gives the files as one mapping, or raises with all their problems."""
        for index, path in enumerate(given):
            self._add(path, is_first=index == 0)
        if not (self._root and self._is_complete):
            empty = f"{given[0]}:1: the configuration is empty; expected a mapping with keys such as extends and images"
            raise UsageError("\n".join(self._problems or [empty]))
        return self._root

    def _add(self, path: Path, *, is_first: bool = False) -> None:
        node = self._read(path)
        if not node:
            return
        top = {key: child for key, child in node.entries.items() if not key.startswith("x-")}
        extends = self._take_extends(top)
        self._extending.append(_absolute(node.file))
        if extends:
            self._add_extended(extends)
        self.files.append(self._extending.pop())
        under = self._root or replace(node, value={})
        if extends or self._extending:
            self._refuse_blanks(top, under)
        if is_first or not self._root:
            _keep_blanks(top, under)
        self._root = yamlfile.overlay(self._root, replace(node, value=top))

    def _read(self, path: Path) -> Node | None:
        """Gives a file's mapping, or None if it is empty or has none."""
        try:
            node = yamlfile.read(self._relocate(path), self._problems)
        except UsageError as error:
            self._fail(str(error))
            return None
        if isinstance(node.value, dict):
            return node
        if node.value is not None:
            self._fail(f"{node.where}: expected a mapping with keys such as sources, variants and images")
        return None

    def _take_extends(self, top: dict[str, Node]) -> Node | None:
        """A misspelt `extends` is followed too, or all that the recipe has would be reported as missing."""
        if "extends" in top:
            return top.pop("extends")
        for key in top:
            if nearest(key, Config.written_keys()) == "extends":
                self._problems.append(f"{top[key].where}: {unknown('key', key, Config.written_keys())}")
                return top.pop(key)
        return None

    def _refuse_blanks(self, entries: dict[str, Node], under: Node) -> None:
        """With its only entry commented out, `checks:` would remove all of a recipe's checks."""
        for key in [key for key in entries if key in under.entries]:
            self._refuse_blanks(entries[key].entries, under.entries[key])
            if entries[key].is_blank:
                mend = (
                    f"delete the line to keep what {under.entries[key].file.name} has there, or write null to remove it"
                )
                self._problems.append(f"{entries.pop(key).where}: `{key}` is blank; {mend}")

    def _add_extended(self, extends: Node) -> None:
        for entry in extends.value if isinstance(extends.value, list) else [extends]:
            if entry.value is None and entry is not extends:
                continue
            try:
                path = self._find(entry)
            except ValueError as error:
                self._fail(f"{entry.where}: extends: {error}")
                continue
            # Laid a second time, a recipe would undo what the files in between have changed.
            if path not in self.files:
                self._add(path)

    def _find(self, entry: Node) -> Path:
        name = entry.value
        if not isinstance(name, str):
            raise ValueError("expected a recipe's name or a path, or a list of those")
        if "${{" in name:
            raise ValueError("it cannot use ${{ }}; write it out")
        is_path = "/" in name or "." in name
        path = _absolute(self._relocate(beside(entry, name) if is_path else shipped.recipe(name)))
        if not os.path.isfile(path):
            raise ValueError(_why_absent(name, path, is_path=is_path))
        if path in self._extending:
            cycle = [*self._extending[self._extending.index(path) :], path]
            raise ValueError(f"files form a cycle: {' -> '.join(file.name for file in cycle)}; remove one link")
        return path

    def _fail(self, problem: str) -> None:
        self._problems.append(problem)
        self._is_complete = False


def _absolute(path: Path) -> Path:
    """A file that is a link keeps its place, from which its own paths start."""
    return path.parent.resolve() / path.name


def _why_absent(name: str, path: Path, *, is_path: bool) -> str:
    if "," in name or " " in name:
        return f"there is no {name!r}; write several as a list, such as [wheels, no-gpu]"
    if not is_path:
        return unknown("recipe", name, shipped.recipe_names()) + f" (a file of your own is written like ./{name}.yml)"
    hint = f"; for the shipped recipe, write {path.stem}" if path.stem in shipped.recipe_names() else ""
    return f"there is no file {path}{hint}"


def _keep_blanks(top: dict[str, Node], under: Node) -> None:
    """In a project's own file, a blank `sign`, variant or axis with nothing to remove is empty, and must not vanish."""
    if "sign" in top and top["sign"].value is None and "sign" not in under.entries:
        top["sign"] = replace(top["sign"], value={})
    variants, inherited = _entries(top, "variants"), _entries(under.entries, "variants")
    for name, variant in variants.items():
        if variant.value is None and name not in inherited:
            variants[name] = replace(variant, value={})
        axes = _entries(variant.entries, "matrix")
        for key in axes.keys() - _entries(_entries(inherited, name), "matrix").keys():
            if axes[key].value is None:
                axes[key] = replace(axes[key], value=[])


def _entries(mapping: dict[str, Node], key: str) -> dict[str, Node]:
    return mapping[key].entries if key in mapping else {}
