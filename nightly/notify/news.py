"""Works out what a webhook has yet to hear of one cell, from what it was last told."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from operator import attrgetter
from typing import Any

from nightly.config.lock import night_time
from nightly.config.model import Config, EventKind
from nightly.records.history import History
from nightly.records.kinds import CellState
from nightly.records.queries import Latest, stalled_sources
from nightly.records.record import CheckResult, JobId, Result
from nightly.records.words import check_name, hold_event, suite_lines, suites_json
from nightly.support.text import fingerprint

_REASON_WIDTH = 300


@dataclass(frozen=True)
class Event:
    """One piece of news about a cell."""

    cell: str
    kind: EventKind
    text: str  # follows the cell's name in a chat message
    results: Sequence[Result] = ()
    details: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """The event as a plain webhook gets it."""
        images = [result.model_dump(include={"image", "status", "reason"}) for result in self.results]
        return {"cell": self.cell, "event": self.kind, "images": images, **self.details}


class CellNews:
    """How a cell is doing, by the newest result of each of its jobs."""

    def __init__(self, config: Config, history: History, jobs: Sequence[JobId], newest: Sequence[Latest]) -> None:
        self._config, self.cell = config, jobs[0].cell
        self.date = max((latest.night.lock.date for latest in newest), default="")
        self._results = [latest.result for latest in newest]
        self._good = [result for result in self._results if result.good]
        self._all_good = len(self._good) == len(jobs)
        self._broken = [result for result in self._results if result.status in ("failed", "rejected", "blocked")]
        self._held = dict(ChainMap(*(result.held for result in self._good)))
        self._stalled = stalled_sources(self._good)
        self._untested = [name for one in self._good for name in _named(one, one.untested)]
        self._culprits = {one.culprit.identity: one.culprit for one in self._results if one.culprit}
        self._with_test_news = list(filter(_test_news, self._results))
        currents = filter(None, map(history.current, jobs))
        self._failing_tags = [good.result.image for good in currents if history.failing(good.result)]
        self._paused = history.paused_at(self.cell)

    def state(self, told: CellState) -> CellState:
        """What a webhook knows once it has the events. It forgets a hold only when all images pass."""
        remembered = CellState(failing=False, date="") if self._all_good else told
        return CellState(
            failing=bool(self._broken) or remembered.failing,
            failing_tags=self._failing_tags,
            date=self.date,
            held=sorted({*self._held, *remembered.held}),
            culprits=sorted({*self._culprits, *(told if self._held else remembered).culprits}),
            untested=bool(self._untested) or remembered.untested,
            stalled=sorted({*self._stalled, *remembered.stalled}),
            paused=self._paused,
            tests=self._tests_hash,
            published=told.published | {result.image: self._publication(result) for result in self._good},
        )

    def events(self, told: CellState) -> list[Event]:
        """All the news, the worst first."""
        of_images = self._failing, self._recovered, self._holds, self._skips, self._tests, self._stalls, self._blame
        return [event for events in (*of_images, self._rollback, self._published) for event in events(told)]

    def _failing(self, told: CellState) -> Iterator[Event]:
        if self._broken and not (told.failing and set(self._failing_tags) <= set(told.failing_tags)):
            first = self._broken[0]
            text = f"is failing: {first.image} {first.status}, {first.reason[:_REASON_WIDTH]}"
            if self._failing_tags:
                text += f"; the moving tags of {', '.join(self._failing_tags)} name an image that fails too"
            command = f"nightly logs {self.cell} --failed-step" if first.worked else "nightly build --failed"
            yield Event(self.cell, "failing", text, self._broken, {"failing_tags": self._failing_tags, "next": command})

    def _recovered(self, told: CellState) -> Iterator[Event]:
        if told.failing and self._all_good and not self._held:
            flaky = [name for one in self._good for name in _named(one, filter(attrgetter("flaky"), one.outcomes))]
            text = "has recovered" + (f", but only on a later try of {', '.join(flaky)}" if flaky else "")
            yield Event(self.cell, "recovered", text, details={"flaky": flaky} if flaky else {})

    def _holds(self, told: CellState) -> Iterator[Event]:
        if self._held.keys() - told.held or (self._held and told.failing and self._all_good):
            since = night_time(min(hold.since for hold in self._held.values()))
            until = f"{since + timedelta(seconds=min(self._config.recover.hold or 0, 10**9)):%Y-%m-%d}"
            holds = [f"{name} {hold_event(hold)}: {hold.reason[:_REASON_WIDTH]}" for name, hold in self._held.items()]
            text = f"has passed, but {'; '.join(holds)}. The hold ends on {until}"
            held = {name: hold.model_dump(mode="json") for name, hold in self._held.items()}
            details = {"held": held, "until": until, "next": f"nightly logs {self.cell} --failed-step"}
            yield Event(self.cell, "held", text, [result for result in self._good if result.held], details)
        released = [name for name in told.held if name not in self._held]
        if self._all_good and released:
            yield Event(self.cell, "released", f"no longer holds {', '.join(released)}", details={"released": released})

    def _skips(self, told: CellState) -> Iterator[Event]:
        if self._untested and not told.untested:
            text = f"is tagged untested, without running {', '.join(self._untested)}"
            results = [result for result in self._good if result.untested]
            yield Event(self.cell, "untested", text, results, {"untested": self._untested})

    @property
    def _tests_hash(self) -> str:
        return fingerprint(list(map(_test_news, self._with_test_news)), 16) if self._with_test_news else ""

    def _tests(self, told: CellState) -> Iterator[Event]:
        if self._tests_hash not in ("", told.tests):
            results = self._with_test_news
            text = "\n  ".join(["has news of its tests", *(line for one in results for line in suite_lines(one))])
            listed = [{"image": one.image, **suite} for one in results for suite in suites_json(one)]
            yield Event(self.cell, "tests", text, results, {"tests": listed})

    def _stalls(self, told: CellState) -> Iterator[Event]:
        if self._stalled.keys() - told.stalled:
            text = f"no longer gets new wheels: {'; '.join(self._stalled.values())}"
            results = [result for result in self._good if result.stalled]
            yield Event(self.cell, "stalled", text, results, {"stalled": self._stalled})

    def _blame(self, told: CellState) -> Iterator[Event]:
        for identity, culprit in self._culprits.items():
            if identity not in told.culprits:
                text = "has a " + "\n  ".join(culprit.lines())
                blamed = [result for result in self._results if result.culprit == culprit]
                yield Event(self.cell, "culprit", text, blamed, {"culprit": culprit.model_dump(mode="json")})

    def _rollback(self, told: CellState) -> Iterator[Event]:
        if self._paused and self._paused != told.paused:
            text = f"is rolled back to night {self._paused}, and paused"
            details = {"night": self._paused, "next": f"nightly resume --cell {self.cell}"}
            yield Event(self.cell, "rolled-back", text, details=details)
        elif self._paused != told.paused:
            yield Event(self.cell, "resumed", "is resumed", details={"night": None})

    def _published(self, told: CellState) -> Iterator[Event]:
        if new := [result for result in self._good if told.published.get(result.image) != self._publication(result)]:
            listed = [result.model_dump(include={"image", "digest", "reference", "tags"}) for result in new]
            text = "has published " + ", ".join([*result.tags, str(result.reference)][0] for result in new)
            yield Event(self.cell, "published", text, new, {"published": listed})

    @staticmethod
    def _publication(result: Result) -> str:
        return " ".join([str(result.digest), *result.dated_tags])


def _test_news(result: Result) -> list[tuple[list[str], list[str]]]:
    """The new and the fixed tests of each check that has some."""
    return [news for check in result.checks if check.junit and any(news := (check.new_failures, check.junit.fixed))]


def _named(result: Result, checks: Iterable[CheckResult]) -> list[str]:
    return [f"{check_name(check)} of {result.image}" for check in checks]
