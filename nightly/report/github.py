"""What goes to GitHub: outputs, annotations, and Markdown for step summaries and comments on pull requests.

Markdown comes in parts, and is cut only between them, so that a cut leaves no code block open.
"""

import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from nightly.config.links import commit_url
from nightly.config.lock import Lock
from nightly.records.record import Record
from nightly.report import console, terminal
from nightly.report.problems import culprit_link, failures_and_holds
from nightly.support.errors import only_warning
from nightly.support.files import write_atomic
from nightly.support.secrets import redact
from nightly.support.text import printable

_SUMMARY_LIMIT = 1 << 20  # over this, GitHub shows none of it
_COMMENT_LIMIT = 65_000
_CUT = "\n\n*Cut to fit. `nightly report` and `nightly logs` have the rest.*\n"


def write_outputs(values: Mapping[str, str]) -> None:
    """Sets outputs of the workflow's step."""
    if path := os.environ.get("GITHUB_OUTPUT"):
        with only_warning("write GITHUB_OUTPUT"), open(path, "a", encoding="utf-8") as file:
            for name, value in values.items():
                end = uuid.uuid4().hex
                file.write(
                    f"{name}<<{end}\n{value}\n{end}\n" if "\n" in value or "\r" in value else f"{name}={value}\n"
                )


def publish_lock(lock: Lock) -> None:
    """Sets a lock's commits, versions, vars and date as outputs, and adds it to the step's summary."""
    values = dict(lock.vars)
    for key, source in lock.sources.items():
        name = re.sub(r"[^\w-]", "_", key, flags=re.ASCII) if "@" in key else key  # a ref may hold `=` or `<<`
        values |= {f"{name}-commit": source.commit, f"{name}-version": source.version or ""}
    write_outputs(values | {"date": lock.date})
    _add_to_summary([f"## Night {lock.date}\n", *_sources(lock), *map(_warning, lock.warnings)])


def publish_record(record: Record, options: Sequence[str] = ()) -> None:
    """Adds a record to the step's summary, and annotates its failures and holds."""
    _add_to_summary(record_markdown(record, options))
    for problem in failures_and_holds(record):
        lines = [problem.title, problem.excerpt, *problem.culprit_lines]
        console.annotate("error" if problem.is_failure else "warning", "\n".join(filter(None, lines)))


def write_comment(path: Path, parts: Iterable[str]) -> None:
    """Writes as much Markdown as a comment on a pull request can hold."""
    with only_warning(f"write {path}"):
        write_atomic(path, _fitted(parts, _COMMENT_LIMIT))


def _add_to_summary(parts: Iterable[str]) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with only_warning("write GITHUB_STEP_SUMMARY"), open(path, "a", encoding="utf-8") as file:
            file.write(_fitted(parts, _SUMMARY_LIMIT - os.path.getsize(path)))


def _fitted(parts: Iterable[str], limit: int) -> str:
    """Joins as many whole parts as fit in `limit` bytes."""
    text = ""
    room = limit - len(_CUT)
    for part in parts:
        room -= len(part.encode())
        if room < 0:
            return text + _CUT
        text += part
    return text


def plan_markdown(record: Record) -> Iterator[str]:
    """What `build` would do, and with which sources."""
    yield f"## Plan for night {_escape(terminal.headline(record))}\n"
    yield from _table(terminal.PLAN_HEADER, [map(_escape, row) for row in terminal.plan_rows(record)])
    yield from _sources(record.lock)


def record_markdown(record: Record, options: Sequence[str] = ()) -> Iterator[str]:
    """A record's problems, results, sources, notes and tags. The worst comes first, since a cut takes the end."""
    yield f"## Night {_escape(terminal.headline(record))}\n"
    for problem in failures_and_holds(record):
        url = problem.culprit and culprit_link(problem.culprit)
        link = f" ([the culprit]({url}))" if url else ""
        details = "\n".join(filter(None, [problem.excerpt, *terminal.details(problem, record, options)]))
        yield f"\n**{_escape(problem.title)}**{link}\n{_fenced(details)}"
    plain_rows = terminal.result_rows(record, reason_width=300)
    rows = []
    for result in sorted(record.images, key=lambda result: (result.good, not terminal.remarks(result))):
        mark = "✅" if result.good and not terminal.remarks(result) else "⚠️"
        if result.status in ("failed", "rejected"):
            mark = "❌"
        cell, image, status, *rest = map(_escape, plain_rows[result.job_id])
        rows.append((cell, image, f"{mark} {status}", *rest))
    yield from _table(terminal.RESULT_HEADER, rows)
    yield from _sources(record.lock)
    yield "\n"
    for note in (*terminal.notes(record), *record.warnings):
        yield f"- {_escape(note)}\n"
    yield _fenced(terminal.tags(record))


def _sources(lock: Lock) -> Iterator[str]:
    rows = []
    for name, source in lock.sources.items():
        url = commit_url(source)
        commit = f"[{source.revision[:7]}]({url})" if url else source.commit
        patches = f" with {_escape(source.patch_label)}" if source.patch_label else ""
        rows.append((_escape(name), _escape(source.version or ""), commit + patches))
    yield from _table(("Source", "Version", "Commit"), rows)
    yield from map(_warning, lock.errors.values())


def _table(header: console.Row, rows: Iterable[Iterable[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return [f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}\n", *lines] if lines else []


def _warning(text: str) -> str:
    return f"\n⚠️ {_escape(text)}\n"


def _escape(text: str) -> str:
    """The text as one line that Markdown shows as it is, with no link, mention or markup."""
    plain = " ".join(printable(redact(text)).split())
    return re.sub(r"[&<>\[\]`*|\\~$#@!]|(?<!\w)_|_(?!\w)|:(?=//)", lambda found: f"&#{ord(found[0])};", plain)


def _fenced(text: str) -> str:
    fence = "```"
    while fence in text:
        fence += "`"
    return f"\n{fence}text\n{printable(redact(text))}\n{fence}\n\n" if text else ""
