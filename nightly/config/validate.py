"""Gives a project its cells, and finds the mistakes that span several keys: dangling names, cycles, bad templates."""

import contextlib
import difflib
import graphlib
import re
from collections.abc import Iterable, Iterator, Mapping

from nightly.config import expression, matrix, template
from nightly.config.model import DEFAULT_LANE, Check, Config, Image
from nightly.config.project import Project
from nightly.config.template import Cell, Names, NeedsCell, TemplateError
from nightly.config.values import NAME
from nightly.config.yamlfile import Address, Mistake
from nightly.support.errors import unknown
from nightly.support.reference import REPOSITORY, TAG, Reference
from nightly.support.secrets import has_password

Mistakes = Iterator[Mistake]
OWN_TAG_PREFIX = "nightly-key-"
MAX_IMAGES = 50_000


def complete(project: Project) -> Mistakes:
    """Fills in the project's cells and warnings, and yields all its mistakes."""
    yield from _links(project.config)
    yield from _add_cells(project)
    yield from _secrets_in_templates(project)
    yield from _Spelling(project).mistakes()
    yield from _templates(project)


def _links(config: Config) -> Mistakes:
    """Yields each name that refers to nothing, and each cycle."""
    pins = {name: [source.pinned_by.source] if source.pinned_by else [] for name, source in config.sources.items()}
    yield from _graph("source", pins, ("sources",), "pinned-by")
    packages = {name for name, source in config.sources.items() if source.pypi}
    for name, holders in pins.items():
        if packages.intersection(holders):
            yield Mistake(("sources", name, "pinned-by"), "only a git source can hold a pin")
    yield from _graph("variant", {name: v.after for name, v in config.variants.items()}, ("variants",), "after")
    yield from _graph("image", {name: image.needs for name, image in config.images.items()}, ("images",), "needs")
    for host, place in config.build.pull_through.items():
        if not (_is_on_host(f"{host}/a/b", host) and _is_on_host(f"{place.rstrip('/')}/a", place.partition("/")[0])):
            yield Mistake(("build", "pull-through", host), "write it like `docker.io: mirror.example.com/hub`")
    for name, image in config.images.items():
        yield from _image_links(config, name, image)


def _is_on_host(reference: str, host: str) -> bool:
    try:
        return Reference.parse(reference).host == host
    except ValueError:
        return False


def _image_links(config: Config, name: str, image: Image) -> Mistakes:
    here = ("images", name)
    for repository, address in ((name, here), (image.repository, (*here, "repository"))):
        if repository is not None and not REPOSITORY.fullmatch(repository):
            rule = "use lower-case letters and digits, joined by - _ . or /"
            yield Mistake(address, f"{repository!r} cannot name a repository; {rule}")
    if image.repository in (f"{config.name}-records", f"{config.name}-cache"):
        yield Mistake((*here, "repository"), f"{image.repository} is nightly's own; choose another")
    yield from _known("secret", image.secrets or (), config.build.secrets, (*here, "secrets"))
    yield from _known("source", image.sources, config.sources, (*here, "sources"))
    yield from _known("variant", image.variants, config.variants, (*here, "variants"))
    for need in image.needs:
        made_in = config.images[need].variants if need in config.images else ()
        lacking = sorted(set(image.variants or config.variants) - set(made_in))
        if made_in and lacking:
            mend = "align the two images' `variants`"
            yield Mistake((*here, "needs"), f"variant {lacking[0]!r} does not make {need}; {mend}")
    yield from _context_names(image, here)
    yield from _graph("check", {key: check.after for key, check in image.checks.items()}, (*here, "checks"), "after")
    for place, check in image.checks_and_benchmarks.items():
        yield from _known("secret", check.secrets, config.build.secrets, (*here, *place, "secrets"))
        yield from _known("check", check.after, image.checks, (*here, *place, "after"))


def _context_names(image: Image, here: Address) -> Mistakes:
    contexts = [*filter(is_context_name, image.bases), *image.contexts, *image.sources, *image.needs]
    for context in contexts:
        if contexts.count(context) > 1:
            why = "each is a context of that name"
            yield Mistake(here, f"{context!r} appears twice among bases, contexts, sources and needs; {why}")
        elif context not in image.needs and not REPOSITORY.fullmatch(context):
            rule = "use lower-case letters, digits and single signs"
            yield Mistake(here, f"BuildKit cannot name a context {context!r}; {rule}")


