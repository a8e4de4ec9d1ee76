"""The report: one HTML page that needs nothing from the network."""

import base64
import hashlib
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from nightly.report import charts, page_tables, problems, recent
from nightly.store.record import JobId, Record
from nightly.support import secrets, text

_TEMPLATES = Path(__file__).with_name("templates")


def render(
    nights: Sequence[Record],
    title: str,
    jobs: Collection[JobId] | None = None,
    is_withdrawn: page_tables.IsWithdrawn = lambda digest: False,
    warnings: Sequence[str] = (),
) -> str:
    """The page for these nights, which come oldest first. `jobs` are the configuration's, if there is one."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_clean,
    )
    environment.filters |= {
        "duration": text.duration,
        "size": text.size,
        "number": lambda value: f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}",
        "utc": _utc,
        "check_name": problems.check_name,
        "culprit_link": problems.culprit_link,
    }
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    newest = recent.newest_results(nights, jobs)
    articles = page_tables.articles(nights[::-1], newest, is_withdrawn)
    results = [latest.result for latest in newest.values()]
    page = environment.get_template("page.html").render(
        title=title,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        marks=page_tables.MARKS,
        nights=nights[::-1],
        total=len(results),
        passed=sum(result.good and not is_withdrawn(result.digest) for result in results),
        held=list(dict.fromkeys(name for result in results for name in result.held)),
        warnings=[*(nights[-1].warnings if nights else ()), *warnings],
        articles=articles,
        grid=page_tables.grid(nights[::-1], articles),
        sources=page_tables.sources(nights),
        pulls=page_tables.pulls(nights, newest, is_withdrawn),
        timelines=charts.timelines(nights),
        rates=charts.cache_rates(nights),
        cached=next((found for night in reversed(nights) if (found := charts.cached_builds(night))), []),
        benchmarks=charts.benchmarks(nights),
    )
    return page.encode(errors="replace").decode()  # a log can hold half a surrogate pair


def _utc(time: datetime, form: str = "%Y-%m-%d %H:%M") -> str:
    return time.astimezone(UTC).strftime(form)


def _clean(value: object) -> object:
    """Runs on every value before it is escaped; what a template marked as safe is a subclass, and stays."""
    return secrets.redact(text.printable(value)) if type(value) is str else value
