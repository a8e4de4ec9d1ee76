"""Finds, for one failing image, the fewest inputs to hold."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime

from nightly.config.lock import Hold, Lock
from nightly.plan.model import Job
from nightly.recover import cases
from nightly.recover.budget import OutOfBuilds
from nightly.recover.context import Context
from nightly.recover.history import Sighting
from nightly.recover.hold_trials import HoldTrial, HoldTrials
from nightly.recover.search import ever_fewer
from nightly.recover.symptom import Symptom
from nightly.recover.upstreams import position_of
from nightly.store.record import Result

Names = frozenset[str]


@dataclass(frozen=True)
class Found:
    """A choice of holds with which the image passes."""

    view: Lock  # the cell's lock with these holds
    names: Names
    failures: dict[str, Symptom]  # how the image fails if one input is let go, as far as the budget let that be tried


class HoldSearch:
    """The search of one cell. It goes from the cell's lock, `view`, back towards the image's last good night."""

    def __init__(self, context: Context, failed: Result, symptom: Symptom, view: Lock, good: Sighting, jobs: list[Job]):
        """`jobs` are the failing one and those that it needs."""
        self._context, self._mover = context, context.mover
        self.failed, self.symptom, self.view, self.good = failed, symptom, view, good
        moved = self._mover.moved(good.lock, view, jobs)
        self.excluded = {name: why for name in moved if (why := self._cannot_be_held(name))}
        # What was held last night is the least likely to have been mended, so it is let go last.
        self.moved = sorted((name for name in moved if name not in self.excluded), key=good.lock.held.__contains__)

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for cells that fail alike after the same moves, which one search can speak for."""
        ends = [(name, position_of(self.good.lock, name), position_of(self.view, name)) for name in self.moved]
        return str(self.symptom), *(end for end in ends if end[0] in self.view.sources)

    def find(self, trials: HoldTrials, learnt: Iterable[Collection[str]]) -> Found | None:
        """The fewest holds that pass, or None if none does. What other cells have `learnt` is tried first."""
        tried: dict[Names, tuple[Lock, HoldTrial]] = {}

        def passes(names: Names) -> bool:
            for view in () if names in tried else self.views(names):
                tried[names] = view, trials.verdict(self.symptom, view)
                if names:
                    verdict = "passes" if tried[names][1].passed else "fails"
                    self._context.observer.say(f"hold: {self} {verdict} with {', '.join(sorted(names))} held")
                if tried[names][1].passed:
                    break
            return names in tried and tried[names][1].passed

        best, vouched_for = None, [*learnt, self.good.lock.held]
        try:
            for names in ever_fewer(self.moved, [(), *vouched_for, self._named_by_step()], passes):
                best = names
        except OutOfBuilds:
            # With all held and none shown to be to blame, the night would only pass off an old image as new.
            if best is None or (len(best) == len(self.moved) and not any(map(best.issubset, vouched_for))):
                raise
        if best is None:
            return None
        released = {name: tried[best - {name}][1].symptom for name in best if best - {name} in tried}
        failures = {name: symptom for name, symptom in released.items() if symptom}
        return Found(self._with_holds(tried[best][0], best, failures), best, failures)

    def views(self, names: Collection[str]) -> list[Lock]:
        """The locks that hold these inputs: at later commits that a bisection cleared, then at the last good ones."""
        last_good = later = self._mover.rewind(self.view, self.good.lock, names)
        for name in names:
            if commit := self._later_good_commit(name):
                later = self._mover.at_commit(later, name, commit)
        views = [later, last_good] if later != last_good else [last_good]
        return [self._with_holds(view, names, {}) for view in views]

    def __str__(self) -> str:
        return f"{self.failed.image} in {self.failed.cell}"

    def _later_good_commit(self, name: str) -> str | None:
        hold = self.good.lock.held.get(name)
        case = cases.load(self._context.store.records, cases.of_hold(name, hold, self.view)) if hold else None
        commit = case.last_good.get(name) if case else None
        return commit if hold and commit != hold.commit else None

    def _with_holds(self, view: Lock, names: Collection[str], failures: dict[str, Symptom]) -> Lock:
        """The lock with a note of each hold. A pinned source that follows its holder back is held too."""
        held = dict(self.view.held)
        for leader in names:
            earlier = None if leader in failures else self.good.lock.held.get(leader)
            reason = earlier.reason if earlier else failures.get(leader, self.symptom).with_error
            for name in self._mover.with_pins(leader):
                commit, before = position_of(view, name), position_of(self.view, name)
                if commit and before and commit != before:
                    head = held[name].head if name in held else before
                    ahead = held[name].ahead if name in held else []
                    held[name] = Hold(commit=commit, head=head, since=self._since(leader), reason=reason, ahead=ahead)
        return view.model_copy(update={"held": held})

    def _since(self, name: str) -> str:
        holds = (lock.held.get(name) for lock in (self.good.lock, self.view))
        return min((hold.since for hold in holds if hold), default=self.view.date)

    def _cannot_be_held(self, name: str) -> str | None:
        since, tonight = (datetime.strptime(date, "%y%m%d%H") for date in (self._since(name), self.view.date))
        if (tonight - since).total_seconds() >= (self._context.planner.project.config.recover.hold or 0):
            return f"the hold of {name} since night {self._since(name)} has run out"
        rewound = self._mover.rewind(self.view, self.good.lock, [name])
        lost = [rewound.errors[other] for other in self.view.sources if other not in rewound.sources]
        return f"{name} cannot go back to its last good commit: {lost[0]}" if lost else None

    def _named_by_step(self) -> list[str]:
        """The inputs that the failing step mentions, as `RUN --mount=from=pytorch` does."""
        words = re.findall(r"[\w.-]+", self.failed.failure.step if self.failed.failure else "")
        return [name for name in self.moved if set(self._mover.with_pins(name)).intersection(words)]