def _known(kind: str, used: Iterable[str], known: Iterable[str], address: Address) -> Mistakes:
    for index, name in enumerate(used):
        if name not in known:
            yield Mistake((*address, index), unknown(kind, name, known))


def _graph(kind: str, edges: Mapping[str, Iterable[str]], address: Address, key: str) -> Mistakes:
    for name, targets in edges.items():
        yield from _known(kind, targets, edges, (*address, name, key))
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        yield Mistake((*address, cycle[0], key), f"`{key}` forms a cycle: {' -> '.join(cycle)}; remove one link")


def _add_cells(project: Project) -> Mistakes:
    if not project.config.variants:
        project.cells.append(Cell("default", "default", {}))
    named: dict[str, Cell] = {}
    for name, variant in project.config.variants.items():
        here = ("variants", name)
        found = matrix.expand(variant)
        for address, message in found.errors:
            yield Mistake((*here, *address), message)
        for address, message in found.warnings:
            project.warn((*here, *address), message)
        if len(project.cells) + len(found.cells) > matrix.MAX_CELLS:
            yield Mistake(here, f"the variants together have more than the limit of {matrix.MAX_CELLS:,} cells")
            return
        clashes = []
        for values, cell_name in zip(found.cells, matrix.default_names(name, found), strict=True):
            if variant.cell:
                try:
                    cell_name = project.names(None, Cell("", name, values)).render(variant.cell, (*here, "cell"))
                except TemplateError as error:
                    yield from error.mistakes
            cell = Cell(cell_name, name, values)
            if not NAME.fullmatch(cell_name):
                rule = "use up to 200 of A-Z a-z 0-9 - _ ."
                yield Mistake((*here, "cell"), f"{cell_name[:80]!r} cannot name a cell; {rule}")
            elif named.setdefault(cell_name, cell) != cell:
                clashes.append(cell_name)
            project.cells.append(cell)
        if clashes:
            yield Mistake((*here, "cell"), f"two cells are named {clashes[0]!r}; set `cell` to tell them apart")


def _secrets_in_templates(project: Project) -> Mistakes:
    for address, name, _ in template.variables(project.templates):
        if template.is_secret(project.config, name) and name not in project.check_variables:
            yield Mistake(address, template.secret_refusal(name))


