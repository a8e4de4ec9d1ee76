"""Runs `nightly promote`: gives a night's good images a further tag, or copies them to another registry."""

from collections.abc import Sequence
from typing import NamedTuple

from nightly.config.project import Project
from nightly.config.template import Cell, TemplateError, Unresolved
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.select import choose_cells
from nightly.publish.mirrors import Mirrors, copy_image
from nightly.publish.rescue import announced, require_image
from nightly.publish.signing import Signer
from nightly.records.record import Record, Result
from nightly.records.store import Store, registry_address
from nightly.registry.images import RegistryImages
from nightly.support.errors import UsageError
from nightly.support.log import logger
from nightly.support.reference import TAG, tag_of


class Promotion(NamedTuple):
    """One image, and the tags that it gets."""

    result: Result
    digest: str
    tags: list[str]


class Promoted(NamedTuple):
    """One image, and the references that now name it."""

    cell: str
    image: str
    digest: str
    tags: list[str]


def promote(
    project: Project, store: Store, date: str, globs: Sequence[str], template: str | None, to: str | None
) -> list[Promoted]:
    """Refuses whatever makes no sense before it changes anything. With `to`, all tags are written there."""
    if not (template or to):
        raise UsageError("say what to do: --tag TEMPLATE, --to REGISTRY, or both")
    if to and not store.registry:
        raise UsageError("--to copies between registries, and these images are in the local engine")
    target = RegistryImages(registry_address(to)) if to else None
    night = store.records.night(date)
    promotions = [
        Promotion(result, require_image(store, result, date), [tag_of(tag) for tag in result.tags if target])
        for result in _chosen(night, globs)
    ]
    if template:
        _add_tag(project, night, promotions, template)
    if project.config.sign and store.registry:
        signer = Signer(project.config.sign.key)
        for promotion in promotions:
            signer.sign(store.registry.repository(promotion.result.image), promotion.digest)
    if target and store.registry:
        _copy(store.registry, target, promotions)
    else:
        _tag_in_place(project, store, night, promotions)
    return [
        Promoted(
            result.cell, result.image, digest, [f"{(target or store.images).name(result.image)}:{t}" for t in tags]
        )
        for result, digest, tags in promotions
    ]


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


def _add_tag(project: Project, night: Record, promotions: list[Promotion], template: str) -> None:
    cells = {cell.name: cell for cell in project.cells}
    nights_own = {(result.image, tag_of(tag)) for result in night.images for tag in result.tags}
    claims: dict[tuple[str, str], Promotion] = {}
    for promotion in promotions:
        result = promotion.result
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
        if (first := claims.setdefault((result.image, tag), promotion)).digest != promotion.digest:
            raise UsageError(
                f"--tag: {result.image} differs between {first.result.cell} and {result.cell}, and both would be "
                f"{tag!r}; put ${{{{ cell }}}} in the tag, or choose one with --cell"
            )
        promotion.tags.append(tag)


def _copy(source: RegistryImages, target: RegistryImages, promotions: list[Promotion]) -> None:
    for result, digest, _ in promotions:
        target.check_push_access(result.image)
        for tag in (tag_of(tag) for tag in result.tags if tag not in result.moving_tags):
            if target.digest(result.image, tag) not in (None, digest):
                raise UsageError(f"{target.name(result.image)}:{tag} already names another image, so nothing is copied")
    for result, digest, _ in promotions:
        copy_image(source.repository(result.image), target.repository(result.image), digest)
    for result, digest, tags in promotions:
        for tag in tags:
            target.tag(result.image, digest, tag)


def _tag_in_place(project: Project, store: Store, night: Record, promotions: list[Promotion]) -> None:
    mirrors = Mirrors(project.config.mirrors, store)
    results = [
        result.updated(tags=[store.public_reference(result.image, tag) for tag in tags], moving_tags=[])
        for result, _, tags in promotions
    ]
    with announced(store, night.lock, results):
        for result, digest, tags in promotions:
            for tag in tags:
                store.images.tag(result.image, digest, tag)
    for result, _, tags in promotions:
        mirrors.follow(result.image, tags)
