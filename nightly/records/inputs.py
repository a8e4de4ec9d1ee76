"""All that one cell is built from."""

from collections.abc import Mapping
from dataclasses import dataclass

from nightly.config.lock import Lock, LockedSource
from nightly.records.record import Generation, Result


@dataclass(frozen=True)
class Inputs:
    """A cell's sources and bases, and a generation for each of its images. Every feature only chooses these."""

    lock: Lock  # as the cell sees it
    generations: Mapping[str, Generation]  # by image


def built_from(result: Result, lock: Lock) -> Lock:
    """The sources, bases and holds of a result. The lock has the patch files, and what the image does not use."""
    view = lock.for_cell(result.cell).model_copy()
    patches = {patch.id: patch for source in lock.sources.values() for patch in source.patches}

    def with_contents(source: LockedSource) -> LockedSource:
        whole = [patch.model_copy(update={"content": patches.get(patch.id, patch).content}) for patch in source.patches]
        return source.model_copy(update={"patches": tuple(whole)})

    view.sources = view.sources | {name: with_contents(source) for name, source in result.inputs.sources.items()}
    view.bases, view.held = view.bases | (result.locked_bases or {}), result.held
    return view
