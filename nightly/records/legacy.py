"""Works out, as they are read, what earlier releases did not store in a result. Nothing else knows of those."""

from nightly.records.kinds import Forced, Pause
from nightly.records.record import JobId, LastGood, Record, Result


def is_incomplete(result: Result) -> bool:
    """Whether an earlier release wrote it."""
    return result.locked_bases is None


def complete_run(run: Record) -> None:
    """Gives each result its bases, which the run's lock has, and its parents, which come before it in the run."""
    earlier: dict[tuple[JobId, str | None], Result] = {}
    for result in filter(is_incomplete, run.images):
        result.locked_bases = run.lock.for_cell(result.cell).bases
        for image, key in result.inputs.needs.items():
            parent = earlier.get((JobId(result.cell, image), key))
            if parent and parent.digest:
                result.parents = result.parents | parent.lineage()
                result.parent_generations = result.parent_generations | parent.generations
        earlier[result.job_id, result.key] = result


def complete_note(note: LastGood, forced: Forced | None, night: Record | None) -> LastGood:
    """A note with its generation, which had a document of its own, and with what its night's record adds."""
    result = note.result.model_copy()
    result.refreshed = note.refreshed
    if forced and not result.cache_bust:
        result.cache_bust, result.refreshed = forced.cache_bust, max(note.refreshed, forced.date)
    for same in night.images if night else ():
        if (same.job_id, same.digest) == (result.job_id, result.digest):
            result.locked_bases, result.parents = same.locked_bases, same.parents
            result.parent_generations = same.parent_generations
    return note.model_copy(update={"result": result})


def withdrawn_commits(pause: Pause) -> set[str]:
    """The marks of a rollback's commits, for which it stored no document."""
    return {good.result.commits_mark for good in pause.left} - {good.result.commits_mark for good in pause.restored}
