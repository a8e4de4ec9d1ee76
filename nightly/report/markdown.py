"""Locks and records as Markdown, for step summaries and pull request comments."""

import re
from collections.abc import Iterable, Iterator, Sequence

from nightly.config.lock import Lock, commit_url
from nightly.records.record import Record
from nightly.report import terminal
from nightly.report.problems import Problem, culprit_lines, culprit_link
from nightly.support.secrets import redact
from nightly.support.text import duration, printable

_MARKS = {"built": "✅", "reused": "✅", "failed": "❌", "rejected": "❌"}
_CUT = "\n\n*Cut to fit. `nightly report` and `nightly logs` have the rest.*\n"


def escape(text: str) -> str:
    """The text as one line that Markdown shows as it is, with no link, mention or markup."""
    plain = " ".join(printable(redact(text)).split())
    return re.sub(r"[&<>\[\]`*|\\~$#@!]|(?<!\w)_|_(?!\w)|:(?=//)", lambda found: f"&#{ord(found[0])};", plain)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"\n{fence}text\n{printable(redact(text))}\n{fence}\n\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}\n"
    yield from (f"| {' | '.join(row)} |\n" for row in rows)


def _fitted(parts: Iterable[str], limit: int) -> str:
    """Joins as many whole parts as fit in `limit` bytes, so that a cut leaves no code block open."""
    kept: list[str] = []
    room = limit - len(_CUT)
    for part in parts:
        if (room := room - len(part.encode())) < 0:
            return "".join(kept) + _CUT
        kept.append(part)
    return "".join(kept)


def _sources(lock: Lock) -> Iterator[str]:
    rows = []
    for name, source in lock.sources.items():
        url = commit_url(source)
        commit = f"[{source.short}]({url})" if url else source.commit
        patches = f" with {escape(source.patch_label)}" if source.patch_label else ""
        rows.append((escape(name), escape(source.version or ""), commit + patches))
    if rows:
        yield from _table(("Source", "Version", "Commit"), rows)
    yield from (f"\n⚠️ {escape(error)}\n" for error in lock.errors.values())


def _paragraph(problem: Problem) -> str:
    culprit = problem.culprit
    details = "\n".join(
        filter(None, [problem.excerpt, *terminal.hints(problem), *(culprit_lines(culprit) if culprit else ())])
    )
    link = f" ([the culprit]({url}))" if culprit and (url := culprit_link(culprit)) else ""
    return f"\n**{escape(problem.title)}**{link}\n" + (_fenced(details) if details else "")


def of_lock(lock: Lock, limit: int) -> str:
    """A lock's sources, in at most `limit` bytes."""
    return _fitted(
        [f"## Night {lock.date}\n", *_sources(lock), *(f"\n⚠️ {escape(text)}\n" for text in lock.warnings)], limit
    )


def of_record(record: Record, limit: int) -> str:
    """A record's problems, results, sources, notes and tags, in at most `limit` bytes."""

    def parts() -> Iterator[str]:
        yield f"## Night {record.lock.date}: {escape(terminal.tally(record))}\n"
        yield from map(_paragraph, terminal.failures_and_holds(record))
        why = terminal.reasons(record)
        rows = (
            (
                *map(escape, result.job_id),
                f"{_MARKS.get(status := terminal.status_text(result), '⚠️')} {status}",
                duration(result.seconds) if result.seconds else "",
                terminal.cache_text(result),
                terminal.pull_text(result),
                escape(terminal.checks_text(result)),
                escape(why[result.job_id][:300]),
            )
            for result in sorted(record.images, key=lambda result: result.good)
        )
        if record.images:
            yield from _table(("Cell", "Image", "Status", "Time", "ccache", "To pull", "Checks", "Why"), rows)
        yield from _sources(record.lock)
        yield "\n"
        yield from (f"- {escape(note)}\n" for note in (*terminal.notes(record), *record.warnings))
        if tags := dict.fromkeys(tag for result in record.images for tag in result.tags):
            yield _fenced("\n".join(tags))

    return _fitted(parts(), limit)
