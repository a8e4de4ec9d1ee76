"""Makes the plan: fills every image in, and computes its key."""

import graphlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from nightly.config.lock import Hold, Lock, LockedSource
from nightly.config.model import DEFAULT_LANE, Benchmark, Check, Image
from nightly.config.project import Project
from nightly.config.template import Cell, Names, TemplateError, Unresolved
from nightly.config.validate import filled_image, is_context_name
from nightly.config.yamlfile import Address, Mistake
from nightly.plan import each_source
from nightly.plan.model import Build, Job, Plan, PlannedCheck
from nightly.plan.recipe import ImageMistake, Recipe, RecipeReader
from nightly.records.record import JobId, KeyParts
from nightly.support.errors import logger
from nightly.support.secrets import redact
from nightly.support.text import fingerprint

T = TypeVar("T")

KEY_FORMAT = 1
_OCI = "org.opencontainers.image."


class Planner:
    """Makes plans for one project. It reads each file once, so that all its plans see the same working tree."""

    def __init__(self, project: Project, state: Path) -> None:
        self.project = project
        self._reader = RecipeReader(project, state)
        self._offline: Plan | None = None

    def offline(self) -> Plan:
        """Gives a plan from a stand-in lock. It finds what is wrong with the files before the network is asked."""
        self._offline = self._offline or self.plan(self.project.stand_in_lock(os.environ), stand_in=True)
        return self._offline

    def plan(self, lock: Lock, *, only_cell: str | None = None, stand_in: bool = False) -> Plan:
        """Gives every job of every cell, or of one. With `stand_in`, the bases get made-up digests."""
        draft = _Draft(Plan(self.project, lock), self._reader, stand_in=stand_in)
        images = self.project.config.images
        order = list(graphlib.TopologicalSorter({name: image.needs for name, image in images.items()}).static_order())
        for cell in self.project.cells:
            if only_cell not in (None, cell.name):
                continue
            names = self.project.names(lock, cell)
            for name in sorted(self.project.images_of(cell), key=order.index):
                draft.add(cell, name, names)
        mistakes = draft.mistakes | _colliding_tags(draft.plan)
        if stand_in:
            mistakes.update(draft.unused_redirects())
        if mistakes:
            raise self.project.error(Mistake(address, message) for address, message in mistakes.items())
        for warning in sorted(draft.plan.warnings):
            logger.warning(warning)
        return draft.plan


