"""Nights in memory, as the views and the webhooks find them."""

from datetime import timedelta

from nightly.records.record import Record
from tests.helpers.nights import lock

MARKUP = "<img src=x> [link](x) ``` 100% | @team"


def hours_later(project, day, hours):
    return project.lock(lock(project, day).time + timedelta(hours=hours), {"up": 100 * day + hours})


def broken_night(project, day):
    project.engine.compiles = lambda order: False
    record = project.run(lock(project, day))
    project.engine.compiles = lambda order: True
    return record


def amended(project, record, **fields):
    """Stores the run again with these fields on each result, as recovery does."""
    later = record.updated + timedelta(seconds=1)
    again = Record(
        lock=record.lock, images=[result.model_copy(update={"finished": later, **fields}) for result in record.images]
    )
    project.registry.store().records.add_run(again)
    return again
