"""Finds the images that a cell, a night and an image's name stand for."""

from collections.abc import Sequence
from typing import NamedTuple

from nightly.records.record import Result
from nightly.records.records import Records
from nightly.support.errors import UsageError, unknown
from nightly.support.log import logger


class Recorded(NamedTuple):
    """An image that was built, with the night that recorded it."""

    night: str
    result: Result
    digest: str


def recorded_images(
    records: Records, dates: Sequence[str], cell: str, night: str | None, image: str | None
) -> list[Recorded]:
    """A cell's images in that night. Without one, each is the last that passed, or else the newest that was built."""
    cells: set[str] = set()
    newest: dict[str, tuple[str, Result]] = {}
    for date in [night] if night else reversed(dates):
        by_cell = record.by_cell() if (record := records.night(date) if night else records.find_night(date)) else {}
        cells |= by_cell.keys()
        for result in by_cell.get(cell, ()):
            newest.setdefault(result.image, (date, result))
        if image in newest or (newest and not image):
            break
    if not newest:
        raise UsageError(unknown("cell", cell, cells) + (f" (in night {night})" if night else ""))
    if image and image not in newest:
        raise UsageError("--image: " + unknown("image", image, newest))
    chosen, missing = [], []
    for name in [image] if image else newest:
        date, result = newest[name]
        good = None if night else records.last_good_now(result.job_id)
        if good and good.result.digest:
            if result.finished and result.digest != good.result.digest and date > good.date:
                outcome = "withdrawn" if records.is_withdrawn(result.digest) else result.status
                logger.warning(
                    f"{name} is taken from night {good.date}, its last good one; in night {date} it was {outcome}"
                )
            chosen.append(Recorded(good.date, good.result, good.result.digest))
        elif result.digest:
            chosen.append(Recorded(date, result, result.digest))
        else:
            missing.append(f"night {date} made no image {name} for {cell}: its status is {result.status}")
    if not chosen:
        raise UsageError("\n".join(missing))
    for message in missing:
        logger.warning(message)
    return chosen


def image_to_export(images: Sequence[Recorded], records: Records, night: str | None) -> Recorded:
    """The one image that no other is built on. One that did not pass must be asked for by its night."""
    needed = {name for found in images for name in found.result.inputs.needs}
    final = [found for found in images if found.result.image not in needed]
    if len(final) != 1:
        names = ", ".join(found.result.image for found in images)
        raise UsageError(f"the cell has several images; choose one of {names} with --image")
    date, result, digest = final[0]
    if not result.good or records.is_withdrawn(digest):
        what = f"{result.image} of night {date} was {'withdrawn' if result.good else result.status}"
        if not night:
            raise UsageError(f"{what}, and it has no good night; `--night {date}` exports it all the same")
        logger.warning(what)
    return final[0]
