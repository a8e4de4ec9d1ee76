"""What follows from the records: which images stand, which is each job's current one, and what each tag should name.

Nothing here reads or writes a registry. `loading.py` makes a history.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple

from nightly.records import kinds
from nightly.records.kinds import Pause, Retag
from nightly.records.queries import newest
from nightly.records.record import CheckResult, Generation, JobId, LastGood, Record, Result, generation_mark
from nightly.support.reference import tag_of

MAIN = ""  # stands for the project's own registry


class Tag(NamedTuple):
    """A public tag of one image's repository."""

    image: str
    name: str


# What one image at a time can have: to be a job's current image, to be its newest, or a moving tag.
Place = tuple[Literal["current", "newest", "tag"], JobId | Tag]


class Rule(Enum):
    """When a tag is changed to what is wanted."""

    ALWAYS = "whatever it names"
    IF_OURS = "if it names another image that the records gave it, and so is nobody else's"
    NEVER = "its own run writes it, and from then on it is only copied"


class Want(NamedTuple):
    """What a tag should name. No digest means that no image is left for it."""

    digest: str | None
    rule: Rule
    cell: str
    others: frozenset[str] = frozenset()  # what else the records have given it
    promotion: Retag | None = None  # that gave it
    lost: frozenset[str] = frozenset()  # those of its promoted images that may not have it

    def is_met_by(self, present: str | None) -> bool:
        """Whether a tag that names this digest can stay as it is."""
        return present == self.digest or (self.rule is not Rule.ALWAYS and present not in self.others)


def places_of(good: LastGood) -> list[Place]:
    """The places that an image is a candidate for."""
    result = good.result
    tags: list[Place] = [("tag", Tag(result.image, tag_of(tag))) for tag in result.moving_tags]
    return [("current", result.job_id), ("newest", result.job_id), *tags]


