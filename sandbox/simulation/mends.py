"""Takes a mend out of nightly, to show that the simulation catches the fault that it mends."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

from nightly.check import runner
from nightly.night.job import JobRun
from nightly.night.reuse import Reuse
from nightly.publish.publisher import Publisher
from nightly.records.notes import DoomedImage


def _changing(owner: type, method: str, change: Callable[[Any, Any], Any]) -> AbstractContextManager[Any]:
    """Has a method give what `change` makes of the object and the method's own result."""
    original = getattr(owner, method)
    return mock.patch.object(owner, method, lambda self, *given: change(self, original(self, *given)))


def _lift_every_guard(reuse: Any, decision: Any) -> Any:
    return replace(decision, refused=False, replaces_tags=True) if reuse._work.forced else decision


WITHOUT: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "prune-notice": lambda: _changing(DoomedImage, "is_used_by", lambda *_: False),
    "settling": lambda: mock.patch.object(Publisher, "reconcile_tags", lambda _: None),
    "force-own-tag": lambda: _changing(JobRun, "_build_order", lambda _, order: replace(order, tag=order.own_tag)),
    "force-layers": lambda: _changing(
        Reuse, "last_forced", lambda _, note: note and note.model_copy(update={"cache_bust": ""})
    ),
    "pass-per-check": lambda: mock.patch.object(runner, "_definition", lambda *_: "any"),
    "force-guard": lambda: _changing(Reuse, "decide", _lift_every_guard),
}
