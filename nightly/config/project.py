"""A loaded configuration with its cells, ready to be filled in from a lock."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from nightly.config import shipped, template
from nightly.config.lock import CellInputs, Lock, LockedSource
from nightly.config.model import Config, Image, Source, Wheel
from nightly.config.template import Cell, Names, NeedsCell, Template, TemplateError, Unresolved
from nightly.config.values import explain, git_ref
from nightly.config.yamlfile import Address, Mistake, Node
from nightly.support import process
from nightly.support.errors import UsageError
from nightly.support.secrets import redact, register, without_credentials
from nightly.support.text import fingerprint

S = TypeVar("S", Image, Source)

STAND_IN = "1"  # valid as a tag, a ref, a count, a duration and a boolean


@dataclass
class Project:
    """A valid configuration, its cells, and the YAML that it was read from."""

    config: Config
    root: Node
    templates: list[Template]  # every text that holds a `${{ }}`
    deferred: dict[Address, str]  # templates of values that are not text; `config` has a stand-in for each
    files: list[Path] = field(default_factory=list)  # all that were merged, in their order
    cells: list[Cell] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def locate(self, address: Address, message: str) -> str:
        """Puts the file and line of an address before a message."""
        return f"{self.root.at(address).where}: {message}"

    def warn(self, address: Address, message: str) -> None:
        """Notes a warning with its file and line."""
        self.warnings.append(self.locate(address, message))

    def error(self, mistakes: Iterable[Mistake]) -> UsageError:
        """Gives the error that reports these mistakes, each with its file and line."""
        return UsageError("\n".join(dict.fromkeys(self.locate(*mistake) for mistake in mistakes)))

    def names(self, lock: Lock | None, cell: Cell | None) -> Names:
        """Gives what templates can see in this cell with this lock."""
        texts = {key: Template(("vars", key), text) for key, text in self.config.vars.items()}
        if cell and cell.variant in self.config.variants:
            for key, text in self.config.variants[cell.variant].vars.items():
                texts[key] = Template(("variants", cell.variant, "vars", key), text)
        if not lock:
            return Names(self.config.sources, texts, None, cell)
        view = (lock.for_cell(cell.name) if cell else lock).model_copy()
        view.env = self.check_variables | view.env
        return Names(self.config.sources, texts, view, cell)

    @functools.cached_property
    def check_variables(self) -> dict[str, str]:
        """The environment variables that only checks' `env` reads. They decide no tag, so no lock has them."""
        uses = list(template.variables(self.templates))
        used_elsewhere = {name for address, name, _ in uses if not self._is_only_for_checks(address)}
        values = {name: os.environ.get(name, "") for _, name, _ in uses if name not in used_elsewhere}
        for value in values.values():
            if len(value) >= template.SHORTEST_SECRET:
                register(value)
        return values

    def _is_only_for_checks(self, address: Address, seen: frozenset[Address] = frozenset()) -> bool:
        """Whether a template is in a check's `env`, or is a var that nothing else uses."""
        if address[0] == "images":
            return address[2:3] in (("checks",), ("benchmarks",)) and address[4:5] == ("env",)
        if address[-2:-1] != ("vars",) or address in seen:
            return False
        users = [user for user, name, _ in template.variables(self.templates, "vars") if name == address[-1]]
        return bool(users) and all(self._is_only_for_checks(user, seen | {address}) for user in users)

    def require_check_variables(self) -> None:
        """Raises if one of `check_variables` is not set, and has no fallback."""
        if mistakes := self._unset(self.check_variables):
            raise self.error(mistakes)

    def _unset(self, names: Collection[str]) -> list[Mistake]:
        """A mistake for each use without a fallback of one of these variables that is not set."""
        unset = set(names) - os.environ.keys()
        mistakes = []
        for address, name, optional in template.variables(self.templates):
            if name in unset and not optional:
                advice = f"set it, or give a fallback: ${{{{ env.{name} || 'value' }}}}"
                mistakes.append(Mistake(address, f"the environment variable {name} is not set; {advice}"))
        return mistakes

    def images_of(self, cell: Cell) -> list[str]:
        """Gives the names of the images that a cell makes."""
        images = self.config.images.items()
        return [name for name, image in images if not image.variants or cell.variant in image.variants]

    def image(self, name: str, names: Names) -> Image:
        """Gives the image with every template filled in. A TemplateError lists all of its mistakes."""
        return _Filler(names, self.deferred).whole(self.config.images[name], ("images", name))

    def cache_keys(self, image: str, names: Names) -> dict[str, str]:
        """Gives the key of each cache that an image or its checks use, in the cell of `names`."""
        return {cache: self._cache_key(cache, names) for cache in self.config.images[image].all_caches}

    def lasting_cache_keys(self, cell: Cell) -> dict[str, str | None]:
        """Gives the key of each cache that a cell uses, or None for a key that depends on the night's lock."""
        keys: dict[str, str | None] = {}
        for image in self.images_of(cell):
            keys |= dict.fromkeys(self.config.images[image].all_caches)
        for cache in keys:
            with contextlib.suppress(TemplateError):
                keys[cache] = self._cache_key(cache, self.names(None, cell))
        return keys

    def _cache_key(self, cache: str, names: Names) -> str:
        return names.render(self.config.cache(cache).key, ("caches", cache, "key"))

    def top_level_vars(self, lock: Lock) -> dict[str, str]:
        """Gives the value of each top-level var that is the same in every cell."""
        names, values = self.names(lock, None), {}
        for name in self.config.vars:
            if not (self.check_variables and self._is_only_for_checks(("vars", name))):
                with contextlib.suppress(NeedsCell, Unresolved, TemplateError):
                    values[name] = redact(names.var(name))
        return values

    def with_env(self, lock: Lock) -> Lock:
        """Adds the project's commit, and those of the environment variables that templates read which it lacks."""
        added: dict[str, str] = {}
        mistakes = []
        for address, name, _ in template.variables(self.templates):
            if name not in lock.env | self.check_variables:
                added[name] = os.environ.get(name, "")
                if template.holds_secret(self.config, added[name]):
                    mistakes.append(Mistake(address, template.secret_refusal(name)))
        if mistakes := self._unset(added) + mistakes:
            raise self.error(mistakes)
        return lock.model_copy(update={"env": lock.env | added, "project": self.commit})

    @functools.cached_property
    def commit(self) -> str | None:
        """The commit of the git repository that has the project's own files, if there is one."""
        own = [file for file in self.files if not shipped.contains(file)]
        for file in reversed(own):  # one that is extended may lie in another repository
            if any((folder / ".git").exists() for folder in file.parents) and shutil.which("git"):
                answer = process.capture(["git", "-C", str(file.parent), "rev-parse", "--verify", "--quiet", "HEAD"])[1]
                if re.fullmatch("[0-9a-f]{40,64}", answer):
                    return answer
        return None

    @functools.cached_property
    def sources_by_cell(self) -> set[str]:
        """The sources that can differ between cells: those with a template, and wheels, which depend on others."""
        templated = {str(address[1]) for address, _ in self.templates if address[0] == "sources"}
        return templated | {name for name, source in self.config.sources.items() if source.wheel}

    def source(self, name: str, names: Names) -> Source:
        """Gives the source with its templates filled in. An empty `ref` or `version` stands for the default."""
        source = _Filler(names, {}).whole(self.config.sources[name], ("sources", name))
        for address, text in self.templates:
            try:
                if address[:2] == ("sources", name):
                    _check_filled(str(address[-1]), text, source, names)
            except ValueError as error:
                raise TemplateError([Mistake(address, str(error))]) from None
        return source

    def cell_sources(self, lock: Lock) -> dict[str, dict[str, Source]]:
        """Gives each of `sources_by_cell` as each cell that uses it has it. `lock` has `date` and `env`."""
        found: dict[str, dict[str, Source]] = {name: {} for name in self.sources_by_cell}
        if not found:
            return found
        stand_in = lock.model_copy()
        stand_in.sources, stand_in.cells = self._stand_in_sources({}), {}
        for cell in self.cells:
            names = self.names(stand_in, cell)
            try:
                for name in self.sources_of(cell, names) & found.keys():
                    found[name][cell.name] = self.source(name, names)
                    _check_wheel(name, found[name][cell.name])
            except TemplateError as error:
                raise self.error(error.mistakes) from None
        return found

    def sources_of(self, cell: Cell, names: Names) -> set[str]:
        """Gives the sources that a cell's images list or read in a template, and those that pin these."""
        used: set[str] = set()
        for image in self.images_of(cell):
            used.update(self.config.images[image].sources)
            with contextlib.suppress(TemplateError):  # reported where the image is validated or planned
                self.image(image, names)
                self.cache_keys(image, names)
        used.update(source for source, _ in names.sources_read)
        return {link for source in used for link in self._with_pin_holders(source)}

    def _with_pin_holders(self, source: str) -> list[str]:
        chain: list[str] = []
        link: str | None = source
        while link in self.config.sources and link not in chain:
            chain.append(link)
            pin = self.config.sources[link].pinned_by
            link = pin.source if pin else None
        return chain

    def stand_in_lock(self, env: Mapping[str, str] = MappingProxyType({})) -> Lock:
        """Gives a lock made without the network, in which a source's commit follows from its definition alone."""
        lock = Lock.at(datetime(2000, 1, 1, tzinfo=UTC))
        for _, name, optional in template.variables(self.templates):
            if not lock.env.get(name):
                lock.env[name] = env.get(name, "" if optional else STAND_IN)
        lock.sources = self._stand_in_sources({})
        if not self.sources_by_cell:
            return lock
        result = lock.model_copy(deep=True)
        for cell in self.cells:
            names, filled = self.names(lock, cell), {}
            for name in self.sources_by_cell:
                with contextlib.suppress(TemplateError):  # this cell may not use the source
                    filled[name] = self.source(name, names)
            own = result.cells[cell.name] = CellInputs()
            for name, source in self._stand_in_sources(filled).items():
                if source != lock.sources[name]:
                    own.sources[name] = f"{name}@{source.commit}"
                    result.sources[own.sources[name]] = source
        return result

    def _stand_in_sources(self, filled: Mapping[str, Source]) -> dict[str, LockedSource]:
        definitions = {name: _definition(filled.get(name, source)) for name, source in self.config.sources.items()}
        locked = {}
        for name, source in self.config.sources.items():
            commit = fingerprint([definitions[link] for link in self._with_pin_holders(name)], 40)
            locked[name] = LockedSource(git=source.git, pypi=source.pypi, commit=commit, version=commit[:5])
        return locked