@dataclass(frozen=True)
class History:
    """The records as one listing shows them."""

    notes: Mapping[JobId, LastGood]  # what was stored as each job's newest image
    passes: Sequence[LastGood]  # what the nights that were read have published
    pauses: Mapping[str, Pause]  # each cell's newest rollback, ended or not
    withdrawn: Collection[str]  # names of documents
    failures: Callable[[str], Sequence[CheckResult]]  # the checks that a digest has failed, and not passed since
    promotions: Sequence[Retag] = ()
    nights: Sequence[Record] = ()  # the newest, oldest first, for a view that asked for them
    gone: frozenset[str | None] = frozenset()  # digests that are known to be pruned, although their records are not

    def withdrawing(self, marks: Iterable[str]) -> "History":
        """The history as it is once these are withdrawn too."""
        return replace(self, withdrawn={*self.withdrawn, *map(kinds.withdrawal, marks)})

    # Standing

    def stands(self, result: Result) -> bool:
        """The one rule for what may be promoted, exported, held at or built on."""
        return not self.why_not(result)

    def why_not(self, result: Result) -> str:
        """What keeps a result from standing, in words that follow "was". Empty if nothing does."""
        if lost := self._why_lost(result):
            return lost
        failing = self.failing(result)
        return f"good, and has failed {', '.join(failing)} since" if failing else ""

    def keeps_tags(self, result: Result) -> bool:
        """Whether it stands, or fails a check now after it had passed, so that nothing better is known."""
        return not self._why_lost(result)

    def _why_lost(self, result: Result) -> str:
        if result.digest and self.is_withdrawn(result):
            return "withdrawn"
        if not result.good:
            return result.status
        for image, one in result.lineage().items():
            for failure in self.failures(one.digest):
                if any(skipped.is_same_check(failure) for skipped in one.untested):
                    what = "untested, and" if image == result.image else f"built on an untested {image}, which"
                    return f"{what} has failed {failure.name} since"
        return ""

    def failing(self, result: Result) -> list[str]:
        """The required checks that an image, or one under it, has failed after it had passed."""
        names = []
        for image, one in result.lineage().items():
            # The job's newest pass of this digest knows which checks there are now.
            last = self._last_passes.get((JobId(result.cell, image), one.digest), result)
            if last.image == image:
                failed = [failure.name for failure in self.failures(one.digest) if _counts(failure, last)]
                names += [name if image == result.image else f"{name} of {image}" for name in failed]
        return names

    def has_mark(self, mark: str) -> bool:
        """Whether a rollback has withdrawn this; see `Result.marks`."""
        return kinds.withdrawal(mark) in self.withdrawn

    def is_withdrawn(self, result: Result) -> bool:
        """Whether a rollback has taken back this image, or the one that a build would make."""
        return any(map(self.has_mark, self.marks_against(result)))

    def marks_against(self, result: Result) -> list[str]:
        """The marks of which any one withdraws a result."""
        marks = [result.digest or result.own_tag or "", generation_mark(result.job_id, result.generation)]
        if not self.is_restored(result):
            marks += result.generation_marks
        marks += [parent.digest for parent in result.parents.values()]
        return marks if result.revived or self._precedes_rollback(result) else [*marks, result.commits_mark]

    def is_restored(self, result: Result) -> bool:
        """Whether a rollback has left the job at this image, as it does with a held one whose parent goes back."""
        pause = self.pauses.get(result.cell)
        restored = pause.restored_for(result.job_id) if pause else None
        return restored is not None and restored.digest == result.digest

    def _precedes_rollback(self, result: Result) -> bool:
        """An image from before the withdrawn ones may have their commits, and can still be gone back to."""
        pause = self.pauses.get(result.cell)
        if not (pause and result.finished):
            return bool(result.finished)
        return all(result.finished < (left.result.finished or pause.written) for left in pause.left)

    # The current image

    def current(self, job_id: JobId) -> LastGood | None:
        """The one definition of "last good": the image that a job's moving tags should name."""
        return self.holders.get(("current", job_id))

    def currents(self) -> dict[JobId, LastGood]:
        """Each job's current image."""
        return {good.result.job_id: good for good in self._each_jobs("current")}

    def _each_jobs(self, wanted: str) -> list[LastGood]:
        return [good for (kind, _), good in self.holders.items() if good and kind == wanted]

    def newest(self, job_id: JobId) -> LastGood | None:
        """The image that would be the current one, if the job's cell were not paused."""
        return self.holders.get(("newest", job_id))

    def unnoted(self) -> list[LastGood]:
        """The notes that are due: each job's newest image, with a newer --force, unless its note says just that."""
        due = []
        for good in self._each_jobs("newest"):
            job_id = good.result.job_id
            later = [one for one in self._generations(job_id, [job_id]) if one.rank > generation_of(good).rank]
            forced = max((one for one in later if one.is_forced), key=lambda one: one.rank, default=None)
            if good.identity not in self._noted or self.notes[job_id].forced != forced:
                due.append(good.model_copy(update={"forced": forced}))
        return due

    def paused_at(self, cell: str) -> str | None:
        """The night that a rollback has paused the cell at."""
        pause = self.pauses.get(cell)
        return pause.night if pause and not pause.ended else None

    def may_hold(self, good: LastGood) -> bool:
        """Whether an image may have moving tags: it keeps its tags, and is not newer than its cell's pause."""
        return ("current", good.result.job_id) in self.may_take(good)

    def _is_after_pause(self, good: LastGood) -> bool:
        if not self.paused_at(good.result.cell):
            return False
        restored = self.pauses[good.result.cell].restored_for(good.result.job_id)
        return restored is None or (good is not restored and good.time >= restored.time)

    def may_take(self, good: LastGood) -> list[Place]:
        """The places that an image may have. A pause keeps it from all but that of its job's newest."""
        if good.digest in self.gone or not self.keeps_tags(good.result):
            return []
        return [("newest", good.result.job_id)] if self._is_after_pause(good) else places_of(good)

    @functools.cached_property
    def _noted(self) -> set[tuple[JobId, str, str]]:
        return {note.identity for note in self.notes.values()}

    @functools.cached_property
    def published(self) -> list[LastGood]:
        """Every image that is known to have been published."""
        unnoted = (good for good in self.passes if good.identity not in self._noted)
        return [*self.notes.values(), *unnoted, *self._restored]

    @functools.cached_property
    def _restored(self) -> list[LastGood]:
        return [good for pause in self.pauses.values() if not pause.ended for good in pause.restored]

    @functools.cached_property
    def _last_passes(self) -> dict[tuple[JobId, str | None], Result]:
        by_time = sorted(self.published, key=lambda good: good.result.finished or good.time)
        return {(good.result.job_id, good.result.digest): good.result for good in by_time}

    @functools.cached_property
    def _claims(self) -> dict[Place, list[LastGood]]:
        claims = defaultdict(list)
        for good in self.published:
            for place in places_of(good):
                claims[place].append(good)
        return dict(claims)

    @functools.cached_property
    def _allowed(self) -> dict[Place, list[LastGood]]:
        allowed: dict[Place, list[LastGood]] = {place: [] for place in self._claims}
        for good in self.published:
            for place in self.may_take(good):
                allowed[place].append(good)
        return allowed

    @functools.cached_property
    def holders(self) -> dict[Place, LastGood | None]:
        """The image that has each place."""
        return {place: newest(allowed) if allowed else None for place, allowed in self._allowed.items()}

    def open_places(self) -> dict[Place, LastGood | None]:
        """The places that an image has lost, where neither a note nor a pause says which image follows it."""
        restored = {good.identity for good in self._restored}
        noted_or_restored, places = self._noted | restored, {}
        for place, holder in self.holders.items():
            settled = self._noted if place[0] == "newest" else noted_or_restored
            if self._is_contested(place) and not (holder and holder.identity in settled):
                places[place] = holder
        return places

    def _is_contested(self, place: Place) -> bool:
        """Whether some image that the records gave this place may not have it."""
        return len(self._allowed[place]) < len(self._claims[place])

    # Generations

    def generation(self, job_id: JobId, sharers: Iterable[JobId], until: str) -> Generation | None:
        """The newest generation, up to that night, that has passed in any of the jobs that share this job's build."""
        usable = [one for one in self._generations(job_id, sharers) if one.night <= until]
        return max(usable, key=lambda one: (one.rank, one.name), default=None)

    def _generations(self, job_id: JobId, sharers: Iterable[JobId]) -> list[Generation]:
        passed: set[Generation] = set()
        for other in sharers:
            for good in self._allowed.get(("newest", other), ()):
                passed.update(filter(None, [generation_of(good), good.forced]))
        return [one for one in passed if not self.has_mark(generation_mark(job_id, one))]

    # Tags

    def tags(self) -> dict[str, dict[Tag, Want]]:
        """The wanted tags of the main registry, which are also each mirror's, and of each that was promoted to."""
        tags = self.promoted_tags()
        tags[MAIN] |= self._dated_tags() | self._moving_tags()
        return tags

    def _dated_tags(self) -> dict[Tag, Want]:
        tags = {}
        for good in sorted(self.published, key=lambda good: good.written or good.time):
            for reference in good.result.dated_tags:
                tags[Tag(good.result.image, tag_of(reference))] = Want(good.result.digest, Rule.NEVER, good.result.cell)
        return tags

    def _moving_tags(self) -> dict[Tag, Want]:
        tags = {}
        for place, holder in self.holders.items():
            tag, claims = place[1], self._claims[place]
            if not isinstance(tag, Tag):
                continue
            if holder and holder is self.current(holder.result.job_id):
                rule = Rule.ALWAYS
            else:  # such as an older version's tag, which has to move only if its image may no longer have it
                rule = Rule.IF_OURS if self._is_contested(place) else Rule.NEVER
            tags[tag] = _want(holder.result if holder else None, rule, [good.result for good in claims])
        return tags

    def promoted_tags(self) -> dict[str, dict[Tag, Want]]:
        """By registry. A promoted tag names the image of its newest promotion that keeps its tags."""
        claims: dict[tuple[str, Tag], list[tuple[Result, Retag]]] = defaultdict(list)
        tags: dict[str, dict[Tag, Want]] = defaultdict(dict)
        for promotion in sorted(self.promotions, key=lambda promotion: promotion.updated):
            for result in promotion.images:
                # In the main registry, moving tags are only a rollback's announcement.
                for reference in result.tags if promotion.to else result.dated_tags:
                    tag = Tag(result.image, tag_of(reference))
                    if reference in promotion.dated_tags:
                        tags[promotion.to][tag] = Want(result.digest, Rule.NEVER, result.cell)
                    else:
                        claims[promotion.to, tag].append((result, promotion))
        for (registry, tag), claimed in claims.items():
            tags[registry][tag] = self._promoted_tag(claimed)
        return tags

    def _promoted_tag(self, claims: Sequence[tuple[Result, Retag]]) -> Want:
        results = [result for result, _ in claims]
        kept = [claim for claim in claims if self.keeps_tags(claim[0])]
        want = _want(kept[-1][0] if kept else None, Rule.IF_OURS, results)
        lost = want.others - {result.digest for result, _ in kept}
        return want._replace(cell=results[-1].cell, promotion=(kept or claims)[-1][1], lost=lost)


def generation_of(good: LastGood) -> Generation:
    """The generation of a published image. Where its result does not say since when, its build does."""
    return Generation(name=good.result.cache_bust, night=good.refreshed)


def _want(holder: Result | None, rule: Rule, claims: Sequence[Result]) -> Want:
    digest = holder.digest if holder else None
    others = frozenset(filter(None, {result.digest for result in claims} - {digest}))
    return Want(digest, rule, (holder or claims[0]).cell, others)


def _counts(failure: CheckResult, result: Result) -> bool:
    """Whether a digest's failure speaks against a result that passed. Cells may check one image in several lanes."""
    named = [outcome for outcome in result.outcomes if outcome.name == failure.name]
    if named:
        return any(outcome.required and outcome.is_same_check(failure) for outcome in named)
    # The check is new if it failed after this result, and else it has been removed.
    return bool(failure.required and failure.span and result.finished and failure.span.started > result.finished)
