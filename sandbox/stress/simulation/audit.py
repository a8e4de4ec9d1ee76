"""Holds the promises against what the registry and the engine saw, and against what each run told its user."""

import contextvars
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from nightly.build.model import BuildOrder
from nightly.operate.rollback import Outcome
from nightly.records import kinds
from nightly.records.kinds import BISECT_SCOPE
from nightly.records.record import JobId, Record
from sandbox.fakes.memory.project import MemoryProject
from sandbox.fakes.memory.registry import MemoryRegistry

KEEP_LAST = 2
CELLS = ("v-1", "v-2")
IMAGES = ("app", "child")
MIRROR, PRODUCTION = "mirror.invalid/ml", "production.invalid/ml"
_SCOPED = ("try-", "ref-")  # how the tags of the simulation's scopes start


@dataclass
class Intent:
    """What the user asked of the run that is calling, and what was finished when it began."""

    forced_images: set[str] = field(default_factory=set)
    finished: set[str] = field(default_factory=set)  # own tags
    forces: dict[JobId, tuple[str, str]] = field(default_factory=dict)  # the night and image of each job's last
    withdrawn: set[tuple[JobId, str]] = field(default_factory=set)  # commits and generations
    tags: dict[str, dict[str, str]] = field(default_factory=dict)


class Audit:
    """Collects broken promises in `broken`."""

    def __init__(self, project: MemoryProject, tally: Counter[str]) -> None:
        self._tally = tally
        self._registry, self._engine = project.registry, project.engine
        self.broken: list[str] = []
        self.passed: set[str] = set()
        self._intent: contextvars.ContextVar[Intent] = contextvars.ContextVar("intent")
        self._tagged: dict[JobId, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # digests by night
        self._promised: dict[JobId, set[str]] = defaultdict(set)  # nights that a run reported as published
        self._forced: dict[str, set[str]] = defaultdict(set)  # by night, the images that a user forced
        self._forces: dict[JobId, tuple[str, str]] = {}
        self._withdrawn: set[tuple[JobId, str]] = set()
        self._back_at: dict[tuple[JobId, str], str] = {}  # for a withdrawn commit, the night that its job went back to
        self._forced_commits: set[str] = set()
        self._forced_tonight: set[str] = set()  # commits, which a force may bring back beside a rollback
        self._forced_tags: set[str] = set()  # own tags
        self._restored: set[str] = set()  # digests that a rollback has left a job at
        self.failed: set[str] = set()  # as a run has told its user
        self.refuted: set[str] = set()  # as the engine saw, whether or not a run lived to note it
        self.unreviewed: set[str] = set()  # commits
        self.signs = False
        self.paused: dict[JobId, str | None] = {}  # at the digests that a rollback reported
        self.promoted: dict[tuple[str, str, str], str] = {}  # by registry, image and tag; the newest, if it is known
        self.warned = ""
        self._withdrawn_builds: set[str] = set()
        self._registry.on_tag = self._on_tag
        for other in map(self._registry.other, (MIRROR, PRODUCTION)):
            other.on_tag = functools.partial(self._judge_public, other)

    def run_begins(self, date: str, forced_images: set[str], commit: str = "") -> None:
        """Call it in the run's own thread."""
        self._forced[date] |= forced_images
        if forced_images:
            self._forces.clear()  # which force is the last one is known again once all runs have ended
            self._forced_commits.add(commit)
            self._forced_tonight.add(commit)
            self._back_at = {part: night for part, night in self._back_at.items() if part[1] != commit}
        kept = {self._engine.built[digest].own_tag for job_id in self._tagged for digest in self._newest(job_id)}
        tags = {image: dict(tags) for image, tags in self._registry.tags.items()}
        self._intent.set(Intent(forced_images, kept, self._forces, set(self._withdrawn), tags))

    def run_ended(self, record: Record) -> None:
        """Takes what a run told its user."""
        for result in record.images:
            if result.good and result.tags:
                self._promised[result.job_id].add(record.lock.date)

    def rolled_back(self, roll_back: Callable[[], Outcome]) -> None:
        """Takes what a rollback tells its user."""
        self._forces.clear()  # it may take a forced build back
        published = {job_id: self._commits_by_night(job_id) for job_id in self._tagged}
        for pause in roll_back().pauses:
            # A pause is the whole cell's, so a job that had no moving tag gets none.
            self.paused |= {JobId(pause.cell, image): None for image in IMAGES}
            self._restored.update(good.digest for good in pause.restored)
            self.paused |= {good.result.job_id: good.result.digest for good in pause.restored}
            left, restored = (
                {(good.result.job_id, part) for good in goods for part in self._parts(good.digest)}
                for goods in (pause.left, pause.restored)
            )
            for good in pause.restored:  # and the commits of the nights in between
                job_id = good.result.job_id
                since = {commit for date, commit in published.get(job_id, ()) if date > good.date}
                gone = {(job_id, commit) for commit in since.intersection(pause.commits)}
                left |= gone
                self._back_at |= {part: good.date for part in gone if part[1] not in self._forced_tonight}
            self._withdrawn = (self._withdrawn | left) - restored

    def _commits_by_night(self, job_id: JobId) -> set[tuple[str, str]]:
        return {(date, self._commit(digest)) for date, digests in self._tagged[job_id].items() for digest in digests}

    def _commit(self, digest: str) -> str:
        return self._engine.built[digest].build.inputs.sources["up"].commit

    def _parts(self, digest: str) -> set[str]:
        """An image's commit and generation, as the engine saw them."""
        return {self._commit(digest), self._engine.built[digest].cache_bust}

    def night_ended(self) -> None:
        """Notes the builds that have only withdrawn images by now."""
        self._forced_tonight.clear()
        built = [(digest, order.own_tag) for digest, order in self._engine.built.items()]
        others = {own_tag for digest, own_tag in built if not self._is_withdrawn(digest)}
        self._withdrawn_builds = {own_tag for digest, own_tag in built if self._is_withdrawn(digest)} - others

    def force_stands(self, record: Record) -> None:
        """Takes a forced run that no kill or outage disturbed."""
        for result in record.images:
            if not (result.good and result.reason == "forced" and result.digest):
                continue
            # A rollback that ends after it has begun takes its commit back, and the forced build with that.
            lost_its_commit = (result.job_id, self._commit(result.digest)) in self._withdrawn and not result.revived
            if not (lost_its_commit or self._is_withdrawn(result.digest)):
                self._forces[result.job_id] = record.lock.date, result.digest

    def build_begins(self, order: BuildOrder) -> None:
        """Judges a build that nobody forced."""
        intent, name = self._intent.get(), order.build.name
        if self.is_forced(order):
            self._forced_tags.add(order.tag)
        if self.is_forced(order) or f".{BISECT_SCOPE}" in order.tag:  # a bisection confirms its good end
            return
        if order.own_tag in self._withdrawn_builds:
            self.broken.append(f"a withdrawn image came back: {name} {order.own_tag}")
        if order.own_tag in intent.finished:
            self.broken.append(f"repeated build: {name} {order.own_tag}")

    def _on_tag(self, image: str, tag: str, digest: str) -> None:
        if tag.startswith("nightly-key-"):
            self._judge_own_tag(image, tag, digest)
            return
        self._judge_public(self._registry, image, tag, digest)
        cell, date = tag[:3], tag[4:]
        if cell in CELLS and date.isdigit():
            runs = (data for name, data in self._registry.documents["nightly-records"].items() if f"run-{date}" in name)
            if not any(f'/{image}:{tag}"'.encode() in data for data in runs):
                self.broken.append(f"wrong tag: {image}:{tag} is in no record, so a kill would leave it for ever")
            if date > max(self._tagged[JobId(cell, image)], default=""):
                self._judge_new_night(JobId(cell, image), date, digest)
            # Two runs of one hour can both find a tag free, so only one that was there at the start counts.
            before = self._intent.get(Intent()).tags.get(image, {}).get(tag, digest)
            may_change = self._forced[date] & {image, "app"}  # a child follows its parent
            if before != digest and self._registry.tags[image].get(tag) == before and not may_change:
                self.broken.append(f"wrong tag: {image}:{tag} was moved, and nobody forced that")
            self._tagged[JobId(cell, image)][date].append(digest)

    def _judge_own_tag(self, image: str, tag: str, digest: str) -> None:
        """Only two machines that make the same build at the same time, and are not forced to, may both push it."""
        if self._registry.tags[image].get(tag, digest) == digest:
            return
        self._tally["builds that two machines made at once"] += 1
        if tag in self._forced_tags:
            self.broken.append(f"lost image: the own tag of a forced build moved: {image}:{tag}")

    def _judge_new_night(self, job_id: JobId, date: str, digest: str) -> None:
        intent, where = self._intent.get(Intent()), f"{job_id.image}:{job_id.cell}-{date}"
        if digest in self.failed:
            self.broken.append(f"wrong tag: {where} names an image that failed a check")
        for part in self._parts(digest) - self._forced_commits:
            if (job_id, part) in intent.withdrawn & self._withdrawn:
                what = "generation" if part == self._engine.built[digest].cache_bust else "commit"
                self.broken.append(f"a withdrawn {what} came back: {where}")
        night, forced = intent.forces.get(job_id, (date, digest))
        is_older = self._engine.built[digest].cache_bust < self._engine.built[forced].cache_bust
        if is_older and date >= night and self._stands(forced):
            self.broken.append(f"forced build undone: {where} is built from older layers")

    def _judge_public(self, registry: MemoryRegistry, image: str, tag: str, digest: str) -> None:
        where, order = f"wrong tag: {registry.address}/{image}:{tag}", self._engine.built[digest]
        if digest not in self.passed:
            self.broken.append(f"{where} names an image that did not pass")
        if registry is self._registry and tag.startswith(_SCOPED):
            return
        is_scoped = "." in order.tag or tag.startswith(_SCOPED)
        if is_scoped or order.build.inputs.sources["up"].commit in self.unreviewed:
            self.broken.append(f"{where} belongs to a scope")
        if self.signs and digest not in registry.signed:
            self.broken.append(f"{where} names an unsigned image")

    def _is_withdrawn(self, digest: str) -> bool:
        return kinds.WITHDRAWN.name(kinds.digest_id(digest)) in self._registry.documents["nightly-records"]

    def _stands(self, digest: str) -> bool:
        return not any(one in self.refuted or self._is_withdrawn(one) for one in self._with_parents(digest))

    def _night_stands(self, job_id: JobId, date: str) -> bool:
        digests = self._tagged[job_id][date]
        if any(self._has_withdrawn_commit(job_id, date, one) for one in digests):
            return False
        return all(self._stands(one) and not self._has_withdrawn_generation(job_id.cell, one) for one in digests)

    def _has_withdrawn_generation(self, cell: str, digest: str) -> bool:
        """A rollback withdraws generations too, and with them what a run beside it has published on one."""
        orders = [self._engine.built[one] for one in self._with_parents(digest)]
        generations = {(JobId(cell, order.build.name), order.cache_bust) for order in orders}
        return bool(generations & self._withdrawn) and digest not in self._restored

    def _has_withdrawn_commit(self, job_id: JobId, date: str, digest: str) -> bool:
        """Likewise commits, in the nights after the one that it went back to."""
        part = job_id, self._commit(digest)
        return part in self._withdrawn and date > self._back_at.get(part, date)

    def _with_parents(self, digest: str) -> list[str]:
        return [digest, *(parent.digest for parent in self._engine.built[digest].parents.values())]

    def _newest(self, job_id: JobId) -> list[str]:
        """The job's newest published image, if its run reported it and it still stands."""
        date = max(self._tagged[job_id])
        newest = self._tagged[job_id][date][-1]
        return [newest] if date in self._promised[job_id] and self._stands(newest) else []

    def is_forced(self, order: BuildOrder) -> bool:
        """Whether the calling run was asked to force this build."""
        return order.build.name in self._intent.get().forced_images

    def all_is_quiet(self) -> None:
        """Judges the registry once every run has ended."""
        self._judge_promotions()
        for job_id, nights in self._tagged.items():
            tags = self._registry.tags[job_id.image]
            for date in set(sorted(nights)[-KEEP_LAST:]) & self._promised[job_id]:
                if tags.get(f"{job_id.cell}-{date}") not in nights[date] and self._night_stands(job_id, date):
                    self.broken.append(f"lost image: {job_id.image}:{job_id.cell}-{date} is gone")
            if job_id.cell in tags:
                self._judge_current(job_id, tags[job_id.cell])
            if job_id not in self.paused:
                self._judge_progress(job_id)
            elif (kept := self.paused[job_id]) != tags.get(job_id.cell) and (not kept or self._stands(kept)):
                self.broken.append(f"wrong tag: {job_id.image}:{job_id.cell} has left its pause")

    def _judge_current(self, job_id: JobId, digest: str) -> None:
        where, lineage = f"{job_id.image}:{job_id.cell}", self._with_parents(digest)
        if any(map(self._is_withdrawn, lineage)):
            self.broken.append(f"wrong tag: {where} names a withdrawn image")
        if self._has_withdrawn_generation(job_id.cell, digest):
            self.broken.append(f"wrong tag: {where} names an image of a withdrawn generation")
        first = min((date for date, digests in self._tagged[job_id].items() if digest in digests), default="")
        if self._has_withdrawn_commit(job_id, first, digest):
            self.broken.append(f"wrong tag: {where} names an image of a withdrawn commit")
        if self.failed.intersection(lineage):
            self.broken.append(f"wrong tag: {where} stays with an image that failed a check")
        if not self._registry.labels["app"].keys() >= set(lineage[1:]):
            self.broken.append(f"lost image: the parent of {where} is gone")

    def _judge_progress(self, job_id: JobId) -> None:
        nights, tags = self._tagged[job_id], self._registry.tags[job_id.image]
        kept = [date for date in self._promised[job_id] if f"{job_id.cell}-{date}" in tags]
        floor = max((date for date in kept if self._night_stands(job_id, date)), default=None)
        since = {digest for date in nights for digest in nights[date] if floor and date >= floor}
        if floor and tags.get(job_id.cell) not in since:
            self.broken.append(f"wrong tag: {job_id.image}:{job_id.cell} does not follow night {floor}")

    def _judge_promotions(self) -> None:
        for registry in (self._registry, self._registry.other(PRODUCTION)):
            for image, cell, ending in itertools.product(IMAGES, CELLS, ("", "-stable")):
                tag = cell + ending
                reference, digest = f"{registry.address}/{image}:{tag}", registry.tags[image].get(tag, "")
                newest = self.promoted.get((registry.address, image, tag))
                if newest and self._stands(newest) and digest != newest:
                    self.broken.append(f"wrong tag: {reference} is not the newest promotion")
                if self._is_withdrawn(digest) and f"{reference}:" not in self.warned:
                    self.broken.append(f"wrong tag: {reference} names a withdrawn image, and nobody was told")

    def mirror_is_current(self) -> None:
        """Judges the mirror, once it has been up for a whole night."""
        for image in IMAGES:
            for tag, digest in self._registry.tags[image].items():
                mirrored = self._registry.other(MIRROR).tags[image].get(tag)
                if mirrored != digest and not tag.startswith(("nightly-key-", *_SCOPED)):
                    self.broken.append(f"wrong tag: the mirror's {image}:{tag} differs")
