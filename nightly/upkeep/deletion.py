"""One thing that prune has found to delete."""

from collections.abc import Callable
from dataclasses import dataclass

from nightly.store.notes import DoomedImage


@dataclass(frozen=True)
class Deletion:
    """What to delete, why, and how."""

    kind: str
    name: str
    why: str
    do: Callable[[], object]
    engine_copies: tuple[str, ...] = ()  # what builds and checks may have left of it in the local engine
    images: tuple[DoomedImage, ...] = ()  # it is called off if a run has begun to use one of these
