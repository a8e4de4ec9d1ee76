"""Tells webhooks when a cell starts failing or recovers, when a hold begins or ends, and of each new culprit."""

import html
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nightly.config.model import Webhook
from nightly.config.project import Project
from nightly.plan.select import project_jobs
from nightly.records import kinds
from nightly.records.notes import CellState
from nightly.records.record import Record, Result
from nightly.records.records import Latest, Records, read_latest_results
from nightly.report.problems import cell_list, check_name, culprit_lines, hold_event
from nightly.support import secrets, stop, web
from nightly.support.errors import NightlyError
from nightly.support.log import only_warning
from nightly.support.retry import retrying
from nightly.support.text import slug

_SLACK_LIMIT = 30_000
_REASON_WIDTH = 300


@dataclass(frozen=True)
class Event:
    """One piece of news about a cell."""

    cell: str
    kind: Literal["failing", "recovered", "held", "released", "culprit"]
    text: str  # follows the cell's name in a chat message
    results: Sequence[Result] = ()
    details: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """The event as a plain webhook gets it."""
        images = [result.model_dump(include={"image", "status", "reason"}) for result in self.results]
        return {"cell": self.cell, "event": self.kind, "images": images, **self.details}


def notify(project: Project, records: Records, record: Record) -> None:
    """Posts the news of a run's cells. It counts as told only once a webhook has taken it, so none is lost."""
    if not project.config.notify or records.scope or not record.images or stop.requested():
        return
    with only_warning("notify"):
        cells = record.by_cell()
        jobs = [job_id for job_id in project_jobs(project) if job_id.cell in cells]
        newest = read_latest_results(records, jobs)
        events: list[Event] = []
        states: dict[str, CellState] = {}
        for cell in cells:
            name = slug(cell)
            told = records.read(kinds.CELL, name) or CellState(failing=False, date="")
            standing = _Standing(cell, [newest.get(job_id) for job_id in jobs if job_id.cell == cell], told)
            if news := standing.news():
                events += news
                states[name] = standing.state()
        if events and any([_post(hook, record.lock.date, events) for hook in project.config.notify]):  # noqa: C419
            for name, state in states.items():
                records.write(kinds.CELL, name, state)


class _Standing:
    """How one cell stands, by the newest result of each of its images, beside what the webhooks were last told."""

    def __init__(self, cell: str, newest: Sequence[Latest | None], told: CellState) -> None:
        self._cell, self._told = cell, told
        self._date = max((latest.night.lock.date for latest in newest if latest), default="")
        self._results = [latest.result for latest in newest if latest]
        self._broken = [result for result in self._results if result.status in ("failed", "rejected", "blocked")]
        self._all_good = all(latest and latest.result.good for latest in newest)
        self._held = {name: hold for result in self._results if result.good for name, hold in result.held.items()}
        self._culprits = {c.commit or c.message: c for result in self._results if (c := result.culprit)}

    def news(self) -> list[Event]:
        """The events that the webhooks have yet to hear."""
        if self._told.date > self._date:
            return []
        return [*self._of_failing(), *self._of_holds(), *self._of_culprits()]

    def state(self) -> CellState:
        """What the webhooks know once they have heard the news."""
        told, settled = self._told, self._all_good and not self._held
        return CellState(
            failing=bool(self._broken) or (told.failing and not self._all_good),
            date=self._date,
            held=sorted({*self._held, *(() if self._all_good else told.held)}),
            culprits=sorted({*self._culprits, *(() if settled else told.culprits)}),
        )

    def _of_failing(self) -> Iterator[Event]:
        if self._broken and not self._told.failing:
            first = self._broken[0]
            text = f"is failing: {first.image} {first.status}, {first.reason[:_REASON_WIDTH]}"
            yield Event(self._cell, "failing", text, self._broken)
        elif self._all_good and self._told.failing:
            flaky = [f"{check_name(c)} of {r.image}" for r in self._results for c in r.outcomes if c.flaky]
            text = "has recovered" + (f", but only on a later try of {', '.join(flaky)}" if flaky else "")
            yield Event(self._cell, "recovered", text, details={"flaky": flaky} if flaky else {})

    def _of_holds(self) -> Iterator[Event]:
        if self._held.keys() - self._told.held:
            holds = (f"{name} {hold_event(hold)}: {hold.reason[:_REASON_WIDTH]}" for name, hold in self._held.items())
            details = {"held": {name: hold.model_dump(mode="json") for name, hold in self._held.items()}}
            results = [result for result in self._results if result.good and result.held]
            yield Event(self._cell, "held", f"has passed, but {'; '.join(holds)}", results, details)
        if self._all_good and (released := [name for name in self._told.held if name not in self._held]):
            text = f"no longer holds {', '.join(released)}"
            yield Event(self._cell, "released", text, details={"released": released})

    def _of_culprits(self) -> Iterator[Event]:
        for identity, culprit in self._culprits.items():
            if identity not in self._told.culprits:
                text = "has a " + "\n  ".join(culprit_lines(culprit))
                results = [result for result in self._results if result.culprit == culprit]
                yield Event(self._cell, "culprit", text, results, {"culprit": culprit.model_dump(mode="json")})


def _slack(date: str, events: Sequence[Event]) -> dict[str, Any]:
    cells: dict[str, list[str]] = {}
    for event in events:
        cells.setdefault(event.text, []).append(event.cell)
    lines = [f"{'each of ' if len(names) > 1 else ''}{cell_list(names)} {text}" for text, names in cells.items()]
    return {"text": html.escape("\n".join([f"nightly {date}", *lines])[:_SLACK_LIMIT], quote=False), "mrkdwn": False}


def _post(hook: Webhook, date: str, events: Sequence[Event]) -> bool:
    url = hook.url or os.environ.get(hook.url_env or "", "")
    secrets.register(url)
    plain = {"format": 1, "date": date, "events": [event.as_json() for event in events]}
    body = _slack(date, events) if hook.format == "slack" else plain
    with only_warning("notify"):
        if not url.startswith(("http://", "https://")):
            raise NightlyError(f"{hook.url_env or 'url'} holds no HTTP URL")
        if not (reply := retrying(lambda: web.send("POST", url, json=body))).ok:
            raise NightlyError(f"the webhook answered {reply}")
        return True
    return False