class _Spelling:
    """Finds the wrong names that filling in would not show: those behind a fallback, or in a branch not taken."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._vars = set(project.config.vars)
        self._matrix_keys: set[str] = set()
        for variant in project.config.variants.values():
            self._vars.update(variant.vars)
            places = matrix.walk([variant.matrix, *variant.include])
            self._matrix_keys.update(str(place[-1]).lower() for place, _ in places)
        self._other_names = Names(project.config.sources, {}, project.stand_in_lock(), None)

    def mistakes(self) -> Mistakes:
        for address, text in self._project.templates:
            for part in expression.every_part(text):
                try:
                    self._check(part, address)
                except ValueError as error:
                    yield Mistake(address, str(error))

    def _check(self, part: object, address: Address) -> None:
        match part:
            case expression.Call(function) if function[0].isalpha():
                expression.function_of(part)
            case expression.Name(["matrix", *_], optional=True):
                self._check_matrix_key(part, address)
            case expression.Name(["vars", _, *_], optional=True):
                if str(part).removeprefix("vars.") not in self._vars:
                    raise ValueError(unknown("name", str(part), (f"vars.{known}" for known in self._vars)))
            case expression.Name(optional=True):
                with contextlib.suppress(NeedsCell):
                    self._other_names.look_up(part)

    def _check_matrix_key(self, name: expression.Name, address: Address) -> None:
        absent = [step for step in name.steps[1:] if not step.isdigit() and step.lower() not in self._matrix_keys]
        if not absent:
            return
        # A fallback may stand in for a key that the matrix files have yet to gain, so only a near miss is an error.
        if close := difflib.get_close_matches(absent[0].lower(), self._matrix_keys, n=1, cutoff=0.75):
            meant = str(name).replace(absent[0], close[0])
            raise ValueError(f"unknown name {str(name)!r}; did you mean {meant!r}?")
        self._project.warn(address, f"no cell has {name}, so it is always empty")


def _templates(project: Project) -> list[Mistake]:
    """Fills in every cell from a stand-in lock, so that no mistake waits for the network."""
    config = project.config
    if len(project.cells) * len(config.images) > MAX_IMAGES:
        return [Mistake(("images",), f"cells times images is over the limit of {MAX_IMAGES:,}")]
    used = {cache for image in config.images.values() for cache in image.all_caches}
    for cache, settings in config.caches.items():
        if "key" in settings.model_fields_set and cache not in used:
            project.warn(("caches", cache), f"no image or check lists the cache {cache!r}, so its key does nothing")
    mistakes: list[Mistake] = []
    lock = project.stand_in_lock()
    names = project.names(lock, None)
    for name in config.vars:
        with contextlib.suppress(NeedsCell), template.collecting(mistakes):
            names.var(name)
    for cell in project.cells:
        names = project.names(lock, cell)
        for name, (address, _) in names.vars.items():
            if address[0] == "variants":  # a top-level var need make sense only in the cells that use it
                with template.collecting(mistakes):
                    names.var(name)
        for name in project.images_of(cell):
            with template.collecting(mistakes):
                mistakes += filled_image(config, name, project.image(name, names))
                project.cache_keys(name, names)
        if project.sources_by_cell:
            for name in sorted(project.sources_of(cell, project.names(lock, cell)) & project.sources_by_cell):
                with template.collecting(mistakes):
                    project.source(name, names)
    return mistakes


def is_context_name(key: str) -> bool:
    """Says whether a key of `bases` is a plain name, and not an image that the Dockerfile names and it redirects."""
    return not re.search(r"[/:@]|\$\{\{", key)


def filled_image(config: Config, name: str, image: Image) -> Mistakes:
    """Yields what is wrong with an image's tags, arguments, bases and lanes once its templates are filled in."""
    for key, tags in (("tags", image.tags), ("moving-tags", image.moving_tags)):
        for index, tag in enumerate(tags):
            if not TAG.fullmatch(tag):
                rule = "up to 128 letters, digits, '_', '.' and '-', starting with neither '.' nor '-'"
                yield Mistake(("images", name, key, index), f"invalid tag {tag[:200]!r}; a tag is {rule}")
            elif tag.startswith(OWN_TAG_PREFIX):
                yield Mistake(("images", name, key, index), f"tags that start with {OWN_TAG_PREFIX} are nightly's own")
    for tag in set(image.tags) & set(image.moving_tags):
        yield Mistake(("images", name, "moving-tags"), f"{tag!r} is both a dated and a moving tag; keep one")
    for key, values in (("args", image.args), ("labels", image.labels)):
        for entry, value in values.items():
            if has_password(value):
                mend = "put it in `build.secrets`, and read it with RUN --mount=type=secret"
                yield Mistake(
                    ("images", name, key, entry), f"{entry} has a password, which the image would keep; {mend}"
                )
    for key, reference in image.bases.items():
        try:
            Reference.parse(reference)
            if not is_context_name(key):
                Reference.parse(key)
        except ValueError as error:
            yield Mistake(("images", name, "bases", key), str(error))
    for place, check in image.checks_and_benchmarks.items():
        yield from _known("lane", [check.lane], {DEFAULT_LANE, *config.lanes}, ("images", name, *place, "lane"))
        yield from _fits_its_lane(config, check, ("images", name, *place))


def _fits_its_lane(config: Config, check: Check, here: Address) -> Mistakes:
    lane = config.lane(check.lane)
    if lane.is_cluster:
        for variable in check.env:
            if not (variable.isidentifier() and variable.isascii()):
                yield Mistake((*here, "env", variable), "on a cluster, a variable's name is letters, digits and `_`")
        return
    if check.nodes > 1:
        yield Mistake(
            (*here, "nodes"), f"several nodes take a lane with `kubernetes` or `slurm`; {check.lane} has neither"
        )
    if check.gpus and "all" not in lane.gpus and check.gpus > len(lane.gpus):
        yield Mistake((*here, "gpus"), f"the lane {check.lane} has {len(lane.gpus)} GPUs; list more under its `gpus`")
