"""The graph of builds that a configuration and a lock make."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nightly.config.lock import Lock
from nightly.config.model import Benchmark, Check, Image
from nightly.config.project import Project
from nightly.config.template import Cell, TemplateError, Unresolved
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.dockerfile import CacheMount
from nightly.plan.tree import Tree
from nightly.store.record import Inputs, Place
from nightly.support.errors import UsageError
from nightly.support.reference import Reference
from nightly.support.text import fingerprint, slug


def cell_key(cell: str) -> str:
    return fingerprint(cell, 16)


@dataclass(frozen=True, eq=False)
class Build:
    """An image with its inputs filled in. Cells with equal keys share one."""

    key: str
    name: str
    owner: str  # the first cell that has it; caches go by that name from night to night
    image: Image
    platforms: tuple[str, ...]
    dockerfile: bytes
    tree: Tree
    bases: Mapping[str, str]  # context name to reference, as it was written
    sources: tuple[str, ...]  # those that the Dockerfile takes as contexts
    mounts: Mapping[str, Mapping[str, CacheMount]]  # by platform, then by id
    labels: Mapping[str, str]
    inputs: Inputs

    def own_tag(self, parents: Mapping[str, str]) -> str:
        """Names the key on top of these very parents: a parent built again has the same key, but another digest."""
        return OWN_TAG_PREFIX + self.key + (f"-{fingerprint(dict(parents), 12)}" if parents else "")

    def pinned_base(self, context: str) -> str:
        return Reference.parse(self.bases[context]).pinned(self.inputs.bases[context])

    def line(self, platform: str) -> str:
        """Names the caches that this build inherits from the night before."""
        return f"{slug(self.name, platform)}.{cell_key(self.owner)}"


@dataclass(frozen=True)
class Probe:
    """A check or a benchmark with its files. The definition hashes all that can change its verdict."""

    name: str
    spec: Check
    files: Tree | None
    definition: str

    @property
    def is_benchmark(self) -> bool:
        return isinstance(self.spec, Benchmark)


@dataclass(frozen=True)
class Job:
    """One image in one cell. It has no build if an input is missing, or something that it needs has none."""

    cell: Cell
    name: str
    needs: tuple[Place, ...]
    build: Build | None = None
    error: str = ""
    tags: tuple[str, ...] = ()
    moving_tags: tuple[str, ...] = ()
    probes: tuple[Probe, ...] = ()

    @property
    def place(self) -> Place:
        return self.cell.name, self.name


@dataclass
class Plan:
    project: Project
    lock: Lock
    jobs: dict[Place, Job] = field(default_factory=dict)  # each after those that it needs
    base_references: set[str] = field(default_factory=set)

    def baseline(self, against: str | None, cell: Cell) -> str | None:
        """The image that --against names for this cell."""
        try:
            reference = against and self.project.names(self.lock, cell).render(against, ())
            return reference if reference and Reference.parse(reference) else None
        except (TemplateError, Unresolved, ValueError) as error:
            raise UsageError(f"--against: {error}") from None

    def with_needs(self, places: set[Place]) -> list[Job]:
        wanted = set(places)
        for job in reversed(self.jobs.values()):
            if job.place in wanted:
                wanted.update(job.needs)
        return [job for job in self.jobs.values() if job.place in wanted]
