"""Ends a command that has a record to show."""

from pathlib import Path

import typer

from nightly.cli.options import DEFAULT_STATE
from nightly.night.workspace import Workspace
from nightly.records.record import REPRODUCIBLE, Record
from nightly.report import console, github, markdown, terminal
from nightly.report.problems import next_steps, steps_text
from nightly.support import stop
from nightly.support.files import write_atomic
from nightly.support.log import logger


def conclude(space: Workspace, record: Record, as_json: bool, summary: Path | None) -> None:
    """Prints the record in every form that was asked for, then what to run next, and exits with its code."""
    github.publish_record(record)
    if summary:
        try:
            write_atomic(summary, markdown.of_record(record, github.COMMENT_LIMIT))
        except OSError as error:
            logger.warning(f"cannot write {summary}: {error.strerror}")
    if as_json:
        for problem in terminal.failures_and_holds(record):
            console.err(f"\n{terminal.problem_text(problem)}")
        console.out_json(record.model_dump(mode="json"))
    else:
        terminal.print_record(record)
    all_good = all(result.good for result in record.images)
    if not all_good:
        steps = next_steps(record.images, record.lock.date, space.store.records, same_workspace(space))
        (console.err if as_json else console.out)(f"\n{steps_text(steps)}")
    if stop.requested():
        raise typer.Exit(stop.exit_code())
    differs = any(c.name == REPRODUCIBLE and c.status == "failed" for result in record.images for c in result.checks)
    raise typer.Exit(int(differs or not all_good))


def same_workspace(space: Workspace) -> list[str]:
    """The options that lead another command to this configuration and these records."""
    words = [word for path in space.configs or () for word in ("-c", str(path))]
    words += ["--state", str(space.state_folder)] if space.state_folder != DEFAULT_STATE else []
    words += ["--registry", space.registry] if space.registry else []
    words += ["--no-push"] if space.no_push else []
    return words + (["--scope", space.store.scope] if space.store.scope else [])
