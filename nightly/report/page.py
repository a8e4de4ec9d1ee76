"""The report: one HTML page that needs nothing from the network. Here is its data, and `templates/` has its looks."""

import base64
import hashlib
import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import UTC, timedelta
from pathlib import Path
from typing import NamedTuple

import jinja2

from nightly.config.links import commit_url, compare_url
from nightly.records.queries import RECENT_NIGHTS, Latest
from nightly.records.record import JobId, LastGood, Record, Result, name_some
from nightly.records.words import cell_list, check_name
from nightly.report import plots
from nightly.report.problems import Problem, culprit_link, find_problems
from nightly.report.status import CellRow, Grid, cautions, suites
from nightly.report.terminal import remarks
from nightly.report.timeline import timeline
from nightly.support import secrets, text
from nightly.support.clock import now

_TEMPLATES = Path(__file__).with_name("templates")
_GAP = timedelta(hours=40)  # between two nights, of which one a day is expected
# Months of broken nights must still make a page that a phone can load.
_RECENT_EXCERPT = 8000
_OLD_EXCERPT = 1000
_HAS_ARTICLE = re.compile(r" is held at \S+ since night |; culprit: | is paused: ")

# A sign and its meaning, so that colour never speaks alone.
_MARKS = {
    "built": ("✓", "built"),
    "reused": ("=", "reused"),
    "warned": ("!", "passed, with a warning"),
    "untested": ("?", "tagged without a check that could not run"),
    "held": ("H", "passed on a held source"),
    "failed": ("✕", "failed to build"),
    "rejected": ("▼", "rejected by a check"),
    "withdrawn": ("↶", "withdrawn by a rollback"),
    "paused": ("‖", "paused by a rollback"),
    "blocked": ("⊘", "blocked"),
    "cancelled": ("…", "cancelled"),
    "running": ("▸", "still running"),
}
_BY_WEIGHT = (
    *("failed", "rejected", "withdrawn", "blocked", "cancelled", "never built", "running"),
    *("paused", "untested", "held", "built", "reused"),
)


def render(shown: Grid, title: str, warnings: Sequence[str] = ()) -> str:
    """The page for what `status` has found."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_clean,
    )
    for function in (text.duration, text.size, check_name, commit_url, compare_url, culprit_link, name_some):
        environment.filters[function.__name__] = function
    environment.filters["number"] = lambda value: f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    environment.filters["utc"] = lambda time, form="%Y-%m-%d %H:%M": time.astimezone(UTC).strftime(form)
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    nights = shown.history.nights
    newest_first = nights[::-1]
    newest = {latest.result.job_id: latest for latest in shown.newest}
    articles = _articles(shown, newest)
    page = environment.get_template("page.html").render(
        title=title,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        marks=_MARKS,
        nights=newest_first,
        headline=_headline(shown) if nights else None,
        cautions=list(cautions(shown)),
        suites=list(suites(shown)),
        # A hold and its culprit have an article.
        warnings=[one for one in (*(nights[-1].warnings if nights else ()), *warnings) if not _HAS_ARTICLE.search(one)],
        articles=articles,
        grid=_grid(shown, articles),
        gaps=_gaps(newest_first),
        pulls=[_pull(image.last_good, image.newest) for row in shown.rows for image in row.images if image.last_good],
        timelines=list(itertools.islice(filter(None, map(timeline, newest_first)), RECENT_NIGHTS)),
        rates=plots.cache_plots(nights),
        cached=next(filter(None, map(plots.cached_builds, newest_first)), []),
        benchmarks=plots.benchmark_plots(nights),
        worsened=plots.worsened,
    )
    return page.encode(errors="replace").decode()  # a log can hold half a surrogate pair


def _clean(value: object) -> object:
    """Runs on every value before it is escaped; what a template marked as safe is a subclass, and stays."""
    return secrets.redact(text.printable(value)) if type(value) is str else value


class Article(NamedTuple):
    """A problem as the page shows it, under an anchor that the grid links to."""

    anchor: str
    night: Record
    problem: Problem
    is_current: bool  # no later night has a result for these images


class Headline(NamedTuple):
    """The page's first line."""

    mark: str
    text: str
    facts: list[str]
    held: dict[str, str]  # where each source is held


