"""Tells webhooks when a cell starts failing or recovers."""

import html
import os
from collections.abc import Callable, Sequence
from typing import Any

from nightly.config.model import Webhook
from nightly.config.project import Project
from nightly.store.notes import CellState
from nightly.store.record import Record, Result
from nightly.store.records import Records
from nightly.support import secrets, stop, web
from nightly.support.errors import NightlyError
from nightly.support.retry import retrying
from nightly.support.text import slug


def notify(project: Project, records: Records, record: Record, warn: Callable[[str], None]) -> None:
    """What was told is remembered only once a webhook has taken it, so a lost message comes the next night."""
    if not project.config.notify or records.scope or not record.images or stop.requested():
        return
    try:
        events = _events(project, records, record)
        if events and any([_post(hook, record, events, warn) for hook in project.config.notify]):  # noqa: C419
            for event in events:
                state = CellState(failing=event["event"] == "failing", date=record.lock.date)
                records.write(f"cell-{slug(event['cell'])}", state)
    except (NightlyError, OSError) as error:
        warn(f"could not notify: {error}")


def _events(project: Project, records: Records, record: Record) -> list[dict[str, Any]]:
    whole_night, this_run = records.night(record.lock.date).by_cell(), record.by_cell()
    events = []
    for cell in {cell.name: cell for cell in project.cells if cell.name in this_run}.values():
        results: Sequence[Result] = whole_night.get(cell.name, [])
        broken = [result for result in results if result.status in ("failed", "rejected", "blocked")]
        complete = {result.image for result in results if result.good} >= set(project.images_of(cell))
        told = records.read(CellState, f"cell-{slug(cell.name)}") or CellState(failing=False, date="")
        if (broken or complete) and bool(broken) != told.failing and told.date <= record.lock.date:
            images = [result.model_dump(include={"image", "status", "reason"}) for result in broken]
            events.append({"cell": cell.name, "event": "failing" if broken else "recovered", "images": images})
    return events


def _slack(date: str, events: list[dict[str, Any]]) -> dict[str, Any]:
    lines = [f"nightly {date}"]
    for event in events:
        cause = "".join(f": {i['image']} {i['status']}, {i['reason'][:300]}" for i in event["images"][:1])
        lines.append(f"{event['cell']} {'is failing' if event['images'] else 'has recovered'}{cause}")
    return {"text": html.escape("\n".join(lines)[:30_000], quote=False), "mrkdwn": False}


def _post(hook: Webhook, record: Record, events: list[dict[str, Any]], warn: Callable[[str], None]) -> bool:
    url = hook.url or os.environ.get(hook.url_env or "", "")
    secrets.register(url)
    date = record.lock.date
    body = _slack(date, events) if hook.format == "slack" else {"format": 1, "date": date, "events": events}
    try:
        if not url.startswith(("http://", "https://")):
            raise NightlyError(f"{hook.url_env or 'url'} holds no HTTP URL")
        if not (reply := retrying(lambda: web.send("POST", url, json=body))).ok:
            raise NightlyError(f"the webhook answered {reply}")
    except NightlyError as error:
        warn(f"could not notify: {error}")
        return False
    return True