class _Draft:
    """A plan in the making."""

    def __init__(self, plan: Plan, reader: RecipeReader, *, stand_in: bool) -> None:
        self.plan, self.reader, self.stand_in = plan, reader, stand_in
        self.mistakes: dict[Address, str] = {}
        self._builds: dict[str, Build] = {}  # by key
        self._recipes: dict[JobId, Recipe] = {}

    def add(self, cell: Cell, name: str, names: Names) -> None:
        needs = tuple(JobId(cell.name, need) for need in self.plan.project.config.images[name].needs)
        try:
            job = self._job(cell, name, needs, names)
        except (Unresolved, TemplateError) as error:
            job = Job(cell, name, needs, error=str(error))
        except ImageMistake as mistake:
            self.mistakes.setdefault(("images", name, *mistake.address), mistake.message)
            job = Job(cell, name, needs)
        self.plan.jobs[job.id] = job

    def _job(self, cell: Cell, name: str, needs: tuple[JobId, ...], names: Names) -> Job:
        project = self.plan.project
        image = project.image(name, names)
        # The configuration passed this with stand-ins, so here an upstream's version or the environment is the cause.
        for mistake in filled_image(project.config, name, image):
            raise Unresolved(mistake.message)
        checks = [self._check(kind, key, spec) for (kind, key), spec in image.checks_and_benchmarks.items()]
        cache_keys = project.cache_keys(name, names)
        recipe = self._recipes[JobId(cell.name, name)] = self.reader.recipe(name, image)
        self.plan.base_references.update(recipe.bases.values())
        self.plan.warnings.update(recipe.warnings)
        build = self._build(cell, name, recipe, names, cache_keys)
        held: dict[str, Hold] = {}
        bases: dict[str, str] = {}
        if build:
            bases = {reference: build.inputs.bases[context] for context, reference in build.bases.items()}
            for need in needs:
                bases |= self.plan.jobs[need].locked_bases
            used = {*build.inputs.sources, *bases}
            held = {what: hold for what, hold in _lock_of(names).held.items() if what in used}
            build = replace(build, labels={**_hold_labels(held), **build.labels})
            build = self._builds.setdefault(build.key, build)  # cells with equal keys share one
        return Job(cell, name, needs, build, "", image.tags, image.moving_tags, tuple(checks), cache_keys, held, bases)

    def _check(self, kind: str, name: str, spec: Check) -> PlannedCheck:
        config = self.plan.project.config
        files = self.reader.tree(spec.files, (kind, name, "files")) if spec.files else None
        gpus = config.gpus_of(spec)
        # Passes are stored under this hash, so any change to the list makes every check run again.
        parts: list[object] = [kind, _hashed_command(spec), spec.env, files and files.hash, sorted(spec.ok_exit_codes)]
        parts += [bool(gpus), spec.timeout, {cache: config.cache(cache).path for cache in spec.caches}]
        if isinstance(spec, Benchmark):
            parts += [spec.rounds, spec.threshold]
        if spec.fails_on_new:
            parts.append(spec.fail_on)
        if spec.secrets:
            parts.append(sorted(spec.secrets))
        if spec.nodes > 1 or gpus > 1:
            parts.append({"nodes": spec.nodes, "gpus": gpus})
        if spec.lane != DEFAULT_LANE:  # another lane has other machines
            parts.append({"lane": spec.lane})
        if spec.required and (config.recover.hold or config.recover.bisect):
            spec = spec.model_copy(update={"retries": spec.retries or 1})  # a failure by chance must blame no commit
        return PlannedCheck(name, spec, files, fingerprint(parts, 16))

    def _build(self, cell: Cell, name: str, recipe: Recipe, names: Names, cache_keys: dict[str, str]) -> Build | None:
        """Gives None if an image that this one needs has no build."""
        image, lock = recipe.image, _lock_of(names)
        own = {source: _locked(lock, lock.sources, source) for source in image.sources}
        bases = {context: self._digest(lock, reference) for context, reference in recipe.bases.items()}
        parents = []
        for need in image.needs:
            parent = self.plan.jobs[JobId(cell.name, need)].build
            if not parent:
                return None
            parents.append(parent)
        sources = dict(own)
        for parent in parents:
            sources |= parent.inputs.sources
        sources |= {source: lock.sources[source] for source in self._passed_as_arguments(name, recipe, names, parents)}
        inputs = KeyParts(
            sources={source: locked.without_patch_contents() for source, locked in sources.items()},
            bases=bases,
            needs={parent.name: parent.key for parent in parents},
            recipe=recipe.fingerprints(self.plan.project.config.build),
            files=recipe.file_hashes,
            shipped=recipe.shipped,
        )
        contents = {source: locked.content_id for source, locked in own.items()}
        key = fingerprint([KEY_FORMAT, name, inputs.recipe, contents, inputs.bases, inputs.needs])
        return Build(
            key=key,
            name=name,
            cell=cell,
            image=_with_commits(image, own) if recipe.repeats_for_sources else image,
            platforms=recipe.platforms,
            dockerfile=recipe.dockerfile,
            dockerfile_is_edited=recipe.is_edited,
            tree=recipe.tree,
            folders=recipe.folders,
            bases=recipe.bases,
            sources={source: locked for source, locked in own.items() if recipe.takes(source)},
            mounts=recipe.cache_mounts,
            cache_keys={cache: cache_keys[cache] for cache in image.caches},
            labels=_labels(name, key, inputs, recipe),
            inputs=inputs,
        )

    def _digest(self, lock: Lock, reference: str) -> str:
        return "sha256:" + fingerprint(reference, 64) if self.stand_in else _locked(lock, lock.bases, reference)

    def _passed_as_arguments(self, name: str, recipe: Recipe, names: Names, parents: list[Build]) -> list[str]:
        """Gives the sources that a build argument names exactly, so that the Dockerfile can fetch them by itself."""
        config = self.plan.project.config
        reads = names.read_by(config.images[name].args.values())
        passed = sorted({source for source, part in reads if part != "version" or config.sources[source].pypi})
        for source in passed:
            is_patched = config.sources[source].patches
            if is_patched and not recipe.takes(source) and not any(source in p.inputs.sources for p in parents):
                raise ImageMistake(
                    ("args",),
                    f"{recipe.path} gets {source} only as a build argument, so its patches would not apply; "
                    f"list it under `sources` and use RUN --mount=from={source}",
                )
        return passed

    def unused_redirects(self) -> Iterator[Mistake]:
        """Yields each redirect under `bases` that fits no image in the Dockerfile, in any cell."""
        used: dict[tuple[str, str], bool] = {}
        examples: dict[str, Recipe] = {}
        for job in self.plan.jobs.values():
            recipe = self._recipes.get(job.id)
            for key in itertools.filterfalse(is_context_name, self.plan.project.config.images[job.name].bases):
                if not recipe or recipe.takes(self.plan.project.names(self.plan.lock, job.cell).render(key, ())):
                    used[job.name, key] = True
                else:
                    used.setdefault((job.name, key), False)
                    examples.setdefault(job.name, recipe)
        for name, key in itertools.filterfalse(used.get, used):
            recipe = examples[name]
            direct = ", ".join(reference for reference in recipe.bases if reference not in recipe.image.bases)
            advice = f"it names {direct}" if direct else "remove this entry"
            yield Mistake(("images", name, "bases", key), f"{recipe.path} does not name {key}; {advice}")


