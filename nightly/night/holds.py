"""Lets a later run of a night start from the holds that the night has made."""

from nightly.config.lock import Lock
from nightly.store.records import Records


def carried_over(records: Records, lock: Lock) -> Lock:
    """The lock with the holds of its recorded night, in each cell where both began with the same commits.

    So a workflow's cell jobs take over what `--shared only` has held, and a job that is run again finds its own tags.
    """
    if not (night := records.find_night(lock.date)):
        return lock
    for cell in night.lock.cells:
        view, recorded = lock.for_cell(cell), night.lock.for_cell(cell)
        heads = {name: source.commit for name, source in recorded.sources.items()}
        heads |= {name: hold.head for name, hold in recorded.held.items() if name in heads}
        if recorded.held and not view.held and heads == {name: source.commit for name, source in view.sources.items()}:
            sources = {name: recorded.sources[name] for name in recorded.held if name in recorded.sources}
            bases = {name: recorded.bases[name] for name in recorded.held if name in recorded.bases}
            update = {"sources": view.sources | sources, "bases": view.bases | bases, "held": recorded.held}
            lock = lock.with_cell(cell, view.model_copy(update=update))
    return lock
