"""A loaded configuration with its cells, ready to be filled in from a lock."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from nightly.config.lock import Lock, LockedSource
from nightly.config.model import Config, Image
from nightly.config.template import Cell, Names, NeedsCell, TemplateError, Unresolved
from nightly.config.yamlfile import Address, Mistake, Node
from nightly.support.secrets import redact
from nightly.support.text import fingerprint


@dataclass
class Project:
    """A valid configuration, its cells, and the YAML that it was read from."""

    config: Config
    root: Node
    cells: list[Cell] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def locate(self, address: Address, message: str) -> str:
        """Puts the file and line of an address before a message."""
        return f"{self.root.at(address).where}: {message}"

    def names(self, lock: Lock | None, cell: Cell | None) -> Names:
        """Gives what templates can see in this cell with this lock."""
        texts: dict[str, tuple[Address, str]] = {key: (("vars", key), text) for key, text in self.config.vars.items()}
        if cell and (variant := self.config.variants.get(cell.variant)):
            texts |= {key: (("variants", cell.variant, "vars", key), text) for key, text in variant.vars.items()}
        return Names(self.config.sources, texts, lock, cell)

    def images_of(self, cell: Cell) -> Iterator[str]:
        """Yields the names of the images that a cell makes."""
        return (
            name for name, image in self.config.images.items() if cell.variant in (image.variants or [cell.variant])
        )

    def image(self, name: str, names: Names) -> Image:
        """The image with every template filled in. A TemplateError lists all of its mistakes."""
        mistakes: list[Mistake] = []
        image: Image = _fill(self.config.images[name], ("images", name), names, mistakes)
        if mistakes:
            raise TemplateError(mistakes)
        return image

    def top_level_vars(self, lock: Lock) -> dict[str, str]:
        """Gives the value of each top-level var that is the same in every cell."""
        names, values = self.names(lock, None), {}
        for name in self.config.vars:
            with contextlib.suppress(NeedsCell, Unresolved):
                values[name] = redact(names.var(name))
        return values

    def stand_in_lock(self) -> Lock:
        """A lock made without the network, in which a source's commit follows from its definition alone."""
        lock = Lock.at(datetime(2000, 1, 1, tzinfo=UTC))
        for name, source in self.config.sources.items():
            origin, seen = [], set()
            link: str | None = name
            while link in self.config.sources and link not in seen:
                seen.add(link)
                definition = self.config.sources[link]
                origin.append(definition.model_dump())
                link = definition.pinned_by.source if definition.pinned_by else None
            commit = fingerprint(origin, 40)
            lock.sources[name] = LockedSource(git=source.git, pypi=source.pypi, commit=commit, version=commit[:5])
        return lock


def _fill(value: Any, address: Address, names: Names, mistakes: list[Mistake]) -> Any:
    if isinstance(value, str):
        try:
            return names.render(value, address)
        except TemplateError as error:
            mistakes += error.mistakes
    elif isinstance(value, tuple):
        return tuple(_fill(item, (*address, index), names, mistakes) for index, item in enumerate(value))
    elif isinstance(value, dict):
        return {key: _fill(item, (*address, key), names, mistakes) for key, item in value.items()}
    elif isinstance(value, BaseModel):
        filled = {
            name: _fill(getattr(value, name), (*address, name.replace("_", "-")), names, mistakes)
            for name in sorted(value.model_fields_set)
        }
        return value.model_copy(update=filled)
    return value
