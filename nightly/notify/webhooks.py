"""Tells webhooks when a cell starts failing or recovers, and of holds, culprits, untested images and rollbacks."""

import html
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nightly.config.lock import Lock
from nightly.config.model import Webhook
from nightly.config.project import Project
from nightly.plan.select import project_jobs
from nightly.records import kinds
from nightly.records.kinds import CellState, Pause
from nightly.records.record import Record, Result
from nightly.records.records import Latest, Records, read_latest_results
from nightly.records.words import cell_list, check_name, hold_event
from nightly.support import secrets, stop, web
from nightly.support.clock import now
from nightly.support.errors import NightlyError, only_warning
from nightly.support.retry import retrying
from nightly.support.text import printable

_SLACK_LIMIT, _DISCORD_LIMIT = 30_000, 2000
_REASON_WIDTH = 300


@dataclass(frozen=True)
class Event:
    """One piece of news about a cell."""

    cell: str
    kind: Literal["failing", "recovered", "held", "released", "culprit", "untested", "rolled-back", "resumed"]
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
            told = records.read(kinds.CELL, kinds.cell_id(cell)) or CellState(failing=False, date="")
            news, state = _news(cell, [newest.get(job_id) for job_id in jobs if job_id.cell == cell], told)
            if state.date < told.date:  # an older night's news is out of date
                continue
            if news:
                events += news
                states[cell] = state
            elif told.untested and not state.untested:  # no news, but the next skip is
                records.write(kinds.CELL, kinds.cell_id(cell), state)
        _tell(project, records, record.lock.date, events, states)


def of_pauses(project: Project, records: Records, pauses: Sequence[Pause]) -> None:
    """Posts each rollback or resume, unless the webhooks know of it."""
    if not project.config.notify:
        return
    with only_warning("notify"):
        events, states = [], {}
        for pause in pauses:
            state = records.read(kinds.CELL, kinds.cell_id(pause.cell)) or CellState(failing=False, date="")
            night = None if pause.ended else pause.night
            if state.paused != night:
                text = f"is rolled back to night {night}, and paused until `nightly resume`" if night else "is resumed"
                events.append(Event(pause.cell, "rolled-back" if night else "resumed", text, details={"night": night}))
                state.paused = night
                states[pause.cell] = state
        _tell(project, records, Lock.at(now()).date, events, states)


def _tell(project: Project, records: Records, date: str, events: list[Event], states: dict[str, CellState]) -> None:
    taken = [_post(hook, date, events) for hook in project.config.notify if events]
    if any(taken):
        for cell, state in states.items():
            records.write(kinds.CELL, kinds.cell_id(cell), state)


def _news(cell: str, newest: Sequence[Latest | None], told: CellState) -> tuple[list[Event], CellState]:
    """What the webhooks have yet to hear, by the newest result of each image, and what they then know."""
    known = list(filter(None, newest))
    results = [latest.result for latest in known]
    all_good = len(known) == len(newest) and all(result.good for result in results)
    broken = [result for result in results if result.status in ("failed", "rejected", "blocked")]
    on_holds = [result for result in results if result.good and result.held]
    held = {name: hold for result in on_holds for name, hold in result.held.items()}
    culprits = {}
    checks = []
    for result in results:
        if result.culprit:
            culprits[result.culprit.commit or result.culprit.message] = result.culprit
        checks += [(f"{check_name(check)} of {result.image}", check) for check in result.outcomes]

    events = []
    if broken and not told.failing:
        text = f"is failing: {broken[0].image} {broken[0].status}, {broken[0].reason[:_REASON_WIDTH]}"
        events.append(Event(cell, "failing", text, broken))
    elif all_good and told.failing:
        flaky = [name for name, check in checks if check.flaky]
        text = "has recovered" + (f", but only on a later try of {', '.join(flaky)}" if flaky else "")
        events.append(Event(cell, "recovered", text, details={"flaky": flaky} if flaky else {}))
    if held.keys() - told.held:
        holds = [f"{name} {hold_event(hold)}: {hold.reason[:_REASON_WIDTH]}" for name, hold in held.items()]
        details = {"held": {name: hold.model_dump(mode="json") for name, hold in held.items()}}
        events.append(Event(cell, "held", f"has passed, but {'; '.join(holds)}", on_holds, details))
    untested = [f"{check_name(check)} of {result.image}" for result in results for check in result.untested]
    if untested and not told.untested:
        text = f"is tagged untested, without running {', '.join(untested)}"
        events.append(Event(cell, "untested", text, [r for r in results if r.untested], {"untested": untested}))
    released = [name for name in told.held if name not in held]
    if all_good and released:
        events.append(Event(cell, "released", f"no longer holds {', '.join(released)}", details={"released": released}))
    for identity, culprit in culprits.items():
        if identity not in told.culprits:
            text = "has a " + "\n  ".join(culprit.lines())
            blamed = [result for result in results if result.culprit == culprit]
            events.append(Event(cell, "culprit", text, blamed, {"culprit": culprit.model_dump(mode="json")}))

    # What was told is forgotten only once all images pass, and a culprit only once they pass on the heads.
    return events, CellState(
        failing=bool(broken) or (told.failing and not all_good),
        date=max((latest.night.lock.date for latest in known), default=""),
        held=sorted(held if all_good else {*held, *told.held}),
        culprits=sorted(culprits if all_good and not held else {*culprits, *told.culprits}),
        untested=bool(untested) or (told.untested and not all_good),
        paused=told.paused,
    )


def _slack(date: str, events: Sequence[Event], limit: int) -> dict[str, Any]:
    cells: dict[str, list[str]] = {}
    for event in events:
        cells.setdefault(event.text, []).append(event.cell)
    lines = [f"{'each of ' if len(names) > 1 else ''}{cell_list(names)} {text}" for text, names in cells.items()]
    text = html.escape(printable("\n".join([f"nightly {date}", *lines])), quote=False)
    if len(text.encode("utf-16-le")) > 2 * limit:  # Discord counts an emoji as two
        text = re.sub("&[a-z]*$", "", text.encode("utf-16-le")[: 2 * limit - 2].decode("utf-16-le", "ignore")) + "…"
    return {"text": text, "mrkdwn": False}


def _post(hook: Webhook, date: str, events: Sequence[Event]) -> bool:
    url = hook.url or os.environ.get(hook.url_env or "", "")
    secrets.register(url)
    plain = {"format": 1, "date": date, "events": [event.as_json() for event in events]}
    is_discord = url.partition("?")[0].rstrip("/").endswith("/slack")  # its address for Slack's format
    body = _slack(date, events, _DISCORD_LIMIT if is_discord else _SLACK_LIMIT) if hook.format == "slack" else plain
    with only_warning("notify"):
        if not url.startswith(("http://", "https://")):
            raise NightlyError(f"{hook.url_env or 'url'} holds no HTTP URL")
        reply = retrying(lambda: web.send("POST", url, json=body))
        if not reply.ok:
            raise NightlyError(f"the webhook answered {reply}")
        return True
    return False
