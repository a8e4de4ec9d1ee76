"""Finds, merges and validates the configuration files, and reports all their mistakes at once."""

import os
import typing
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from nightly.config import validate, yamlfile
from nightly.config.merge import Merger, beside
from nightly.config.model import Config
from nightly.config.project import STAND_IN, Project
from nightly.config.template import Template
from nightly.config.values import explain
from nightly.config.yamlfile import Address, Node
from nightly.support import secrets
from nightly.support.errors import UsageError, nearest, unknown

DEFAULT_FILES = (Path("nightly.yml"), Path("configurations/nightly.yml"))

_CHECKS = ("images.*.checks.*", "images.*.benchmarks.*")
_PATHS = (
    *("images.*.context", "images.*.contexts.*", "images.*.dockerfile"),
    *(f"{check}.files" for check in _CHECKS),
    *("sources.*.patches", "sources.*.patches.file", "build.secrets.*.file"),
    *("lanes.*.kubernetes.template", "lanes.*.slurm.folder"),
)
# These are not plain text once they are read, so a template in one is read only after it is filled in.
DEFERRED_CHECK_KEYS = ("timeout", "required", "allow-skip", "retries", "rounds", "nodes", "gpus")
_DEFERRED = ("images.*.timeout", *(f"{check}.{key}" for check in _CHECKS for key in DEFERRED_CHECK_KEYS))
_TEMPLATES = (
    *_DEFERRED,
    *("vars.*", "variants.*.vars.*", "variants.*.cell", "caches.*.key"),
    *(f"sources.*.{key}" for key in ("ref", "version", "index", "wheel.python", "wheel.platform")),
    *(f"images.*.{key}" for key in ("context", "dockerfile", "target", "platforms", "tags", "moving-tags")),
    *(f"images.*.{key}.*" for key in ("args", "labels", "bases", "contexts")),
    *(f"{check}.{key}" for check in _CHECKS for key in ("run", "files", "lane", "env.*")),
)
_LEFT_TO_THE_MATRIX = ("variants.*.matrix", "variants.*.include", "variants.*.exclude")
# Without one of these, the later checks would report mistakes that are none.
_DEPENDED_ON = {"git", "pypi", "matrix", "vars", "sources", "variants", "images", "checks", "lanes", "extends"}


def find(given: Sequence[Path]) -> list[Path]:
    """Gives the configuration files to read: those given, else NIGHTLY_CONFIG's, else the default one."""
    if given:
        return list(given)
    if named := os.environ.get("NIGHTLY_CONFIG"):
        return [Path(part) for part in named.split(os.pathsep) if part]
    for path in DEFAULT_FILES:
        if path.exists():
            return [path]
    raise UsageError("no nightly.yml here; run `nightly init`, or name a file with -c")


def load(files: Sequence[Path], relocate: Callable[[Path], Path] = lambda path: path) -> Project:
    """Reads the files as one project. `relocate` redirects each path, to load the project from another revision."""
    reader = _Reader(relocate)
    merger = Merger(relocate, reader.problems)
    root = reader.prepare(merger.merge(files), ())
    config = reader.validate(root)
    if config and reader.is_complete:
        project = Project(config, root, reader.templates, reader.deferred, merger.files)
        # One mistake in a template shows in every cell, and a few examples are enough.
        shown: Counter[Address] = Counter()
        for address, message in dict.fromkeys(validate.complete(project)):
            shown[address] += 1
            if shown[address] <= 3:
                reader.problems.append(project.locate(address, message))
        if not reader.problems:
            project.warnings = list(dict.fromkeys(project.warnings))  # an anchor repeats its line's warning
            return project
    raise UsageError("\n".join(dict.fromkeys(reader.problems)))