def _headline(shown: Grid) -> Headline:
    night, results = shown.history.nights[-1], [latest.result for latest in shown.newest]
    passed = list(filter(shown.history.keeps_tags, results))
    untested = sum(bool(result.untested) for result in passed)
    held = {name: hold.label(hold.commit) for result in passed for name, hold in result.held.items()}
    words = f"{len(passed) - untested} of {sum(len(row.images) for row in shown.rows)} images passed"
    if untested:
        words += f", {untested} untested"
    if held:
        words += f", with {', '.join(held)} held"
    cells: dict[str, list[str]] = {}
    for row in shown.rows:
        cells.setdefault(_state_now(shown, row), []).append(row.cell)
    states = sorted(cells.keys() - {"built", "reused"}, key=_BY_WEIGHT.index)
    facts = [f"{state}: {cell_list(cells[state])}" for state in states]
    lapses = list(_lapses(shown, night))
    mark = [*states, "warned" if lapses or not results else "built"][0]
    return Headline("cancelled" if mark == "never built" else mark, words, [*facts, *lapses], held)


def _state_now(shown: Grid, row: CellRow) -> str:
    """The worst that can be said of a cell's newest results, and of what its tags name."""
    states = {"paused"} if row.paused else set()
    for image in row.images:
        states.add(_state(shown, image.newest.night, [image.newest.result]) if image.newest else "never built")
        if image.failing:
            states.add("rejected")
    return min(states, key=_BY_WEIGHT.index)


def _state(shown: Grid, night: Record, results: Sequence[Result]) -> str:
    status = shown.status(night, results)
    return min([status, *(word for result in results for word in remarks(result))], key=_BY_WEIGHT.index)


def _lapses(shown: Grid, night: Record) -> Iterator[str]:
    ran = sum(night.lock.date in row.nights for row in shown.rows)
    if ran < len(shown.rows):
        yield f"{ran} of {len(shown.rows)} cells ran in this night"
    if night.is_alive(now()):
        yield "still running"
    if (age := now() - night.lock.time) > _GAP:
        yield f"no night for {text.duration(age.total_seconds())}"


def _gaps(newest_first: Sequence[Record]) -> dict[str, float]:
    """The nights after which none ran for days, each with those seconds."""
    times = [now(), *(night.lock.time for night in newest_first)]
    pauses = {night.lock.date: later - night.lock.time for night, later in zip(newest_first, times, strict=False)}
    return {date: pause.total_seconds() for date, pause in pauses.items() if pause > _GAP}


def _articles(shown: Grid, newest: dict[JobId, Latest]) -> list[Article]:
    """The nights' problems, newest first. Within a night the current and the worst come first."""
    articles: list[Article] = []
    for age, night in enumerate(reversed(shown.history.nights)):
        current = {job_id for job_id, latest in newest.items() if latest.night is night}
        for is_current in (True, False):
            results = [result for result in night.images if (result.job_id in current) == is_current]
            for problem in find_problems(results, shown.history.is_withdrawn):
                problem.excerpt = _cut(problem, _RECENT_EXCERPT if is_current or age < RECENT_NIGHTS else _OLD_EXCERPT)
                articles.append(Article(f"n{night.lock.date}-{len(articles)}", night, problem, is_current))
    return articles


def _cut(problem: Problem, limit: int) -> str:
    """A compiler's error comes first in its excerpt, and a check's last."""
    excerpt = secrets.redact(problem.excerpt).strip("\n")  # before it is cut, or half of a secret would get through
    if len(excerpt) <= limit:
        return excerpt
    start = excerpt.find(problem.reason) if problem.reason and not problem.check else -1
    return "… " + excerpt[-limit:] if start < 0 else excerpt[start : start + limit] + " …"


def _grid(shown: Grid, articles: Sequence[Article]) -> dict[str, dict[str, tuple[str, str | None]]]:
    """By cell and night, the square's mark, and the anchor of its worst problem."""
    worst: dict[tuple[str, str], str] = {}
    for article in sorted(articles, key=lambda article: article.problem.rank):
        for cell in article.problem.cells:
            worst.setdefault((article.night.lock.date, cell), article.anchor)
    rows: dict[str, dict[str, tuple[str, str | None]]] = {row.cell: {} for row in shown.rows}
    for night in shown.history.nights:
        for cell, results in night.by_cell().items():
            state, anchor = _state(shown, night, results), worst.get((night.lock.date, cell))
            mark = "warned" if anchor and state in ("built", "reused") else state
            rows.setdefault(cell, {})[night.lock.date] = mark, anchor
    return dict(sorted(rows.items()))


class Pull(NamedTuple):
    """A job's current image, and the command that fetches it."""

    good: LastGood
    command: str
    is_newest: bool  # no later result has failed, been withdrawn or been kept from the moving tags


def _pull(good: LastGood, newest: Latest | None) -> Pull:
    """By a name that will not move, if it has one."""
    name = next(filter(None, [*good.result.dated_tags, good.result.reference, *good.result.moving_tags]), "")
    return Pull(good, shlex.join(["docker", "pull", name]), bool(newest and newest.night.lock.date == good.date))
