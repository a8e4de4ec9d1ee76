"""Says what each public tag should name. It follows from the records, and nothing here reads or writes a registry."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from nightly.records.kinds import Pause, Retag
from nightly.records.record import JobId, LastGood, Result, newest
from nightly.support.reference import tag_of

MAIN = ""  # stands for the project's own registry


class Tag(NamedTuple):
    """A public tag of one image's repository."""

    image: str
    name: str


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
    night: str = ""  # that gave it, unless a promotion did


@dataclass
class History:
    """All that decides the tags."""

    passes: Sequence[LastGood]
    pauses: Mapping[str, Pause]  # by cell; those that have not ended
    stands: Callable[[Result], bool]
    promotions: Sequence[Retag] = field(default_factory=list)
    pruned: frozenset[str] = frozenset()  # digests that are known to be gone, although their records are not

    def all_passes(self) -> list[LastGood]:
        """The passes, and those that a rollback went back to."""
        restored = [good for pause in self.pauses.values() for good in pause.restored]
        return [good for good in (*self.passes, *restored) if good.result.digest not in self.pruned]

    def may_have_moving_tags(self, good: LastGood) -> bool:
        """Whether the image still stands, and is not newer than its cell's pause."""
        if not self.stands(good.result):
            return False
        pause = self.pauses.get(good.result.cell)
        if not pause:
            return True
        restored = pause.restored_for(good.result.job_id)
        return restored is not None and (good is restored or good.time < restored.time)


def last_good(history: History) -> dict[JobId, LastGood]:
    """For each job, the image that its moving tags should name."""
    by_job = defaultdict(list)
    for good in filter(history.may_have_moving_tags, history.all_passes()):
        by_job[good.result.job_id].append(good)
    return {job_id: newest(candidates) for job_id, candidates in by_job.items()}


def wanted(history: History) -> dict[str, dict[Tag, Want]]:
    """The wanted tags of the main registry, which are also each mirror's, and of each that was promoted to."""
    tags: dict[str, dict[Tag, Want]] = defaultdict(dict)
    for registry, tag, want in _promoted_tags(history):
        tags[registry][tag] = want
    tags[MAIN] |= _dated_tags(history) | _moving_tags(history)
    return tags


def _claims(history: History, references: Callable[[LastGood], Iterable[str]]) -> dict[Tag, list[LastGood]]:
    claims = defaultdict(list)
    for good in history.all_passes():
        for reference in references(good):
            claims[Tag(good.result.image, tag_of(reference))].append(good)
    return claims


def _want(holder: LastGood | None, rule: Rule, claims: Sequence[LastGood]) -> Want:
    digest = holder.result.digest if holder else None
    others = frozenset(good.result.digest or "" for good in claims) - {digest}
    giver = holder or claims[0]
    return Want(digest, rule, giver.result.cell, others, night=giver.date)


def _dated_tags(history: History) -> dict[Tag, Want]:
    claims = _claims(history, lambda good: good.result.dated_tags)
    return {tag: _want(newest(claimed), Rule.NEVER, claimed) for tag, claimed in claims.items()}


def _moving_tags(history: History) -> dict[Tag, Want]:
    current = last_good(history)
    tags = {}
    for tag, claims in _claims(history, lambda good: good.result.moving_tags).items():
        allowed = [good for good in claims if history.may_have_moving_tags(good)]
        holder = newest(allowed) if allowed else None
        if holder and holder is current[holder.result.job_id]:
            rule = Rule.ALWAYS
        else:  # such as an older version's tag, which has to move only if its image may no longer have it
            rule = Rule.NEVER if len(allowed) == len(claims) else Rule.IF_OURS
        tags[tag] = _want(holder, rule, claims)
    return tags


class _Promoted(NamedTuple):
    result: Result
    rule: Rule
    promotion: Retag


def _promoted_tags(history: History) -> Iterable[tuple[str, Tag, Want]]:
    """A promoted tag names the image of its newest promotion that still stands."""
    claims: dict[tuple[str, Tag], list[_Promoted]] = defaultdict(list)
    for promotion in sorted(history.promotions, key=lambda promotion: promotion.updated):
        for result in promotion.images:
            for reference in result.tags:
                if reference not in result.moving_tags or promotion.to:  # else it is a rollback's announcement
                    rule = Rule.NEVER if reference in promotion.dated_tags else Rule.IF_OURS
                    tag = Tag(result.image, tag_of(reference))
                    claims[promotion.to, tag].append(_Promoted(result, rule, promotion))
    for (registry, tag), claimed in claims.items():
        standing = [claim for claim in claimed if claim.rule is Rule.NEVER or history.stands(claim.result)]
        digest = standing[-1].result.digest if standing else None
        others = frozenset(claim.result.digest or "" for claim in claimed) - {digest}
        last = claimed[-1]
        yield registry, tag, Want(digest, last.rule, last.result.cell, others, (standing or claimed)[-1].promotion)
