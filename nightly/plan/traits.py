"""Describes builds so that they can be compared: which share objects, and which cache a new one should start from."""

import re
from collections.abc import Iterator
from typing import Any

from nightly.plan.model import Build
from nightly.support.text import fingerprint

Settings = frozenset[tuple[str, str]]  # names and values


def traits(build: Build) -> list[str]:
    """Returns short hashes of the words in a build's cell, bases and args, such as `ubuntu24.04`."""
    named = [("cell", build.first_cell), *build.bases.items(), *build.inputs.bases.items(), *build.image.args.items()]
    return sorted({fingerprint([name, word], 6) for name, text in named for word in re.findall(r"[\w.]+", text)})


def settings(build: Build) -> Settings:
    """Returns all that can set the builds of one image apart: the cell's values, args, bases, sources and needs."""
    kinds = {
        "arg": build.image.args,
        "base": build.inputs.bases,
        "source": {name: source.content_id for name, source in build.sources.items()},
        "need": build.inputs.needs,
    }
    inputs = ((f"{kind} {name}", value) for kind, values in kinds.items() for name, value in values.items())
    return frozenset({("variant", build.cell.variant), *_matrix_values("", build.cell.matrix), *inputs})


def _matrix_values(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Only the innermost key counts, so that `cuda` in one matrix equals `image.cuda` in another."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _matrix_values(key, inner)
    else:
        yield f"matrix {name.lower()}", str(value)
