"""Builds and checks images for a verdict alone, within the night's budget. Holds and bisections both do."""

import functools
import uuid
from collections.abc import Callable, Mapping

from nightly.attempt.model import Attempt, Outcome
from nightly.config.lock import Versioned
from nightly.night.context import Context
from nightly.records import kinds
from nightly.records.kinds import Trial
from nightly.support import stop

_TO_SEARCH = 12  # builds for each builder, since a wider search makes more


class OutOfBuilds(Exception):
    """The night's budget does not cover the next step."""


class Budget:
    """A night's allowance of builds, for all machines. Each spending is a document named `spent-DATE-COUNT-ID`."""

    def __init__(self, context: Context) -> None:
        self._records, self._date = context.store.records.scoped(""), context.date
        self._own: set[str] = set()
        # A hold may have to build every image once more.
        searching = _TO_SEARCH * (len(context.config.build.builders) or 1)
        self.limit = context.config.recover.builds or len({job.key for job in context.plan.jobs.values()}) + searching

    def spend(self, builds: int) -> None:
        """Books builds before they start, or raises OutOfBuilds."""
        if self._spent() + builds > self.limit:
            raise OutOfBuilds
        booking = f"{self._date}-{builds}-{uuid.uuid4().hex[:8]}"
        self._own.add(kinds.SPENT.name(booking))
        self._records.write(kinds.SPENT, booking, Versioned())
        # Of two machines that book at once, at least the later one sees both bookings here.
        if self._spent() > self.limit:
            raise OutOfBuilds

    def _spent(self) -> int:
        self._records.refresh()
        bookings = {*self._records.named(kinds.SPENT, f"{self._date}-"), *self._own}
        return sum(int(name.split("-")[2]) for name in bookings)


class Trials:
    """Makes attempts for their verdicts, and stores those, so that no machine makes the same trial again."""

    def __init__(self, context: Context, budget: Budget | None = None) -> None:
        self._executor, self._budget = context.executor, budget
        self._verdicts = context.store.records.scoped(kinds.BISECT_SCOPE)
        self.known: dict[str, Trial] = {}  # by the trial's name
        self.builds = 0  # the trials that built anything

    def is_new(self, name: str, attempt: Attempt) -> bool:
        """Whether this trial can be made, and neither this run nor an earlier one has made it."""
        if name not in self.known and (stored := self._verdicts.read(kinds.TRIAL, name)):
            self.known[name] = stored
        return bool(attempt.jobs[-1].build) and name not in self.known

    def remember(self, name: str, trial: Trial) -> None:
        """Stores a verdict."""
        self.known[name] = trial
        self._verdicts.write(kinds.TRIAL, name, trial)

    def width(self, attempt: Attempt) -> int:
        """How many such trials can be built at once."""
        build = attempt.jobs[-1].build
        return self._executor.width(build) if build else 1

    def make(self, attempts: Mapping[str, Attempt], judge: Callable[[Outcome], Trial]) -> None:
        """Makes the new ones side by side, as many as the budget covers. For none it raises OutOfBuilds.

        What `judge` raises is raised once the other verdicts are stored.
        """
        paid: dict[str, tuple[Attempt, Outcome]] = {}
        try:
            for name, attempt in attempts.items():
                if self.is_new(name, attempt):
                    paid[name] = attempt, self._pay_for(attempt)
        except OutOfBuilds:
            if not paid:
                raise
        self._executor.preflight(paid.values())

        def make_one(name: str) -> None:
            outcome = stop.result(self._executor.submit(attempts[name]))
            stop.check()
            self.builds += any(result.spans for result in outcome.values())
            self.remember(name, judge(outcome))

        trials = [stop.spawn(functools.partial(make_one, name)) for name in paid]
        stop.all_done(trials)
        for trial in trials:
            trial.result()

    def _pay_for(self, attempt: Attempt) -> Outcome:
        preview = self._executor.preview(attempt)
        builds = sum(result.status == "build" and not self._executor.has_built(result) for result in preview.values())
        if builds and self._budget:
            self._budget.spend(builds)
        return preview