def _check_filled(key: str, text: str, source: Source, names: Names) -> None:
    if names.read_by([text]):
        raise ValueError(f"a source's {key} cannot use another source; `pinned-by` reads a ref from a file")
    if key == "ref" and source.ref:
        git_ref(source.ref)
    if key == "index" and without_credentials(source.index or "") != source.index and "@" not in text:
        raise ValueError("a template's value is stored in the lock; put the index's login in ~/.netrc")


def _check_wheel(name: str, source: Source) -> None:
    try:
        if source.wheel:
            Wheel.model_validate(source.wheel.model_dump())
    except ValidationError as error:
        first = error.errors()[0]
        raise TemplateError([Mistake(("sources", name, "wheel", *first["loc"]), explain(first))]) from None


def _definition(source: Source) -> dict[str, Any]:
    """All that decides what a source gives. A patch file counts by its content, wherever it lies."""
    definition = {key: value or None for key, value in source.model_dump().items()}
    definition["patches"] = [_file_hash(patch.file) if patch.file else patch.model_dump() for patch in source.patches]
    return definition


def _file_hash(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:  # reported when the source is resolved
        return None


@dataclass
class _Filler:
    """Fills in all the templates of a section, and collects their mistakes."""

    names: Names
    deferred: Mapping[Address, str]
    mistakes: list[Mistake] = field(default_factory=list)

    def whole(self, section: S, address: Address) -> S:
        filled: S = self.fill(section, address)
        if self.mistakes:
            raise TemplateError(self.mistakes)
        return filled

    def fill(self, value: Any, address: Address) -> Any:
        if isinstance(value, str):
            with template.collecting(self.mistakes):
                return self.names.render(value, address)
        elif isinstance(value, tuple):
            return tuple(self.fill(item, (*address, index)) for index, item in enumerate(value))
        elif isinstance(value, dict):
            return {self.fill(key, (*address, key)): self.fill(item, (*address, key)) for key, item in value.items()}
        elif isinstance(value, BaseModel):
            fields = sorted(value.model_fields_set)
            return value.model_copy(update={name: self._field(value, name, address) for name in fields})
        return value

    def _field(self, section: BaseModel, name: str, address: Address) -> Any:
        address = (*address, name.replace("_", "-"))
        if address not in self.deferred:
            return self.fill(getattr(section, name), address)
        try:
            return _reader(type(section), name).validate_python(self.names.render(self.deferred[address], address))
        except TemplateError as error:
            self.mistakes += error.mistakes
        except ValidationError as error:
            self.mistakes.append(Mistake(address, f"{address[-1]}: {explain(error.errors()[0])}"))
        return getattr(section, name)


@functools.cache
def _reader(section: type[BaseModel], name: str) -> TypeAdapter[Any]:
    """Reads one field from text, by the rules that the model has for it."""
    declared = section.model_fields[name]
    return TypeAdapter(Annotated[declared.annotation, None, *declared.metadata])  # type: ignore[arg-type]