def _lock_of(names: Names) -> Lock:
    """The plan's lock, as one cell sees it."""
    assert names.lock
    return names.lock


def _locked(lock: Lock, entries: Mapping[str, T], name: str) -> T:
    if name not in entries:
        raise Unresolved(lock.errors.get(name, f"the lock lacks {name}"))
    return entries[name]


def _with_commits(image: Image, sources: Mapping[str, LockedSource]) -> Image:
    """Gives a Dockerfile that does not know its sources by name the commit of each. The key has those already."""
    commits = {f"{each_source.variable(name)}_COMMIT": one.upstream_commit or "" for name, one in sources.items()}
    return image.model_copy(update={"args": commits | image.args})


def _labels(name: str, key: str, inputs: KeyParts, recipe: Recipe) -> dict[str, str]:
    """Gives a build's labels. A standard label that the Dockerfile sets is left to it, and `labels` beats both."""
    own = {"nightly.key": key}
    standard = {_OCI + "title": name}
    for source, locked in inputs.sources.items():
        origin = redact(locked.origin)
        facts = {"commit": locked.commit, "url": origin, "version": locked.version, "patches": locked.patch_label}
        own |= {f"nightly.source.{source}.{fact}": value for fact, value in facts.items() if value}
        standard.setdefault(_OCI + "revision", locked.revision)
    for context, reference in recipe.bases.items():
        own[f"nightly.base.{context}"] = f"{reference.partition('@')[0]}@{inputs.bases[context]}"
    analysis = recipe.analyses[recipe.platforms[0]]
    if analysis.base in recipe.bases:
        standard[_OCI + "base.name"] = recipe.bases[analysis.base]
        standard[_OCI + "base.digest"] = inputs.bases[analysis.base]
    unset = {label: value for label, value in standard.items() if label not in analysis.labels}
    return own | unset | recipe.image.labels


def _hold_labels(held: Mapping[str, Hold]) -> dict[str, str]:
    """Gives the labels that say which sources and bases were held when the image was built, since when and why."""
    labels: dict[str, str] = {}
    for name, hold in held.items():
        facts = {"head": hold.head, "since": hold.since, "reason": hold.reason}
        labels |= {f"nightly.held.{name}.{fact}": value for fact, value in facts.items() if value}
    return labels


def _hashed_command(check: Check) -> tuple[str, ...]:
    """Gives the command as stored passes name it: with `sh -c` for a single command, where `-e` changes nothing."""
    is_plain = check.command == ("sh", "-ec", check.run)
    if is_plain and not re.search(r"[;\n]|(^|\W)(eval|source|\.)\s", check.command[-1].strip()):
        return "sh", "-c", check.command[-1]
    return check.command


def _colliding_tags(plan: Plan) -> dict[Address, str]:
    claims: dict[tuple[str, str], tuple[Job, object]] = {}
    collisions: dict[Address, str] = {}
    repositories = plan.project.config.repositories
    for job in plan.jobs.values():
        # A hold can part two cells that share an image. That is no mistake in the configuration.
        if job.held or not job.build:
            continue
        # Cells may share a tag only if they also agree on whether the image passed.
        identity = job.build, [check.definition for check in job.checks]
        for key, tags in (("tags", job.tags), ("moving-tags", job.moving_tags)):
            for tag in tags:
                first, claimed = claims.setdefault((repositories[job.name], tag), (job, identity))
                if first.name != job.name:
                    message = f"{first.name} and {job.name} publish to one repository, and both have the tag {tag}"
                    collisions.setdefault(("images", job.name, key), message)
                elif claimed != identity:
                    collisions.setdefault(
                        ("images", job.name, key),
                        f"cells {first.cell.name} and {job.cell.name} differ in their build or checks, yet their "
                        f"{job.name} tags collide ({tag}); put ${{{{ cell }}}} or the axis that differs in the tag",
                    )
    return collisions
