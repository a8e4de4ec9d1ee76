"""Ends a command that has a record to show."""

from pathlib import Path

import typer

from nightly.report import console, github, markdown, terminal
from nightly.store.record import REPRODUCIBLE, Record
from nightly.support import stop
from nightly.support.files import write_atomic


def conclude(record: Record, as_json: bool, summary: Path | None) -> None:
    """Prints the record in every form that was asked for, and exits with its code."""
    github.publish_record(record)
    if summary:
        try:
            write_atomic(summary, markdown.of_record(record, github.COMMENT_LIMIT))
        except OSError as error:
            console.err(f"warning: cannot write {summary}: {error.strerror}")
    if as_json:
        terminal.print_problems(record, to_stderr=True)
        console.out_json(record.model_dump(mode="json"))
    else:
        terminal.print_record(record)
    if stop.requested():
        raise typer.Exit(stop.exit_code())
    differs = any(c.name == REPRODUCIBLE and c.status == "failed" for result in record.images for c in result.checks)
    raise typer.Exit(int(differs or not all(result.good for result in record.images)))