class _Reader:
    """Turns merged files into a Config in two steps, and collects what it finds on the way."""

    def __init__(self, relocate: Callable[[Path], Path]) -> None:
        self.problems: list[str] = []
        self.templates: list[Template] = []
        self.deferred: dict[Address, str] = {}
        self.is_complete = True  # false if a value is missing that others may depend on
        self._relocate = relocate
        self._misplaced_templates: list[tuple[Address, str]] = []  # each with its entry in `problems`
        self._matrix_values = 0

    def prepare(self, node: Node, address: Address) -> Node:
        """Gives a copy of the node with absolute paths and with its matrix files read, and notes its templates."""
        if _fits(address, "variants.*.matrix") and address[-1] == "matrix" and isinstance(node.value, str):
            return self._matrix_file(node, node.value)
        if node.value is None or _fits(address, *_LEFT_TO_THE_MATRIX):
            return node
        if isinstance(node.value, str):
            return replace(node, value=self._text(node, address, node.value))
        if isinstance(node.value, list):
            return replace(node, value=[self.prepare(item, (*address, i)) for i, item in enumerate(node.value)])
        entries = {}
        for key, child in node.value.items():
            if "${{" in key:
                self._note_template(child, (*address, key), key, allowed=_fits(address, "images.*.bases"))
            entries[key] = self.prepare(child, (*address, key))
        return replace(node, value=entries)

    def _text(self, node: Node, address: Address, text: str) -> str:
        if "${{" in text:
            self._note_template(node, address, text, allowed=_fits(address, *_TEMPLATES))
            if _fits(address, *_DEFERRED) and isinstance(address[-1], str):
                self.deferred[address] = text
                return STAND_IN
        if _fits(address, "images.*.contexts.*") and "://" in text:
            self.problems.append(f"{node.where}: `contexts` are folders; use `bases` for an image, `sources` for git")
        if _fits(address, *_PATHS):
            return str(self._relocate(beside(node, text)))
        if _fits(address, "sources.*.git", "sources.*.index"):
            secrets.without_credentials(text)  # which masks them in all output from here on
        if _fits(address, "sources.*.git", "sign.key") and text and ":" not in text:
            return str(beside(node, text))
        if _fits(address, "build.ssh") and "=" in text:
            name, _, paths = text.partition("=")
            return f"{name}={','.join(str(beside(node, path)) for path in paths.split(','))}"
        return text

    def _note_template(self, node: Node, address: Address, text: str, *, allowed: bool) -> None:
        if allowed:
            self.templates.append(Template(address, text))
            return
        key = _keys_of(address)[-1]
        subject = f"the `{key}` of a source" if address[0] == "sources" else f"`{key}`"
        if key == text:
            subject = "a key"
        problem = f"{node.where}: {subject} cannot use ${{{{ }}}}; write it out, or override it with -c"
        self.problems.append(problem)
        self._misplaced_templates.append((address, problem))
        self.is_complete = False

    def _matrix_file(self, named: Node, name: str) -> Node:
        """Reads a matrix file, to take the place of its name."""
        try:
            if "${{" in name:
                raise UsageError("it cannot use ${{ }}; name the file that holds it, or write it out")
            matrix = yamlfile.read(self._relocate(beside(named, name)), self.problems)
        except UsageError as error:
            self.problems.append(f"{named.where}: in this matrix: {error}")
            self.is_complete = False
            return replace(named, value={})
        self._matrix_values += matrix.size()
        if self._matrix_values > yamlfile.MAX_VALUES:
            raise UsageError(f"{named.where}: the matrices together pass the limit of {yamlfile.MAX_VALUES:,} values")
        return replace(matrix, value={}) if matrix.value is None else matrix

    def validate(self, root: Node) -> Config | None:
        """Reports each wrong key or value, then mends or drops it, so that the later checks can still run."""
        while True:
            try:
                return Config.model_validate(root.plain())
            except ValidationError as failure:
                errors = failure.errors()
            # A misspelt key also shows as a missing one, so these are mended first.
            misspelt = [error for error in errors if error["type"] == "extra_forbidden"]
            mended = [self._report_and_mend(root, error) for error in misspelt or errors]
            if not any(mended):
                return None

    def _report_and_mend(self, root: Node, error: ErrorDetails) -> bool:
        address = tuple(step for step in error["loc"] if step != "[key]")
        key, name, where = str(address[-1]), ".".join(map(str, address)), root.at(address).where
        section, known = root.at(address[:-1]).entries, _keys_at(address[:-1])
        if error["type"] == "extra_forbidden" and key in section:
            for place, problem in self._misplaced_templates:
                if place[: len(address)] == address and problem in self.problems:
                    self.problems.remove(problem)  # the key that was meant may well take a template
            self.problems.append(f"{where}: {unknown('key', key, known)}")
            node = section.pop(key)
            if meant := nearest(key, known):
                section.setdefault(meant, node)
            return True
        if error["type"] == "missing":
            self.problems.append(f"{where}: {name} is required")
            return False
        is_refused_template = self.problems and isinstance(error["input"], str) and "${{" in error["input"]
        if not is_refused_template:
            self.problems.append(f"{where}: {name}: {explain(error)}")
        if key in section and known.get(key):
            del section[key]
            return True
        return False


def _keys_of(address: Address) -> list[str]:
    return [step for step in address if isinstance(step, str)]


def _fits(address: Address, *patterns: str) -> bool:
    """List indexes do not count, since one value may stand for a list of one."""
    keys = _keys_of(address)
    for pattern in patterns:
        steps = pattern.split(".")
        if len(steps) == len(keys) and all(step in ("*", key) for step, key in zip(steps, keys, strict=True)):
            return True
    return False


def _fields_of(kind: Any) -> dict[str, FieldInfo]:
    """Only a section has any."""
    return getattr(kind, "model_fields", {})


def _keys_at(address: Address) -> dict[str, bool]:
    """The keys of the section at that address, and for each whether it can be dropped."""
    kind: Any = Config
    for step in address:
        if fields := _fields_of(kind):
            field = fields.get(str(step).replace("-", "_"))
            kind = field.annotation if field else None
            if type(None) in typing.get_args(kind):
                kind = typing.get_args(kind)[0]
        else:  # from a dict or a tuple to the type of its values
            kind = next((arg for arg in reversed(typing.get_args(kind)) if arg is not ...), None)
    fields = _fields_of(kind)
    return {name.replace("_", "-"): not (field.is_required() or name in _DEPENDED_ON) for name, field in fields.items()}
