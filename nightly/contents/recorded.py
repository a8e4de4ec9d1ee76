"""Finds the recorded images that a command means: those of a cell, or the one behind a tag or digest."""

from collections.abc import Sequence
from typing import NamedTuple

from nightly.records.history import History
from nightly.records.record import Result
from nightly.records.records import Records
from nightly.records.store import Store
from nightly.support.errors import UsageError, logger
from nightly.support.reference import DIGEST, TAG, tag_of

_BUILD_LABEL = "nightly.build"


class Recorded(NamedTuple):
    """An image that was built, with the night that recorded it."""

    night: str
    result: Result
    digest: str


def recorded_images(
    records: Records, history: History, cell: str, night: str | None, image: str | None
) -> list[Recorded]:
    """A cell's images in that night. Without one, each is the last that passed, or else the newest that was built."""
    record, results = records.night_with(cell, image, night)
    date = record.lock.date
    chosen, missing = [], []
    for result in results:
        good = None if night else history.current(result.job_id)
        if good:
            if result.finished and result.digest != good.digest and date > good.date:
                outcome = history.why_not(result) or result.status
                taken = f"{result.image} is taken from night {good.date}, its last good one"
                logger.warning(f"{taken}; in night {date} it was {outcome}")
            chosen.append(Recorded(good.date, good.result, good.digest))
        elif result.digest:
            chosen.append(Recorded(date, result, result.digest))
        else:
            missing.append(f"night {date} made no image {result.image} for {cell}: its status is {result.status}")
    if not chosen:
        raise UsageError("\n".join(missing))
    for message in missing:
        logger.warning(message)
    return chosen


def image_to_export(images: Sequence[Recorded], records: Records, history: History, night: str | None) -> Recorded:
    """The one image that no other is built on. One that did not pass must be asked for by its night."""
    needed = {name for found in images for name in found.result.inputs.needs}
    final = [found for found in images if found.result.image not in needed]
    if len(final) != 1:
        names = ", ".join(found.result.image for found in images)
        raise UsageError(f"the cell has several images; choose one of {names} with --image")
    date, result, _ = final[0]
    if why_not := history.why_not(result):
        what = f"{result.image} of night {date} was {why_not}"
        if not night:
            raise UsageError(f"{what}, and no image of it stands; `--night {date}` exports it all the same")
        logger.warning(what)
    return final[0] if night or result.checks else _last_proven(final[0], records, history)


def _last_proven(image: Recorded, records: Records, history: History) -> Recorded:
    """An image without checks is proven only by those that are built on it, so all of these must have passed."""
    cell, name = job_id = image.result.job_id
    for date in reversed([date for date in records.dates() if date <= image.night]):
        night = records.find_night(date)
        result = night.find(job_id) if night else None
        if not (night and result and result.digest):
            continue
        proof = {name: result}
        for other in night.by_cell()[cell]:  # each comes after those that it needs
            if proof.keys() & other.inputs.needs.keys():
                proof[other.image] = other
        if all(map(history.stands, proof.values())):
            if result.digest != image.digest:
                logger.warning(f"{name} is taken from night {date}, the last in which all that needs it passed")
            return Recorded(date, result, result.digest)
    raise UsageError(
        f"what is built on {name} has not passed in any night; `--night {image.night}` exports it all the same"
    )


def recorded_image(store: Store, images: list[str], reference: str) -> Recorded | None:
    """The newest result that has this image, of the night that gave it the tag if there is one.

    The host and the namespace do not count, since a cluster may pull from a mirror.
    """
    name, _, tag = DIGEST.sub("", reference).rstrip("@").rpartition("/")[2].partition(":")
    named = [image for image in images if store.images.name(image).rpartition("/")[2] == name]
    wanted = [*DIGEST.findall(reference), tag or name][0]
    for image in named or images:
        if (DIGEST.fullmatch(wanted) or TAG.fullmatch(wanted)) and (digest := store.images.digest(image, wanted)):
            return _newest_result(store, image, digest, tag if named else wanted.removeprefix(digest))
    if ":" in reference:
        raise UsageError(f"no image of the project is {reference}; it may have been pruned")
    return None  # a bare word is more likely a cell than a tag


def _newest_result(store: Store, image: str, digest: str, tag: str) -> Recorded:
    own_tag = store.images.labels(image, digest).get(_BUILD_LABEL)  # a node may name one platform of an index
    newest = None
    dates = sorted(store.records.dates(), key=lambda date: (date in tag, date), reverse=True)
    for night in filter(None, map(store.records.find_night, dates)):
        for result in reversed(night.results):
            is_its_index = result.own_tag == own_tag and digest in store.images.children(image, result.digest or digest)
            if result.digest and result.image == image and (result.digest == digest or is_its_index):
                recorded = Recorded(night.lock.date, result, result.digest)
                if not tag or tag in map(tag_of, result.tags):
                    return recorded
                newest = newest or recorded  # as for a promoted tag, which is in no night
    if not newest:
        raise UsageError(f"no record has {store.images.reference(image, digest)}")
    return newest
