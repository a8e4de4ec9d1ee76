"""Runs `nightly promote`: gives a night's good images a further tag, or copies them to another registry."""

from collections.abc import Sequence
from typing import NamedTuple

from nightly.config.project import Project
from nightly.config.template import Cell, TemplateError, Unresolved
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.select import choose_cells
from nightly.publish.mirrors import Mirrors, copy_image
from nightly.publish.reconcile import announced, require_image
from nightly.publish.signing import Signer
from nightly.records.record import Record, Result
from nightly.records.store import Store, registry_address
from nightly.registry.images import Images, RegistryImages
from nightly.support.errors import UsageError
from nightly.support.log import logger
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
    if to and not store.registry:
        raise UsageError("--to copies between registries, and these images are in the local engine")
    elsewhere = RegistryImages(registry_address(to)) if to else None
    target = elsewhere or store.images
    night = store.records.night(date)
    results = _chosen(night, globs)
    promoted = []
    for result in results:
        tags = [f"{target.name(result.image)}:{tag_of(tag)}" for tag in result.tags] if to else []
        promoted.append(Promoted(result.cell, result.image, require_image(store, result, date), tags))
    if template:
        for one, tag in zip(promoted, _render_tags(project, night, results, template), strict=True):
            one.tags.append(f"{target.name(one.image)}:{tag}")

    if project.config.sign and store.registry:
        signer = Signer(project.config.sign.key)
        for one in promoted:
            signer.sign(store.registry.repository(one.image), one.digest)
    if elsewhere and store.registry:
        _copy(store.registry, elsewhere, results)
        _write_tags(target, promoted)
    else:
        mirrors = Mirrors(project.config.mirrors, store)
        with announced(store, night.lock, zip(results, [one.tags for one in promoted], strict=True)):
            _write_tags(target, promoted)
        for one in promoted:
            mirrors.follow(one.image, [tag_of(tag) for tag in one.tags])
    return promoted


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


def _render_tags(project: Project, night: Record, results: list[Result], template: str) -> list[str]:
    """The tag that --tag gives to each result."""
    cells = {cell.name: cell for cell in project.cells}
    nights_own = {(result.image, tag_of(tag)) for result in night.images for tag in result.tags}
    first_with: dict[tuple[str, str], Result] = {}
    tags = []
    for result in results:
        cell = cells.get(result.cell) or Cell(result.cell, result.variant, {})
        try:
            tag = project.names(night.lock.for_cell(cell.name), cell).render(template, ())
        except (TemplateError, Unresolved) as error:
            raise UsageError(f"--tag: {error}") from None
        if not TAG.fullmatch(tag) or tag.startswith(OWN_TAG_PREFIX):
            raise UsageError(f"--tag: {tag[:200]!r} cannot be a tag; use up to 128 letters, digits, '_', '.' and '-'")
        if (result.image, tag) in nights_own:
            raise UsageError(
                f"--tag: the nights write {result.image}:{tag} themselves; `rollback` moves such a tag back"
            )
        first = first_with.setdefault((result.image, tag), result)
        if first.digest != result.digest:
            raise UsageError(
                f"--tag: {result.image} differs between {first.cell} and {result.cell}, and both would be "
                f"{tag!r}; put ${{{{ cell }}}} in the tag, or choose one with --cell"
            )
        tags.append(tag)
    return tags


def _copy(source: RegistryImages, target: RegistryImages, results: list[Result]) -> None:
    """Copies all of the images, or none if one of their dated tags is taken there."""
    for result in results:
        target.check_push_access(result.image)
        for tag in [tag_of(tag) for tag in result.tags if tag not in result.moving_tags]:
            if target.digest(result.image, tag) not in (None, result.digest):
                raise UsageError(f"{target.name(result.image)}:{tag} already names another image, so nothing is copied")
    for result in results:
        copy_image(source.repository(result.image), target.repository(result.image), result.digest or "")


def _write_tags(images: Images, promoted: list[Promoted]) -> None:
    for one in promoted:
        for reference in one.tags:
            images.tag(one.image, one.digest, tag_of(reference))
