"""Finds the mistakes that span several keys: dangling names, cycles and bad templates."""

import graphlib
import re
from collections.abc import Iterable, Iterator, Mapping

from nightly.config.model import DEFAULT_LANE, Config, Image
from nightly.config.project import Project
from nightly.config.template import NeedsCell, TemplateError
from nightly.config.yamlfile import Address, Mistake
from nightly.support.errors import unknown
from nightly.support.reference import REPOSITORY, TAG, Reference

Mistakes = Iterator[Mistake]
OWN_TAG_PREFIX = "nightly-key-"
MAX_IMAGES = 50_000


def links(config: Config) -> Mistakes:
    """Yields each name that refers to nothing, and each cycle."""
    pins = {name: [source.pinned_by.source] if source.pinned_by else [] for name, source in config.sources.items()}
    yield from _graph("source", pins, ("sources",), "pinned-by")
    for name, holders in pins.items():
        if holders and holders[0] in config.sources and not config.sources[holders[0]].git:
            yield Mistake(("sources", name, "pinned-by"), "only a git source can hold a pin")
    yield from _graph("variant", {name: v.after for name, v in config.variants.items()}, ("variants",), "after")
    yield from _graph("image", {name: image.needs for name, image in config.images.items()}, ("images",), "needs")
    for name, image in config.images.items():
        yield from _image_links(config, name, image)


def _image_links(config: Config, name: str, image: Image) -> Mistakes:
    here = ("images", name)
    if not REPOSITORY.fullmatch(name):
        yield Mistake(
            here, f"{name!r} cannot name a repository; use lower-case letters and digits, joined by - _ . or /"
        )
    yield from _known("source", image.sources, config.sources, (*here, "sources"))
    yield from _known("variant", image.variants, config.variants, (*here, "variants"))
    for need in image.needs:
        made_in = config.images[need].variants if need in config.images else ()
        if made_in and (lacking := sorted(set(image.variants or config.variants) - set(made_in))):
            yield Mistake(
                (*here, "needs"), f"variant {lacking[0]!r} does not make {need}; align the two images' `variants`"
            )
    contexts = [*filter(is_context_name, image.bases), *image.contexts, *image.sources, *image.needs]
    for context in contexts:
        if contexts.count(context) > 1:
            yield Mistake(
                here,
                f"{context!r} appears twice among bases, contexts, sources and needs; each is a context of that name",
            )
        elif context not in image.needs and not REPOSITORY.fullmatch(context):
            yield Mistake(
                here, f"BuildKit cannot name a context {context!r}; use lower-case letters, digits and single signs"
            )
    yield from _graph("check", {key: check.after for key, check in image.checks.items()}, (*here, "checks"), "after")
    for key, benchmark in image.benchmarks.items():
        yield from _known("check", benchmark.after, image.checks, (*here, "benchmarks", key, "after"))


def _known(kind: str, used: Iterable[str], known: Iterable[str], address: Address) -> Mistakes:
    return (
        Mistake((*address, index), unknown(kind, name, known)) for index, name in enumerate(used) if name not in known
    )


def _graph(kind: str, edges: Mapping[str, Iterable[str]], address: Address, key: str) -> Mistakes:
    for name, targets in edges.items():
        yield from _known(kind, targets, edges, (*address, name, key))
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        yield Mistake((*address, cycle[0], key), f"`{key}` forms a cycle: {' -> '.join(cycle)}; remove one link")


def templates(project: Project) -> Mistakes:
    """Fills in every cell from a stand-in lock, so that no mistake waits for the network."""
    if len(project.cells) * len(project.config.images) > MAX_IMAGES:
        yield Mistake(("images",), f"cells times images is over the limit of {MAX_IMAGES:,}")
        return
    lock = project.stand_in_lock()
    used = {cache for image in project.config.images.values() for cache in image.all_caches}
    for cache, settings in project.config.caches.items():
        if settings.key is not None and cache not in used:
            warning = f"no image or check lists the cache {cache!r}, so its key does nothing"
            project.warnings.append(project.locate(("caches", cache), warning))
    for cell in [None, *project.cells]:
        names = project.names(lock, cell)
        own_vars = [name for name, (address, _) in names.vars.items() if not cell or address[0] == "variants"]
        for name in own_vars:
            try:
                names.var(name)
            except TemplateError as error:
                yield from error.mistakes
            except NeedsCell:
                pass
        for name in project.images_of(cell) if cell else ():
            try:
                yield from filled_image(project.config, name, project.image(name, names))
                project.cache_keys(name, names)
            except TemplateError as error:
                yield from error.mistakes
        if cell and project.ref_templates:
            for name in sorted(project.sources_of(cell, project.names(lock, cell)) & project.ref_templates.keys()):
                try:
                    project.ref(name, names)
                except TemplateError as error:
                    yield from error.mistakes


def is_context_name(key: str) -> bool:
    """Says whether a key of `bases` is a plain name, and not an image that the Dockerfile names and it redirects."""
    return not re.search(r"[/:@]|\$\{\{", key)


def filled_image(config: Config, name: str, image: Image) -> Mistakes:
    """Yields what is wrong with an image's tags, bases and lanes once its templates are filled in."""
    for key, tags in (("tags", image.tags), ("moving-tags", image.moving_tags)):
        for index, tag in enumerate(tags):
            if not TAG.fullmatch(tag):
                rule = "up to 128 letters, digits, '_', '.' and '-', starting with neither '.' nor '-'"
                yield Mistake(("images", name, key, index), f"invalid tag {tag[:200]!r}; a tag is {rule}")
            elif tag.startswith(OWN_TAG_PREFIX):
                yield Mistake(("images", name, key, index), f"tags that start with {OWN_TAG_PREFIX} are nightly's own")
    for tag in set(image.tags) & set(image.moving_tags):
        yield Mistake(("images", name, "moving-tags"), f"{tag!r} is both a dated and a moving tag; keep one")
    for key, reference in image.bases.items():
        try:
            Reference.parse(reference)
            if not is_context_name(key):
                Reference.parse(key)
        except ValueError as error:
            yield Mistake(("images", name, "bases", key), str(error))
    for kind, group in (("checks", image.checks), ("benchmarks", image.benchmarks)):
        for key, check in group.items():
            yield from _known("lane", [check.lane], {DEFAULT_LANE, *config.lanes}, ("images", name, kind, key, "lane"))
