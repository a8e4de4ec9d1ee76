"""The report: one HTML page that needs nothing from the network."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from nightly.report import charts, history
from nightly.store.record import Record
from nightly.support import secrets, text

_TEMPLATES = Path(__file__).with_name("templates")


def render(nights: Sequence[Record], title: str) -> str:
    """`nights` are merged records, oldest first."""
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
    }
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    troubles = [history.troubles(night, age) for age, night in enumerate(reversed(nights))]
    page = environment.get_template("page.html").render(
        title=title,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        marks=history.MARKS,
        nights=nights[::-1],
        troubles=troubles,
        grid=history.grid(nights[::-1], troubles),
        sources=history.sources(nights),
        pulls=history.pulls(nights),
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
