"""Posts each cell's news to the webhooks. News counts as told to a webhook only once that one has taken it."""

import html
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from nightly.config.lock import night_name
from nightly.config.model import Webhook
from nightly.config.project import Project
from nightly.notify.news import CellNews, Event
from nightly.plan.select import project_jobs
from nightly.records import kinds
from nightly.records.kinds import CellState, Pause
from nightly.records.loading import load_history
from nightly.records.record import Record
from nightly.records.records import read_latest_results
from nightly.records.store import Store
from nightly.records.words import cell_list
from nightly.support import secrets, stop, web
from nightly.support.clock import now
from nightly.support.errors import NightlyError, only_warning
from nightly.support.retry import retrying
from nightly.support.text import printable

_SLACK_LIMIT, _DISCORD_LIMIT = 30_000, 2000


def notify(project: Project, store: Store, record: Record) -> None:
    """Posts the news of a run's cells."""
    _tell(project, store, record.lock.date, record.by_cell())


def of_pauses(project: Project, store: Store, pauses: Sequence[Pause]) -> None:
    """Posts the news of the cells that were rolled back or resumed."""
    _tell(project, store, night_name(now()), [pause.cell for pause in pauses])


def _tell(project: Project, store: Store, date: str, cells: Collection[str]) -> None:
    if not project.config.notify or store.scope or store.is_scratch or stop.requested():
        return
    with only_warning("notify"):
        news = _news(project, store, cells)
        failed = []
        for place, hook in enumerate(project.config.notify):
            wanted = _events_for(hook, place, news)
            if wanted and not _post(hook, date, wanted):
                failed.append(place)
        if len(failed) == len(project.config.notify):
            return  # it is still news to all, and to any that take their place
        for cell, told in news.items():
            state = cell.state(told)
            state.behind = {place: _known_to(place, told) for place in failed}
            if _is_worth_storing(project, state, told):
                store.records.write(kinds.CELL, kinds.cell_id(cell.cell), state)


def _news(project: Project, store: Store, cells: Collection[str]) -> dict[CellNews, CellState]:
    """How each cell is doing, with what the webhooks were last told of it."""
    store.records.refresh()
    jobs = [job_id for job_id in project_jobs(project) if job_id.cell in cells]
    history, newest = load_history(store, jobs, recent=1), read_latest_results(store.records, jobs)
    news = {}
    for cell in dict.fromkeys(job_id.cell for job_id in jobs):
        own = [job_id for job_id in jobs if job_id.cell == cell]
        now_is = CellNews(project.config, history, own, list(filter(None, map(newest.get, own))))
        told = store.records.read(kinds.CELL, kinds.cell_id(cell)) or CellState(failing=False, date="")
        if now_is.date >= told.date:  # an older night's news is out of date
            news[now_is] = told
    return news


def _events_for(hook: Webhook, place: int, news: dict[CellNews, CellState]) -> list[Event]:
    events = [event for cell, told in news.items() for event in cell.events(_known_to(place, told))]
    return [event for event in events if event.kind in hook.events]


def _is_worth_storing(project: Project, state: CellState, told: CellState) -> bool:
    """An ordinary night changes nothing but the date and what was published."""
    is_heard = any("published" in hook.events for hook in project.config.notify)
    ignored = {"date"} if is_heard else {"date", "published"}
    return state.model_dump(exclude=ignored) != told.model_dump(exclude=ignored)


def _known_to(place: int, told: CellState) -> CellState:
    """A webhook goes by its place in the list, so that it catches up when a wrong address is corrected."""
    return told.behind.get(place, told).model_copy(update={"behind": {}})


def _run_link() -> str | None:
    """The page of this run on GitHub, GitLab, Jenkins or Buildkite."""
    env = os.environ
    if "GITHUB_RUN_ID" in env:
        return f"{env.get('GITHUB_SERVER_URL')}/{env.get('GITHUB_REPOSITORY')}/actions/runs/{env['GITHUB_RUN_ID']}"
    return next(filter(None, map(env.get, ("CI_JOB_URL", "BUILD_URL", "BUILDKITE_BUILD_URL"))), None)


def _slack(date: str, events: Sequence[Event], limit: int) -> dict[str, Any]:
    cells: dict[str, list[str]] = {}
    for event in events:
        cells.setdefault(event.text, []).append(event.cell)
    lines = [f"{'each of ' if len(names) > 1 else ''}{cell_list(names)} {text}" for text, names in cells.items()]
    commands = [f"next: {event.details['next']}" for event in events if "next" in event.details]
    title = " ".join(filter(None, ["nightly", date, _run_link()]))
    text = html.escape(printable("\n".join([title, *lines, *commands[:1]])), quote=False)
    if len(text.encode("utf-16-le")) > 2 * limit:  # Discord counts an emoji as two
        text = re.sub("&[a-z]*$", "", text.encode("utf-16-le")[: 2 * limit - 2].decode("utf-16-le", "ignore")) + "…"
    return {"text": text, "mrkdwn": False}


def _post(hook: Webhook, date: str, events: Sequence[Event]) -> bool:
    url = hook.url or os.environ.get(hook.url_env or "", "")
    secrets.register(url)
    plain = {"format": 1, "date": date, "run": _run_link(), "events": [event.as_json() for event in events]}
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
