"""Ends a command that has a record to show."""

from pathlib import Path

import typer

from nightly.cli.options import Space, same_workspace
from nightly.records.record import REPRODUCIBLE, Record
from nightly.report import console, github, problems, terminal
from nightly.support import stop


def conclude(space: Space, record: Record, summary: Path | None, *, as_json: bool) -> None:
    """Prints the record in every form that was asked for, then what to run next, and exits with its code."""
    options = same_workspace(space, space.store.scope)
    github.publish_record(record, options)
    if summary:
        github.write_comment(summary, github.record_markdown(record, options))
    show = console.err if as_json else console.out
    if as_json:
        for problem in problems.failures_and_holds(record):
            show(f"\n{terminal.problem_text(problem, record, options)}")
        console.out_json(record.model_dump(mode="json"))
    else:
        terminal.print_record(record, options)
    all_good = all(result.ended_well for result in record.images)
    if not all_good:
        show("\n" + problems.next_steps(record.images, record.lock.date, space.store, options))
    if stop.requested():
        raise typer.Exit(stop.exit_code())
    checks = [check for result in record.images for check in result.checks]
    if not all_good or any(check.name == REPRODUCIBLE and check.status == "failed" for check in checks):
        raise typer.Exit(1)
