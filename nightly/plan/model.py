"""The graph of builds that a configuration and a lock make."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nightly.config.lock import Hold, Lock, LockedSource
from nightly.config.model import Benchmark, Check, Image
from nightly.config.project import Project
from nightly.config.template import Cell, TemplateError, Unresolved
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.dockerfile import CacheMount
from nightly.plan.tree import Tree
from nightly.records.record import JobId, KeyParts, Result
from nightly.support.errors import UsageError
from nightly.support.reference import Reference
from nightly.support.text import fingerprint, slug

BUILD_LABEL = "nightly.build"  # holds the own tag


def cell_key(cell: str) -> str:
    """A cell's name as it appears in the names of caches."""
    return fingerprint(cell, 16)


@dataclass(frozen=True, eq=False)
class Build:
    """An image with its inputs filled in. Cells with equal keys share one."""

    key: str
    name: str
    cell: Cell  # the first that has it
    image: Image
    platforms: tuple[str, ...]
    dockerfile: bytes
    dockerfile_is_edited: bool  # see `dockerfile.analyse`
    tree: Tree
    folders: Mapping[str, Tree]  # the named contexts that are folders of the project
    bases: Mapping[str, str]  # context name to reference, as it was written
    sources: Mapping[str, LockedSource]  # those that the Dockerfile takes as contexts
    mounts: Mapping[str, Mapping[str, CacheMount]]  # by platform, then by id
    cache_keys: Mapping[str, str]  # by id; builds of an image with equal keys share the cache
    labels: Mapping[str, str]
    inputs: KeyParts

    @property
    def first_cell(self) -> str:
        """The name by which its caches go from night to night."""
        return self.cell.name

    def own_tag(self, parents: Mapping[str, str]) -> str:
        """The tag for this key on these very parents. A parent built again has the same key, but another digest."""
        return OWN_TAG_PREFIX + self.key + (f"-{fingerprint(dict(parents), 12)}" if parents else "")

    def pinned_base(self, context: str) -> str:
        """A base's reference by its locked digest."""
        return Reference.parse(self.bases[context]).pinned(self.inputs.bases[context])

    def cache_name(self, platform: str) -> str:
        """Names the caches that this build inherits from the night before."""
        return f"{slug(self.name, platform)}.{cell_key(self.first_cell)}"


@dataclass(frozen=True)
class PlannedCheck:
    """A check or a benchmark with its files. The definition hashes all that can change its verdict."""

    name: str
    spec: Check
    files: Tree | None
    definition: str
    tests: tuple[str, ...] = ()  # the only ones to run; by default, all
    planned_as: str = ""  # the definition in the plan, if this is a variant of that check

    def varied(self, how: object) -> "PlannedCheck":
        """The check under another definition, for which no pass of the planned one is remembered."""
        return replace(self, definition=fingerprint([self.definition, how], 16), planned_as=self.planned_definition)

    @property
    def planned_definition(self) -> str:
        """The definition that all its variants have in common."""
        return self.planned_as or self.definition

    def only(self, tests: Sequence[str]) -> "PlannedCheck":
        """The check as a search runs it. That it passes so says nothing of the whole check."""
        if not (tests and self.spec.fails_on_new):
            return self
        return replace(self.varied(sorted(tests)), tests=tuple(tests))

    @property
    def is_benchmark(self) -> bool:
        """Whether it measures, and is compared with a baseline."""
        return isinstance(self.spec, Benchmark)


@dataclass(frozen=True)
class Job:
    """One image in one cell. It has no build if an input is missing, or something that it needs has none."""

    cell: Cell
    name: str
    needs: tuple[JobId, ...]
    build: Build | None = None
    error: str = ""
    tags: tuple[str, ...] = ()
    moving_tags: tuple[str, ...] = ()
    checks: tuple[PlannedCheck, ...] = ()  # benchmarks too
    cache_keys: Mapping[str, str] = field(default_factory=dict)  # by id, for this cell's build and checks
    held: Mapping[str, Hold] = field(default_factory=dict)  # its held sources and bases, and those of its needs
    locked_bases: Mapping[str, str] = field(default_factory=dict)  # likewise, the digests of all bases by reference

    @property
    def id(self) -> JobId:
        """The job's cell and image."""
        return JobId(self.cell.name, self.name)

    @property
    def key(self) -> str | None:
        """The key of its build."""
        return self.build.key if self.build else None

    def blank_result(self) -> Result:
        """The job's result before any work is done on it."""
        result = Result(cell=self.cell.name, image=self.name, variant=self.cell.variant, held=dict(self.held))
        result.reason = "the run did not get this far"
        if self.build:
            result.key, result.inputs = self.build.key, self.build.inputs
        return result


@dataclass
class Plan:
    """All the jobs that a configuration and a lock make."""

    project: Project
    lock: Lock
    jobs: dict[JobId, Job] = field(default_factory=dict)  # each after those that it needs
    base_references: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)  # of copies of recipes that are known to be wrong

    def baseline(self, against: str | None, cell: Cell) -> str | None:
        """The image that --against names for this cell."""
        try:
            reference = self.project.names(self.lock, cell).render(against or "", ())
            return reference if reference and Reference.parse(reference) else None
        except (TemplateError, Unresolved, ValueError) as error:
            raise UsageError(f"--against: {error}") from None

    def sharers(self, job_id: JobId) -> list[JobId]:
        """The jobs that have the same build as this one, which is among them."""
        key = self.jobs[job_id].key
        return self._jobs_by_key[key] if key else [job_id]

    def sharing_tags(self, job_id: JobId, tags: Callable[[Job], Collection[str]]) -> list[JobId]:
        """A job, and then the others that have one of these tags of it."""
        own = set(tags(self.jobs[job_id]))
        return [job_id, *(one for one in self.sharers(job_id) if one != job_id and own & set(tags(self.jobs[one])))]

    @property
    def cell_names(self) -> set[str]:
        """The cells that it has jobs for."""
        return {job_id.cell for job_id in self.jobs}

    def around(self, cells: Collection[str]) -> set[JobId]:
        """The jobs of these cells, and all that share a build with one."""
        return {other for job_id in self.jobs if job_id.cell in cells for other in self.sharers(job_id)}

    @functools.cached_property
    def _jobs_by_key(self) -> dict[str | None, list[JobId]]:
        jobs: dict[str | None, list[JobId]] = {}
        for job in self.jobs.values():
            jobs.setdefault(job.key, []).append(job.id)
        return jobs

    def with_needs(self, job_ids: set[JobId]) -> list[Job]:
        """These jobs and all that they need, each after its needs."""
        wanted = set(job_ids)
        for job in reversed(self.jobs.values()):
            if job.id in wanted:
                wanted.update(job.needs)
        return [job for job in self.jobs.values() if job.id in wanted]
