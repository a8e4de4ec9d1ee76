"""One run of a night: each cell's list of attempts, then the tags and the culprits."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from nightly.attempt.model import Attempt, Outcome
from nightly.attempt.scheduler import priorities, variants_before
from nightly.night import culprits
from nightly.night.choosing import shared_keys
from nightly.night.context import Context
from nightly.night.first_inputs import FirstInputs
from nightly.night.holds import Holds
from nightly.night.preflight import guard_published
from nightly.night.refresh import Refresh
from nightly.night.request import Request
from nightly.night.trials import Budget
from nightly.plan.model import Job
from nightly.publish.publisher import Publisher
from nightly.publish.restore import restore_pruned
from nightly.records import kinds
from nightly.records.cases import cases_of
from nightly.records.inputs import Inputs
from nightly.records.kinds import NightBundle
from nightly.records.merging import merge
from nightly.records.record import Failure, JobId, Record, Result
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import CannotRun, NightlyError, UsageError, logger, only_warning


class NotStarted(CannotRun):
    """The run could not begin. Its record says so."""

    def __init__(self, error: NightlyError, record: Record) -> None:
        super().__init__(str(error))
        self.record = record


class Run:
    """The chosen jobs of one night, and those that they need."""

    def __init__(self, context: Context, request: Request, chosen: set[JobId]) -> None:
        self._context, self._request, self._executor = context, request, context.executor
        self._jobs = context.plan.with_needs(chosen)
        self._earlier = context.store.records.find_night(context.date)
        self._elsewhere = shared_keys(context.plan) if request.selection.shared == "never" else set()
        to_force = {
            job for job in chosen if request.options.force and context.plan.jobs[job].key not in self._elsewhere
        }
        first = FirstInputs(context, request, self._earlier, to_force)
        self._inputs: dict[str, dict[JobId, Inputs]] = defaultdict(dict)  # by cell; those of each job's newest attempt
        for job in self._jobs:
            self._inputs[job.cell.name][job.id] = first.of(job)
        announce = context.journal.announce
        self._publisher = Publisher(context.store, context.plan, context.scopes_history, first.forced, announce)
        self._refresh = Refresh(context, self._publisher, self._elsewhere)
        self._budget = Budget(context)
        self._holds = Holds(context, self._budget, self._earlier.images if self._earlier else ())
        self._may_recover = not (context.store.scope or request.wants_these_commits)
        self._results: Outcome = {}

    def _attempts(self, chosen: Mapping[JobId, Inputs]) -> list[Attempt]:
        return [replace(one, recipient=self, built_elsewhere=self._elsewhere) for one in self._context.attempts(chosen)]

    def previews(self) -> list[tuple[Attempt, Outcome]]:
        """The first attempts, each with what it would do."""
        attempts = [attempt for chosen in self._inputs.values() for attempt in self._attempts(chosen)]
        return list(zip(attempts, stop.in_parallel(self._executor.preview, attempts), strict=True))

    def run(self, warnings: list[str]) -> Record:
        """Does it all, and gives the run's record."""
        context = self._context
        with self._executor.running():
            self._start(warnings)
            try:
                with contextlib.suppress(stop.Interrupted):
                    self._run_cells()
                    self._bisect()
            finally:
                self._executor.wait()
                context.journal.close(context.state.logs)
        self._reconcile()
        return record_of(context)

    # Before anything is built

    def _start(self, warnings: list[str]) -> None:
        """Finds whatever can be known to stop the run, and then records the night."""
        context, previews = self._context, self.previews()
        planned = {job_id: preview[job_id] for attempt, preview in previews for job_id in attempt.targets}
        if self._earlier:
            guard_published(self._earlier, context.plan.lock, planned.values(), changes_refs=self._changes_refs)
        blanks = {blank.job_id: blank for attempt, _ in previews for blank in attempt.blanks()}
        context.journal.set(blanks[job.id] for job in self._jobs)
        try:
            self._preflight(previews)
        except NightlyError as error:
            if isinstance(error, UsageError):
                raise
            raise NotStarted(error, self._record_failure_to_start(error, list(blanks.values()))) from None
        context.journal.open(warnings)
        save_lock(context, self._request)
        seconds = {job_id: 0 if result.digest else self._last_seconds(job_id) for job_id, result in planned.items()}
        self._executor.priorities = priorities(self._jobs, context.config.variants, seconds)
        for job in self._jobs:
            context.observer.planned(job.id, job.needs, seconds[job.id] or None)
        for cell in self._inputs:
            if night := context.scopes_history.paused_at(cell):
                logger.warning(
                    f"{cell} is paused: its moving tags stay with night {night} until `nightly resume --cell {cell}`"
                )

    @property
    def _changes_refs(self) -> bool:
        return self._request.is_repair and bool(self._request.lock.refs)

    def _preflight(self, previews: Sequence[tuple[Attempt, Outcome]]) -> None:
        unresolved = self._context.plan.lock.source_errors(self._context.config.sources)
        if unresolved and not any(job.build for job in self._jobs):
            raise NightlyError("\n".join(unresolved))
        self._publisher.reconciler.tagger.prepare()
        self._executor.preflight(previews)

    def _record_failure_to_start(self, error: NightlyError, blanks: Sequence[Result]) -> Record:
        """So that `status` and the webhooks tell of it. What the night has published stays."""
        context = self._context
        published = {result.job_id for result in (self._earlier.images if self._earlier else ()) if result.good}
        record = Record(lock=context.plan.lock, images=[blank for blank in blanks if blank.job_id not in published])
        for result in record.images:
            result.end("failed", f"the night could not start: {error}", Failure(cause="builder"))
            result.finished = now()
        with contextlib.suppress(NightlyError):  # the first error says more
            context.store.records.add_run(record)
        return record

    def _last_seconds(self, job_id: JobId) -> float | None:
        """How long the job's build took last, in any cell that shares it."""
        goods = filter(None, map(self._context.history.current, self._context.plan.sharers(job_id)))
        return max((span.seconds for good in goods for span in good.spans), default=None)

    # Each cell's attempts

    def _run_cells(self) -> None:
        """Runs all cells side by side. Each waits only for the variants that it comes after."""
        passed: dict[str, Future[bool]] = {cell: Future() for cell in self._inputs}

        def run_cell(cell: str) -> None:
            try:
                self._run_cell(cell, passed)
            finally:
                passed[cell].set_result(
                    all(job in self._results and self._results[job].ended_well for job in self._inputs[cell])
                )

        cells = [stop.spawn(functools.partial(run_cell, cell)) for cell in self._inputs]
        stop.all_done(cells)
        for ended in cells:
            ended.result()
        self._holds.warn_of_refusals()
        _warn_of_holds([self._results[job.id] for job in self._jobs])

    def _run_cell(self, cell: str, passed: Mapping[str, Future[bool]]) -> None:
        """A newer generation if one is due, else the present one, and then older commits for each job that fails."""
        chosen = self._inputs[cell]
        if variant := self._failed_variant(self._context.plan.jobs[next(iter(chosen))], passed):
            self._block(chosen, f"comes after the variant {variant}, which did not pass")
            return
        # A head that is known to be broken would fail every refresh, so a held cell is refreshed with its holds.
        goods = filter(None, map(self._context.history.newest, chosen))
        awaits_hold = any(good.result.held.keys() - chosen[good.result.job_id].lock.held.keys() for good in goods)
        self._publish(chosen if awaits_hold else self._refreshed(chosen))
        if not (self._may_recover and self._context.config.recover.hold):
            return
        for job_id in chosen:  # each comes after those that it needs, so one that a hold unblocks has its turn
            if lock := self._holds.find(self._results[job_id], chosen[job_id]):
                held = {other: replace(chosen[other], lock=lock) for other in self._waiting_for(job_id)}
                with only_warning("finish the holds"):
                    self._executor.prepare(self._attempts(held))
                    self._publish(self._refreshed(held) if awaits_hold else held)

    def _failed_variant(self, job: Job, passed: Mapping[str, Future[bool]]) -> str | None:
        before = variants_before(job, self._context.config.variants)
        for other in self._jobs:
            if other.cell.variant in before and not stop.result(passed[other.cell.name]):
                return other.cell.variant
        return None

    def _block(self, chosen: Mapping[JobId, Inputs], reason: str) -> None:
        stop.check()
        for attempt in self._attempts(chosen):
            for result in attempt.blanks():
                result.end("blocked", reason)
                result.finished = now()
                self.record(result)
                self._context.observer.finished(result)

    def _refreshed(self, chosen: Mapping[JobId, Inputs]) -> Mapping[JobId, Inputs]:
        context, request = self._context, self._request
        is_paused = context.history.paused_at(next(iter(chosen)).cell)
        if context.store.scope or request.is_repair or request.options.force or is_paused:
            return chosen
        return self._refresh.applied_to(chosen)

    def _waiting_for(self, failed: JobId) -> list[JobId]:
        """A job, and those that are blocked by it."""
        waiting = [failed]
        for job_id in self._inputs[failed.cell]:
            if not self._results[job_id].good and set(waiting) & set(self._context.plan.jobs[job_id].needs):
                waiting.append(job_id)
        return waiting

    def _publish(self, chosen: Mapping[JobId, Inputs]) -> None:
        """Makes the attempts whose results are these jobs' own, and whose images get their tags as they pass."""
        attempts = self._attempts(chosen)
        for job_id, inputs in list(chosen.items()):
            self._inputs[job_id.cell][job_id] = inputs
        for attempt in attempts:
            self._context.journal.set(attempt.blanks())  # so that after a kill `--failed` has these inputs
        for outcome in list(map(self._executor.submit, attempts)):
            stop.result(outcome)
        stop.check()

    def admit(self, job: Job, result: Result) -> None:
        """See `Recipient`."""
        self._publisher.admit(job, result)

    def publish(self, job: Job, result: Result) -> None:
        """See `Recipient`."""
        self._publisher.publish(job, result)

    def record(self, result: Result) -> None:
        """See `Recipient`."""
        self._results[result.job_id] = result
        self._context.journal.set([result])

    # Once all cells have ended

    def _bisect(self) -> None:
        context, shared = self._context, self._request.selection.shared
        # The cells' own jobs wait for `--shared only`, so it leaves the bisection to them.
        if not (self._may_recover and context.config.recover.bisect) or shared == "only":
            return
        results = [self._results[job.id] for job in self._jobs]
        with only_warning("look for the culprits"):
            for result in results:
                result.cases = culprits.cases_of_failure(context, result, self._inputs[result.cell][result.job_id].lock)
            if not any(map(cases_of, results)):
                return
            self._executor.wait()
            context.journal.save_all()  # a bisection takes hours
            self._reconcile()
            if shared:
                self._budget.limit -= min(self._cells_elsewhere(), self._budget.limit // 2)
            culprits.bisect_open_cases(context, results, self._budget)

    def _cells_elsewhere(self) -> int:
        """How many cells are still running on other machines. Each may need a build for a hold."""
        night = self._context.store.records.night(self._context.date)
        finished = {result.job_id for result in night.images if result.finished}
        return len({job_id.cell for job_id in self._context.plan.jobs.keys() - finished} - self._inputs.keys())

    def _reconcile(self) -> None:
        """Mends what other runs, prunes and outages did to this run's tags."""
        store = self._context.store
        with (
            contextlib.suppress(stop.Interrupted),
            only_warning("make sure that no other machine has undone this run's tags"),
        ):
            stop.check()
            store.records.refresh()
            restore_pruned(store, self._context.config)
            self._publisher.reconcile(self._inputs.keys())


def save_lock(context: Context, request: Request) -> None:
    """Stores the lock that a night begins with. A replay or a repair has its inputs in its results."""
    records, lock = context.store.records, context.plan.lock
    stored = records.read(kinds.LOCK, lock.date)
    if not stored or (stored != lock and not request.is_repair):
        records.write(kinds.LOCK, lock.date, lock)


def record_of(context: Context) -> Record:
    """The run's record, as it is printed."""
    runs = {run.run: run for run in context.journal.runs()}
    night = NightBundle(lock=context.plan.lock, runs=runs)
    with contextlib.suppress(NightlyError, stop.Interrupted):  # the culprits are no reason to lose it
        return context.store.records.merged(night)
    return merge(night.lock, runs.values())


def _warn_of_holds(results: Collection[Result]) -> None:
    """Gives one warning for all the cells that have the same hold."""
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        for name, hold in result.held.items() if result.good else ():
            what = f"{name} is held at {hold.label(hold.commit)} since night {hold.since}"
            cells[what, f"at {hold.label(hold.head)} {hold.reason}"].append(result.cell)
    for (what, why), names in cells.items():
        logger.warning(f"{what} in {', '.join(dict.fromkeys(names))}, because {why}")
