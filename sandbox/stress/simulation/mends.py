"""Takes a mend out of nightly, to show that the simulation catches the fault that it mends."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

from nightly.attempt.job import JobRun
from nightly.check import runner
from nightly.check.suite import Suite
from nightly.night.context import Context
from nightly.night.first_inputs import FirstInputs
from nightly.night.journal import Journal
from nightly.night.refresh import Refresh
from nightly.night.workspace import Workspace
from nightly.operate.inventory import Entry
from nightly.plan.planner import _Draft
from nightly.publish.mirrors import Mirrors
from nightly.publish.publisher import Publisher
from nightly.records import legacy
from nightly.records.history import History
from nightly.records.kinds import DoomedImage
from nightly.records.record import CheckResult, Result
from nightly.records.records import Records
from sandbox.fakes.memory.registry import MemorySigner


def _changing(owner: type, method: str, change: Callable[[Any, Any], Any]) -> AbstractContextManager[Any]:
    """Has a method give what `change` makes of the object and the method's own result."""
    original = getattr(owner, method)
    return mock.patch.object(owner, method, lambda self, *given: change(self, original(self, *given)))


def _without(owner: type, method: str, value: object = None) -> AbstractContextManager[Any]:
    return mock.patch.object(owner, method, lambda *_, **__: value)


def _without_marks(*starts: str) -> AbstractContextManager[Any]:
    original = vars(Result)["marks"].fget
    marks = property(lambda result: {mark for mark in original(result) if not mark.startswith(starts)})
    return mock.patch.object(Result, "marks", marks)


@contextlib.contextmanager
def _without_withdrawn_commits() -> Iterator[None]:
    """A reader works them out from the pause too, for the sake of earlier releases."""
    with _without_marks("commits-", "nightly-key-"), mock.patch.object(legacy, "withdrawn_commits", lambda _: set()):
        yield


def _without_parents() -> AbstractContextManager[Any]:
    original = Entry.of
    return mock.patch.object(Entry, "of", lambda *given, **named: original(*given, **named)._replace(under=()))


@contextlib.contextmanager
def _pass_in_any_lane() -> Iterator[None]:
    def without_lane(_: Any, check: Any) -> Any:
        return replace(check, definition="kernels") if check.spec.run == ("kernels",) else check

    with _changing(_Draft, "_check", without_lane), _without(Records, "failed_in", False):
        yield


def _newest_generations(context: Any, job_id: Any) -> Any:
    return {image: context.newest_generation(job_id._replace(image=image)) for image in context.config.images}


def _with_order(change: Callable[[Any, Any], Any]) -> AbstractContextManager[Any]:
    return _changing(JobRun, "_build_order", change)


def _without_generation_in_tag(_: Any, order: Any) -> Any:
    return replace(order, tag=order.tag.replace(f"-{order.cache_bust or '?'}", ""))


def _on_first_layers(run: Any, order: Any) -> Any:
    return order if run.result.reason == "forced" else replace(order, cache_bust="")


class Mend(NamedTuple):
    """A safeguard: how the audit words the fault that it prevents, and how to take it out."""

    fault: str
    taken_out: Callable[[], AbstractContextManager[Any]]


WITHOUT = {
    "prune-notice": Mend("lost image", lambda: _without(DoomedImage, "is_used_by", False)),
    "reconciling": Mend("does not follow night", lambda: _without(Publisher, "reconcile")),
    "generation-in-own-tag": Mend("own tag of a forced build moved", lambda: _with_order(_without_generation_in_tag)),
    "repair-of-a-force": Mend("own tag of a forced build moved", lambda: _without(FirstInputs, "_is_another_runs")),
    "force-layers": Mend("forced build undone", lambda: _with_order(_on_first_layers)),
    "pass-per-check": Mend("did not pass", lambda: mock.patch.object(runner, "_definition", lambda *_: "any")),
    "pass-per-lane": Mend("did not pass", _pass_in_any_lane),
    "dated-tag-guard": Mend("nobody forced that", lambda: _without(Publisher, "_may_write", True)),
    "pause": Mend("has left its pause", lambda: _without(History, "paused_at")),
    "withdrawn-commits": Mend("commit came back", _without_withdrawn_commits),
    "withdrawn-generation": Mend("generation came back", lambda: _without_marks("generation-")),
    "lasting-failure": Mend("names an image that failed a check", lambda: _without(Records, "failure")),
    "failure-takes-tags": Mend(
        "stays with an image that failed a check", lambda: _without(CheckResult, "is_same_check", False)
    ),
    "ref-scope": Mend("belongs to a scope", lambda: _without(Workspace, "take_scope_of")),
    "second-run": Mend("an innocent commit is blamed", lambda: _without(Suite, "_run_aside")),
    "signing": Mend("unsigned", lambda: _without(MemorySigner, "sign")),
    "mirror-catch-up": Mend("the mirror's", lambda: _without(Mirrors, "catch_up")),
    "promotions-follow": Mend(
        "nobody was told", lambda: _changing(History, "promoted_tags", lambda *_: defaultdict(dict))
    ),
    "record-before-tag": Mend("is in no record", lambda: _without(Journal, "announce")),
    "refresh-trial": Mend("a refresh has cost", lambda: _without(Refresh, "_try", "")),
    "refresh-fallback": Mend(
        "a refresh has cost", lambda: mock.patch.object(Context, "generations", _newest_generations)
    ),
    "kept-parents": Mend("the parent of", _without_parents),
}
