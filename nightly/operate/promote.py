"""Runs `nightly promote`: gives a night's good images a further tag, or copies them to another registry."""

from collections.abc import Sequence
from typing import NamedTuple

from nightly.config.project import Project
from nightly.config.template import Cell, TemplateError, Unresolved
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.select import choose_cells
from nightly.publish.reconcile import Reconciler, read_history
from nightly.publish.restore import announced
from nightly.publish.wanted import MAIN, Tag, wanted
from nightly.records.kinds import Retag
from nightly.records.record import JobId, Record, Result
from nightly.records.store import Store, registry_address
from nightly.registry.images import Images
from nightly.support.errors import UsageError, logger
from nightly.support.reference import TAG, tag_of


class Promoted(NamedTuple):
    """One image, and the references that now name it."""

    cell: str
    image: str
    digest: str
    tags: list[str]


def promote(
    project: Project, store: Store, date: str, globs: Sequence[str], *, template: str | None, to: str | None
) -> list[Promoted]:
    """Refuses whatever makes no sense before it changes anything. With `to`, all tags are written there."""
    if not (template or to):
        raise UsageError("say what to do: --tag TEMPLATE, --to REGISTRY, or both")
    if to and not store.in_registry:
        raise UsageError("--to copies between registries, and these images are in the local engine")
    registry = registry_address(to) if to else MAIN
    target = store.elsewhere(registry) if to else store.images
    night = store.records.night(date)
    results = _chosen(night, globs)
    further = _render_tags(project, store, night, results, template) if template else {}
    retag = Retag(lock=night.lock, to=registry)
    for result in results:
        store.require_image(result, date)
        repository, promoted = target.name(result.image), result.model_copy()
        dated = [f"{repository}:{tag_of(tag)}" for tag in result.dated_tags if to]
        promoted.moving_tags = [f"{repository}:{tag_of(tag)}" for tag in result.moving_tags if to]
        promoted.tags = [*dated, *promoted.moving_tags]
        if template:
            promoted.tags.append(f"{repository}:{further[result.job_id]}")
        retag.images.append(promoted)
        retag.dated_tags += dated

    reconciler = Reconciler(store, project.config)
    if to:
        _require_free_tags(target, retag)
    for result in results:  # all of the images arrive before any tag
        reconciler.sign(result.image, result.digest or "")
        if to:
            reconciler.copy(target, result.image, result.digest or "")
    with announced(store, project.config, retag):
        for result in retag.images:
            for reference in result.tags:
                reconciler.point(Tag(result.image, tag_of(reference)), result.digest or "", registry)
    reconciler.reconcile({result.cell for result in results}, registries=[registry])
    return [Promoted(result.cell, result.image, result.digest or "", result.tags) for result in retag.images]


def _chosen(night: Record, globs: Sequence[str]) -> list[Result]:
    """Cells that were asked for must have passed. Without --cell, those that did not are left out."""
    cells = {cell.name for cell in choose_cells([Cell(name, "", {}) for name in night.by_cell()], globs, ())}
    results = [result for result in night.images if result.cell in cells]
    if globs or not any(result.good for result in results):
        return results
    for result in results:
        if not result.good:
            logger.warning(
                f"{result.image} in {result.cell} was {result.status} in night {night.lock.date}, and is left out"
            )
    return [result for result in results if result.good]


def _render_tags(
    project: Project, store: Store, night: Record, results: list[Result], template: str
) -> dict[JobId, str]:
    """The tag that --tag gives to each result."""
    cells = {cell.name: cell for cell in project.cells}
    history = read_history(store.records, store.records.all_last_good())
    nights_own = {
        (store.images.name(tag.image), tag.name) for tag, want in wanted(history)[MAIN].items() if not want.promotion
    }
    first_with: dict[tuple[str, str], Result] = {}
    tags = {}
    for result in results:
        cell = cells.get(result.cell) or Cell(result.cell, result.variant, {})
        try:
            tag = project.names(night.lock.for_cell(cell.name), cell).render(template, ())
        except (TemplateError, Unresolved) as error:
            raise UsageError(f"--tag: {error}") from None
        if not TAG.fullmatch(tag) or tag.startswith(OWN_TAG_PREFIX):
            raise UsageError(f"--tag: {tag[:200]!r} cannot be a tag; use up to 128 letters, digits, '_', '.' and '-'")
        if (store.images.name(result.image), tag) in nights_own:
            raise UsageError(
                f"--tag: the nights write {result.image}:{tag} themselves; `rollback` moves such a tag back"
            )
        first = first_with.setdefault((store.images.name(result.image), tag), result)
        if first.digest != result.digest:
            raise UsageError(
                f"--tag: {result.image} differs between {first.cell} and {result.cell}, and both would be "
                f"{tag!r}; put ${{{{ cell }}}} in the tag, or choose one with --cell"
            )
        tags[result.job_id] = tag
    return tags


def _require_free_tags(target: Images, retag: Retag) -> None:
    for result in retag.images:
        target.check_push_access(result.image)
        for reference in set(result.tags) & set(retag.dated_tags):
            if target.digest(result.image, tag_of(reference)) not in (None, result.digest):
                raise UsageError(f"{reference} already names another image, so nothing is copied")
