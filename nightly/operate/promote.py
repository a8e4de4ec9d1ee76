"""Runs `nightly promote`: gives a night's good images a further tag, or copies them to another registry."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.config.project import Project
from nightly.config.template import Cell, TemplateError, Unresolved
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.select import names_that_fit, project_jobs
from nightly.publish.reconcile import Reconciler
from nightly.publish.restore import announced
from nightly.records.history import MAIN, History, Tag
from nightly.records.inputs import built_from
from nightly.records.kinds import Retag
from nightly.records.loading import load_history, require_image
from nightly.records.record import Result
from nightly.records.store import Store, registry_address
from nightly.registry.images import Images
from nightly.support import stop
from nightly.support.errors import UsageError, logger, unknown
from nightly.support.reference import TAG, tag_of


class Choice(NamedTuple):
    """Which images to promote. Without a night, they are the current ones."""

    night: str | None = None
    cells: Sequence[str] = ()  # globs
    images: Sequence[str] = ()


class Promoted(NamedTuple):
    """One image, and the references that now name it."""

    cell: str
    image: str
    night: str
    digest: str
    tags: list[str]


def promote(project: Project, store: Store, choice: Choice, *, template: str | None, to: str | None) -> list[Promoted]:
    """Refuses whatever makes no sense before it changes anything. With `to`, all tags are written there."""
    if not (template or to):
        raise UsageError("say what to do: --tag TEMPLATE, --to REGISTRY, or both")
    if to and not store.in_registry:
        raise UsageError("--to copies between registries, and these images are in the local engine; give --registry")
    registry, reconciler = registry_address(to) if to else MAIN, Reconciler(store, project.config)
    target = reconciler.tagger.images(registry)
    history = load_history(store, dates=filter(None, [choice.night]))
    chosen = _passed(_chosen(project, store, history, choice), choice)
    retag = Retag(lock=max((lock for lock, _ in chosen), key=lambda lock: lock.time), to=registry)
    for lock, result in chosen:
        require_image(store, history, result, lock.date)
        _add(retag, result, target.name(result.image), template and _render(project, template, lock, result))
    if template:
        _require_new_tags(store, history, retag.images)
    if to:
        _require_free_tags(target, retag)
    _write(store, project, reconciler, retag)
    pairs = zip(chosen, retag.images, strict=True)
    return [Promoted(*result.job_id, lock.date, result.digest or "", result.tags) for (lock, _), result in pairs]


def _write(store: Store, project: Project, reconciler: Reconciler, retag: Retag) -> None:
    for result in retag.images:  # all of the images arrive before any tag
        reconciler.tagger.deliver(result.image, result.digest or "", retag.to)
    with announced(store, project.config, retag):
        for result in retag.images:
            for reference in result.tags:
                reconciler.tagger.point(Tag(result.image, tag_of(reference)), result.digest or "", retag.to)
    reconciler.reconcile(retag.by_cell(), promoted_to=[retag.to])


def _chosen(project: Project, store: Store, history: History, choice: Choice) -> list[tuple[Lock, Result]]:
    known = _of_night(store, choice.night) if choice.night else _current(project, store, history)
    cells = names_that_fit({result.cell for _, result in known}, choice.cells)
    known = [(lock, result) for lock, result in known if result.cell in cells]
    names = {result.image for _, result in known}
    if wrong := set(choice.images) - names:
        raise UsageError("--image: " + unknown("image", min(wrong), names))
    return [(lock, result) for lock, result in known if result.image in (choice.images or names)]


def _passed(chosen: list[tuple[Lock, Result]], choice: Choice) -> list[tuple[Lock, Result]]:
    """Cells that were asked for must have passed. Without --cell, those that did not are left out."""
    good = [(lock, result) for lock, result in chosen if result.good]
    if choice.cells or not good:
        return chosen
    for lock, result in chosen:
        if not result.good:
            logger.warning(f"{result.image} in {result.cell} was {result.status} in night {lock.date}, and is left out")
    return good


def _of_night(store: Store, date: str) -> list[tuple[Lock, Result]]:
    night = store.records.night(date)
    return [(night.lock, result) for result in night.images]


def _current(project: Project, store: Store, history: History) -> list[tuple[Lock, Result]]:
    goods = list(filter(None, map(history.current, project_jobs(project))))
    if not goods:
        raise UsageError("no image has passed yet, so there is nothing to promote")
    locks = {date: store.records.lock(date) for date in {good.date for good in goods}}
    return [(locks[good.date], good.result) for good in goods]


def _add(retag: Retag, result: Result, repository: str, further: str | None) -> None:
    """In another registry an image gets the tags that it has, and in any it gets the further one, which comes last."""
    promoted = result.model_copy(update={"tags": [], "moving_tags": []})
    if retag.to:
        dated = [f"{repository}:{tag_of(tag)}" for tag in result.dated_tags]
        promoted.moving_tags = [f"{repository}:{tag_of(tag)}" for tag in result.moving_tags]
        promoted.tags = [*dated, *promoted.moving_tags]
        retag.dated_tags += dated
    if further:
        promoted.tags.append(f"{repository}:{further}")
    retag.images.append(promoted)


def _render(project: Project, template: str, lock: Lock, result: Result) -> str:
    """The tag that --tag gives to a result."""
    cell = next((cell for cell in project.cells if cell.name == result.cell), Cell(result.cell, result.variant, {}))
    try:
        tag = project.names(built_from(result, lock), cell).render(template, ())
    except (TemplateError, Unresolved) as error:
        raise UsageError(f"--tag: {error}") from None
    if not TAG.fullmatch(tag) or tag.startswith(OWN_TAG_PREFIX):
        raise UsageError(f"--tag: {tag[:200]!r} cannot be a tag; use up to 128 letters, digits, '_', '.' and '-'")
    return tag


def _require_new_tags(store: Store, history: History, promoted: Sequence[Result]) -> None:
    """Each further tag must be for one image, and none that the nights write."""
    first_with: dict[str, Result] = {}
    for result in promoted:
        tag = tag_of(result.tags[-1])
        first = first_with.setdefault(f"{store.images.name(result.image)}:{tag}", result)
        if first.digest != result.digest:
            raise UsageError(
                f"--tag: {result.image} differs between {first.cell} and {result.cell}, and both would be "
                f"{tag!r}; put ${{{{ cell }}}} in the tag, or choose one with --cell"
            )
    # Only a tag that exists, and that no promotion gave, can be an older night's.
    tags = {Tag(result.image, tag_of(result.tags[-1])) for result in promoted} - history.promoted_tags()[MAIN].keys()
    nights = (
        store.records.runs_back() if any(stop.in_parallel(lambda tag: store.images.digest(*tag), sorted(tags))) else ()
    )
    recorded = (result for night in nights for run in night.runs.values() for result in run.images)
    for result in itertools.chain((good.result for good in history.published), recorded):
        for tag in map(tag_of, (*result.tags, *result.moving_tags)):
            if f"{store.images.name(result.image)}:{tag}" in first_with:
                raise UsageError(
                    f"--tag: the nights write {result.image}:{tag} themselves; `rollback` moves such a tag back"
                )


def _require_free_tags(target: Images, retag: Retag) -> None:
    for result in retag.images:
        target.check_push_access(result.image)
        for reference in set(result.tags) & set(retag.dated_tags):
            if target.digest(result.image, tag_of(reference)) not in (None, result.digest):
                raise UsageError(f"{reference} already names another image, so nothing is copied")
