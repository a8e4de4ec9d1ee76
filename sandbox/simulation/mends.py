"""Takes a mend out of nightly, to show that the simulation catches the fault that it mends."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

from nightly.check import runner
from nightly.night.job import JobRun
from nightly.night.reuse import Reuse
from nightly.night.workspace import Workspace
from nightly.operate.rollback import _Rollback
from nightly.publish import wanted
from nightly.publish.reconcile import Publisher, Reconciler
from nightly.records.kinds import DoomedImage
from nightly.records.records import Records


def _changing(owner: type, method: str, change: Callable[[Any, Any], Any]) -> AbstractContextManager[Any]:
    """Has a method give what `change` makes of the object and the method's own result."""
    original = getattr(owner, method)
    return mock.patch.object(owner, method, lambda self, *given: change(self, original(self, *given)))


def _lift_every_guard(reuse: Any, decision: Any) -> Any:
    return replace(decision, refused=False, replaces_tags=True) if reuse._work.forced else decision


def _without_builds(_: Any, pause: Any) -> Any:
    return pause.model_copy(update={"withdrawn": [name for name in pause.withdrawn if name.startswith("sha256:")]})


WITHOUT: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "prune-notice": lambda: _changing(DoomedImage, "is_used_by", lambda *_: False),
    "reconciling": lambda: mock.patch.object(Publisher, "reconcile", lambda *_: None),
    "force-own-tag": lambda: _changing(JobRun, "_build_order", lambda _, order: replace(order, tag=order.own_tag)),
    "force-layers": lambda: _changing(
        Reuse, "last_forced", lambda _, note: note and note.model_copy(update={"cache_bust": ""})
    ),
    "pass-per-check": lambda: mock.patch.object(runner, "_definition", lambda *_: "any"),
    "force-guard": lambda: _changing(Reuse, "decide", _lift_every_guard),
    "pause": lambda: mock.patch.multiple(Records, pauses=lambda _: {}, pause_now=lambda *_: None),
    "withdrawn-build": lambda: _changing(_Rollback, "_pause", _without_builds),
    "lasting-failure": lambda: mock.patch.object(Records, "failure", lambda *_: None),
    "failure-takes-tags": lambda: mock.patch.object(Records, "_had_failed", lambda *_: False),
    "ref-scope": lambda: mock.patch.object(Workspace, "take_scope_of", lambda *_, **__: None),
    "signing": lambda: mock.patch.object(Reconciler, "sign", lambda *_: None),
    "mirror-catch-up": lambda: mock.patch.object(Reconciler, "_catch_up", lambda *_: None),
    "promotions-follow": lambda: mock.patch.object(wanted, "_promoted_tags", lambda _: ()),
}
