"""Readies the merged YAML for validation: makes paths absolute, reads matrix files, and finds the templates."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightly.config import yamlfile
from nightly.config.project import STAND_IN
from nightly.config.template import Template
from nightly.config.yamlfile import Address, Node
from nightly.support import secrets
from nightly.support.errors import UsageError

Relocate = Callable[[Path], Path]

_PATHS = (
    "images.*.context",
    "images.*.contexts.*",
    "images.*.dockerfile",
    "images.*.checks.*.files",
    "images.*.benchmarks.*.files",
    "sources.*.patches",
    "sources.*.patches.file",
    "build.secrets.*.file",
)
_CHECKS = ("images.*.checks.*", "images.*.benchmarks.*")
# These are not plain text once they are read, so a template in one is read only after it is filled in.
DEFERRED_CHECK_KEYS = ("timeout", "required", "allow-skip", "retries", "rounds")
_DEFERRED = ("images.*.timeout", *(f"{check}.{key}" for check in _CHECKS for key in DEFERRED_CHECK_KEYS))
_TEMPLATES = (
    *_DEFERRED,
    *("vars.*", "variants.*.vars.*", "variants.*.cell", "caches.*.key", "sources.*.ref", "sources.*.version"),
    *(f"images.*.{key}" for key in ("context", "dockerfile", "target", "platforms", "tags", "moving-tags")),
    *(f"images.*.{key}.*" for key in ("args", "labels", "bases", "contexts")),
    *(f"{check}.{key}" for check in _CHECKS for key in ("run", "files", "lane", "env.*")),
)
_LEFT_TO_THE_MATRIX = ("variants.*.matrix", "variants.*.include", "variants.*.exclude")


def _fits(address: Address, *patterns: str) -> bool:
    """List indexes do not count, since one value may stand for a list of one."""
    keys = [step for step in address if isinstance(step, str)]
    return any(
        len(steps) == len(keys) and all(step in ("*", key) for step, key in zip(steps, keys, strict=True))
        for steps in (pattern.split(".") for pattern in patterns)
    )


def _beside(node: Node, text: str) -> Path:
    return Path(os.path.abspath(node.file.parent.resolve() / os.path.expanduser(text)))


@dataclass
class Preparation:
    """One pass over the configuration, and what it found on the way."""

    relocate: Relocate
    problems: list[str]
    templates: list[Template] = field(default_factory=list)
    deferred: dict[Address, str] = field(default_factory=dict)
    refusals: dict[str, Address] = field(default_factory=dict)  # the problems that are templates out of place
    complete: bool = True  # false if a value is missing that others may depend on
    _matrix_values: int = 0

    def prepare(self, node: Node, address: Address = ()) -> Node:
        """Gives a copy of the node that is ready to be validated."""
        if _fits(address, *_LEFT_TO_THE_MATRIX):
            return self._matrix(node) if address[-1] == "matrix" and isinstance(node.value, str) else node
        if isinstance(node.value, list):
            return replace(node, value=[self.prepare(item, (*address, i)) for i, item in enumerate(node.value)])
        if isinstance(node.value, dict):
            for key, child in node.value.items():
                if "${{" in key:
                    self._note_template(child, (*address, key), key, allowed=_fits(address, "images.*.bases"))
            entries = {key: self.prepare(child, (*address, key)) for key, child in node.value.items()}
            return replace(node, value=entries)
        return node if node.value is None else replace(node, value=self._text(node, address, node.value))

    def _text(self, node: Node, address: Address, text: str) -> str:
        if "${{" in text:
            self._note_template(node, address, text, allowed=_fits(address, *_TEMPLATES))
            if _fits(address, *_DEFERRED) and isinstance(address[-1], str):
                self.deferred[address] = text
                return STAND_IN
        if _fits(address, "images.*.contexts.*") and "://" in text:
            self.problems.append(f"{node.where}: `contexts` are folders; use `bases` for an image, `sources` for git")
        if _fits(address, *_PATHS):
            return str(self.relocate(_beside(node, text)))
        if _fits(address, "sources.*.git", "sources.*.index"):
            secrets.without_credentials(text)
        if _fits(address, "sources.*.git", "sign.key") and text and ":" not in text:
            return str(_beside(node, text))
        if _fits(address, "build.ssh") and "=" in text:
            name, _, paths = text.partition("=")
            return f"{name}={','.join(str(_beside(node, path)) for path in paths.split(','))}"
        return text

    def _note_template(self, node: Node, address: Address, text: str, allowed: bool) -> None:
        if allowed:
            self.templates.append(Template(address, text))
            return
        key = next(step for step in reversed(address) if isinstance(step, str))
        subject = "a key" if key == text else f"the `{key}` of a source" if address[0] == "sources" else f"`{key}`"
        self.problems.append(f"{node.where}: {subject} cannot use ${{{{ }}}}; write it out, or override it with -c")
        self.refusals[self.problems[-1]] = address
        self.complete = False

    def _matrix(self, named: Node) -> Node:
        """Reads a matrix file, to take the place of its name."""
        try:
            if "${{" in str(named.value):
                raise UsageError("it cannot use ${{ }}; name the file that holds it, or write it out")
            matrix = yamlfile.read(self.relocate(_beside(named, str(named.value))), self.problems)
        except UsageError as error:
            self.problems.append(f"{named.where}: in this matrix: {error}")
            self.complete, matrix = False, replace(named, value=None)
        self._matrix_values += matrix.size()
        if self._matrix_values > yamlfile.MAX_VALUES:
            raise UsageError(f"{named.where}: the matrices together pass the limit of {yamlfile.MAX_VALUES:,} values")
        return replace(matrix, value={}) if matrix.value is None else matrix
