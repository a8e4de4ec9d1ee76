"""Recognises copies of earlier shipped recipes that are known to give wrong results. No upgrade mends a copy."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from nightly.config import shipped
from nightly.plan.tree import Tree


class _Fault(NamedTuple):
    """Goes by a file's text and not by its hash, since people edit their copies."""

    file: str
    has: str
    lacks: str
    effect: str


@functools.cache
def _faults() -> list[_Fault]:
    return [_Fault(**entry) for entry in yaml.safe_load((shipped.DOCKERFILES / "known-wrong.yml").read_bytes())]


def warnings(context: Tree) -> Iterator[str]:
    """Yields a warning for each file of a build's context that has known faults."""
    for entry in context.entries:
        faults = [fault for fault in _faults() if f"/{entry.path}".endswith(f"/{fault.file}")]
        path = context.root / entry.path
        text = path.read_text(errors="replace") if faults and path.is_file() else ""
        if effects := [fault.effect for fault in faults if fault.has in text and fault.lacks not in text]:
            yield (
                f"{path} is from an earlier release, and {'; '.join(effects)}. Move to `extends` as the changelog "
                "shows, or replace the copy, edits and all, with `nightly init --copy --force`"
            )
