"""Chooses what each job starts from: the heads, its own record in a replay, and a new generation for --force."""

from collections.abc import Collection
from dataclasses import replace

from nightly.config.lock import Lock
from nightly.night.context import Context
from nightly.night.mover import with_holds
from nightly.night.request import Request
from nightly.plan.model import Job
from nightly.records.inputs import Inputs, built_from
from nightly.records.record import Generation, JobId, Record, Result
from nightly.support.clock import now
from nightly.support.stop import Once


class FirstInputs:
    """The inputs of a run's first attempts. `night` is what earlier runs of the same night have recorded."""

    def __init__(self, context: Context, request: Request, night: Record | None, to_force: Collection[JobId]) -> None:
        self._context, self._request, self._to_force = context, request, to_force
        self._night = night or Record(lock=context.plan.lock)
        self._is_replay = request.is_repair and not request.lock.file
        self._anew = Generation.of_force(context.date, now())
        self.forced = self._anew if to_force else None
        self._unfinished = [one.generations for one in self._night.images if not one.finished]
        self._exists: Once[bool] = Once()  # all jobs must get the same answer for one build
        self._recorded = self._results_to_take_up()

    def _results_to_take_up(self) -> dict[JobId, Result]:
        """The jobs that go on from the inputs of an earlier result of this night."""
        recorded: dict[JobId, Result] = {}
        for result in self._night.images:
            if result.key and (result.good or self._is_replay or self._is_to_finish(result)):
                recorded[result.job_id] = result
        # A later run that failed, as with --force, leaves a job with what it had published.
        keys = {result.job_id: result.key for result in self._night.images}
        for result in self._night.results:
            if result.good and not result.purpose and result.key == keys.get(result.job_id):
                recorded[result.job_id] = result
        return recorded

    def _is_to_finish(self, result: Result) -> bool:
        """Only a repair takes up what a --force has not finished."""
        return not result.finished and (self._request.is_repair or not result.generation.is_forced)

    def of(self, job: Job) -> Inputs:
        """The inputs for one job."""
        inputs = Inputs(self._lock(job), self._generations(job))
        for other in self._context.plan.with_needs({job.id}):
            if self._is_another_runs(other, inputs):
                inputs = replace(inputs, generations={**inputs.generations, other.name: self._anew})
        return inputs

    def _is_another_runs(self, job: Job, inputs: Inputs) -> bool:
        """Whether an earlier --force has yet to push this build. It may still be at work, so the own tag is its."""
        context, generation = self._context, inputs.generations[job.name]
        is_begun = any(begun.get(job.name) == generation for begun in self._unfinished)
        is_tonights_force = generation.is_forced and generation.night == context.date
        if not (is_begun and is_tonights_force) or generation in self._forced_before(job.id):
            return False
        preview = context.executor.preview(context.attempt(inputs, [job.id]))[job.id]
        return not self._exists(preview.own_tag, lambda: bool(preview.digest))

    def _lock(self, job: Job) -> Lock:
        context = self._context
        heads = lock = context.plan.lock.for_cell(job.cell.name)
        if self._is_replay and job.id in self._recorded:
            lock = self._with_refs(built_from(self._recorded[job.id], context.plan.lock), heads)
        # So a workflow's cell jobs take over what `--shared only` has held, and a job that is run again finds its tags.
        for other in reversed(context.plan.with_needs({job.id})):
            if other.id in self._recorded:
                lock = self._with_holds_of(self._recorded[other.id], lock)
        if self.forced and context.config.recover.hold and not self._request.is_repair and not context.store.scope:
            return self._with_standing_holds(job, lock)
        return lock

    def _with_refs(self, lock: Lock, heads: Lock) -> Lock:
        mover = self._context.mover
        names = [name for ref in self._request.lock.refs or () for name in mover.with_pins(ref.partition("=")[0])]
        return with_holds(mover.move(lock, heads, names), {n: hold for n, hold in lock.held.items() if n not in names})

    def _with_holds_of(self, result: Result, lock: Lock) -> Lock:
        """The lock with a result's holds, if both began with the same commits."""
        recorded = built_from(result, self._night.lock)
        holds = {name: hold for name, hold in result.held.items() if name not in lock.held}
        if not holds or any(_head(recorded, name) != _head(lock, name) for name in {*result.inputs.sources, *holds}):
            return lock
        return with_holds(self._context.mover.move(lock, recorded, holds), lock.held | holds)

    def _with_standing_holds(self, job: Job, lock: Lock) -> Lock:
        """--force is for the image that the job has, and not for a broken head."""
        good = self._context.history.current(job.id)
        if not good or good.time >= lock.time:
            return lock
        holds = {
            name: hold.model_copy(update={"head": lock.position(name) or hold.head})
            for name, hold in good.result.held.items()
        }
        held = self._context.mover.rewind(lock, built_from(good.result, lock), holds.keys() - lock.held.keys())
        return with_holds(held, holds | lock.held)

    def _generations(self, job: Job) -> dict[str, Generation]:
        context = self._context
        generations = context.generations(job.id)
        # Its own record counts, or else that of a cell which has given this job's dated tags to its image tonight.
        alike = context.plan.sharing_tags(job.id, lambda one: one.tags)
        if recorded := next(filter(None, map(self._recorded.get, alike)), None):
            generations |= {image: one for image, one in recorded.generations.items() if one.night}
        # A forced build has no fallback, so all that shares it or is built on it follows.
        for image in generations.keys() & context.config.images.keys():
            other = JobId(job.cell.name, image)
            if other in self._to_force and self.forced:
                generations[image] = self.forced
            else:
                generations[image] = max([generations[image], *self._forced_before(other)], key=lambda one: one.rank)
        return generations

    def _forced_before(self, job_id: JobId) -> list[Generation]:
        context = self._context
        sharers = context.plan.sharers(job_id) if job_id in context.plan.jobs else ()
        newest = [one.generation(job_id, sharers, context.date) for one in (context.history, context.scopes_history)]
        return [generation for generation in filter(None, newest) if generation.is_forced]


def _head(lock: Lock, name: str) -> str | None:
    return lock.held[name].head if name in lock.held else lock.position(name)
