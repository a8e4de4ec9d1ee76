"""Outputs, step summaries and annotations of GitHub Actions."""

import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from nightly.config.lock import Lock
from nightly.records.record import Record
from nightly.report import console, markdown, terminal
from nightly.report.problems import culprit_lines

SUMMARY_LIMIT = 1 << 20  # over this, GitHub shows none of it
COMMENT_LIMIT = 65_000


def _append(variable: str, text: Callable[[Path], str]) -> None:
    if name := os.environ.get(variable):
        try:
            with Path(name).open("a", encoding="utf-8") as file:
                file.write(text(Path(name)))
        except OSError as error:
            console.err(f"warning: cannot write {variable}: {error}")


def write_outputs(values: Mapping[str, str]) -> None:
    """Sets outputs of the workflow's step."""

    def entry(name: str, value: str) -> str:
        end = uuid.uuid4().hex
        return f"{name}<<{end}\n{value}\n{end}\n" if "\n" in value or "\r" in value else f"{name}={value}\n"

    _append("GITHUB_OUTPUT", lambda _: "".join(entry(*item) for item in values.items()))


def publish_lock(lock: Lock) -> None:
    """Sets a lock's commits, versions, vars and date as outputs, and adds it to the step's summary."""
    values = dict(lock.vars)
    for key, source in lock.sources.items():
        name = re.sub(r"[^\w-]", "_", key, flags=re.ASCII) if "@" in key else key  # a ref may hold `=` or `<<`
        values |= {f"{name}-commit": source.commit, f"{name}-version": source.version or ""}
    write_outputs(values | {"date": lock.date})
    _append("GITHUB_STEP_SUMMARY", lambda path: markdown.of_lock(lock, SUMMARY_LIMIT - path.stat().st_size))


def publish_record(record: Record) -> None:
    """Adds a record to the step's summary, and annotates its failures and holds."""
    _append("GITHUB_STEP_SUMMARY", lambda path: markdown.of_record(record, SUMMARY_LIMIT - path.stat().st_size))
    for problem in terminal.failures_and_holds(record):
        lines = [problem.title, problem.excerpt, *(culprit_lines(problem.culprit) if problem.culprit else ())]
        annotate("\n".join(filter(None, lines)), "error" if problem.is_failure else "warning")


def annotate(message: str, level: Literal["error", "warning"] = "error") -> None:
    """Shows a message at the top of the workflow's run."""
    if console.on_github():
        escaped = console.safe(message)[:4000].replace("%", "%25").replace("\n", "%0A")
        sys.stderr.write(f"::{level} title=nightly::{escaped}\n")
