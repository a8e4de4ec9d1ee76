"""Runs a night: checks all that can be known beforehand, then starts each image the moment its needs are done."""

import functools
import graphlib
import queue
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from statistics import mean

from nightly.plan.model import Build, Job
from nightly.run import schedule
from nightly.run.checks import Checker
from nightly.run.compiler import Compiler
from nightly.run.context import Run
from nightly.run.executor import Executor
from nightly.run.inputs import BuildInputs, load_secrets
from nightly.run.journal import Journal
from nightly.run.pool import Pool
from nightly.run.survey import Survey, blank_result
from nightly.run.worker import Worker
from nightly.store.record import Place, Record, Result
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError
from nightly.support.once import Once

_WIND_DOWN = 3.5  # seconds for builds and containers to end after a signal


def shared_keys(jobs: Iterable[Job]) -> set[str]:
    return {key for key, count in Counter(job.build.key for job in jobs if job.build).items() if count > 1}


def run_night(run: Run, left_to_others: Iterable[str] = (), recorded: bool = True) -> Record:
    survey = Survey(run)
    preview = survey.preview()
    if recorded:
        _guard_published(run, survey, preview)
    with run.state.scratch() as folder:
        journal = Journal(run)
        worker = _preflight(run, survey, preview, journal, set(left_to_others), folder)
        if recorded:
            journal.open()
        try:
            _schedule(run, worker, _durations(run, survey, preview))
        finally:
            record = journal.close() if recorded else journal.record()
    return record


def _guard_published(run: Run, survey: Survey, preview: Mapping[Place, Result]) -> None:
    """A second run in a night's hour must not turn what that night published into failures."""
    date, records = run.plan.lock.date, run.store.records
    if date not in records.dates():
        return
    if survey.refused:
        published = {result.place for result in records.night(date).images if result.good}
        if clashes := sorted({preview[place].reason for place in survey.refused & published}):
            advice = f"`--night {date} --failed` finishes that night and leaves what it published"
            raise UsageError("\n".join([*clashes[:10], advice]))
    stored = records.lock(date)
    if any(run.plan.lock.sources.get(name, source) != source for name, source in stored.sources.items()):
        run.warn(f"night {date} has run before with other commits; from now on `--night {date}` means this run's")


def _preflight(
    run: Run, survey: Survey, preview: Mapping[Place, Result], journal: Journal, left_to_others: set[str], folder: Path
) -> Worker:
    """Touches the engine only if something has to be built or checked."""
    if run.jobs and all(not job.build for job in run.jobs) and (errors := _source_errors(run)):
        raise NightlyError("\n".join(errors))
    live = [job for job in run.jobs if preview[job.place].status != "failed"]
    again = run.options.check_reproducible
    builds: list[Build] = list(
        dict.fromkeys(
            job.build
            for job in live
            if job.build and (again or not preview[job.place].digest) and job.build.key not in left_to_others
        )
    )
    inputs = BuildInputs(run, folder)
    executor = Executor(run, inputs, folder)
    checker = Checker(run, executor)
    compilers: Once[Compiler] = Once()

    def compiler() -> Compiler:
        return compilers((), lambda: Compiler(run, Pool(run), inputs, builds))

    def needs_engine(job: Job) -> bool:
        digest = preview[job.place].digest
        open_probes = [probe for probe in job.probes if not (digest and checker.remembered(probe, digest))]
        for probe in open_probes:
            if probe.files:
                inputs.copy_of(probe.files)
        return any(probe.spec.required and not probe.spec.allow_skip for probe in open_probes)

    if builds:
        load_secrets(run.config.build)
        inputs.prepare(builds)
        reached = stop.spawn(compiler)
        if registry := run.store.registry:
            names = {job.name for job in live} | {f"{run.store.name}-records"}
            stop.in_parallel(lambda name: registry.repository(name).check_push_access(), sorted(names))
        stop.result(reached)
    if any(stop.in_parallel(needs_engine, live)):
        executor.engine()
    return Worker(run, survey, journal, checker, compiler, left_to_others)


def _source_errors(run: Run) -> list[str]:
    errors = run.plan.lock.errors
    return [errors[name] for name in run.config.sources if name in errors]


def _durations(run: Run, survey: Survey, preview: Mapping[Place, Result]) -> dict[Place, float]:
    """How long each job may take, from its last real build. One that has none counts as average."""
    by_key: dict[str | None, float] = {}
    for job in run.jobs:
        if (good := survey.last_good(job.place)) and good.spans:
            by_key[preview[job.place].key] = max(span.seconds for span in good.spans)
    usual = mean(by_key.values()) if by_key else 1
    return {place: 0 if result.digest else by_key.get(result.key, usual) for place, result in preview.items()}


def _schedule(run: Run, worker: Worker, durations: Mapping[Place, float]) -> None:
    jobs = {job.place: job for job in run.jobs}
    results = worker.journal.results

    def held_by(job: Job) -> list[str]:
        variant = run.config.variants.get(job.cell.variant)
        return list(variant.after) if variant else []

    # A variant is a node too, under a name that no cell can have, and needs all of its jobs.
    needs: dict[Place, list[Place]] = {("", name): [] for name in run.config.variants}
    for job in run.jobs:
        needs[job.place] = [*job.needs, *(("", name) for name in held_by(job))]
        needs.setdefault(("", job.cell.variant), []).append(job.place)
    priority = schedule.longest_paths(needs, durations)
    order = graphlib.TopologicalSorter(needs)
    order.prepare()
    released: queue.SimpleQueue[Place] = queue.SimpleQueue()
    broken: set[str] = set()
    threads: list[Future[None]] = []

    def start(job: Job) -> None:
        release: Callable[[], None] = functools.partial(released.put, job.place)
        if lacking := [name for name in held_by(job) if name in broken]:
            result = blank_result(job)
            result.status, result.reason = "blocked", f"comes after the variant {lacking[0]}, which did not pass"
            worker.journal.update(result)
            run.observer.finished(result)
            release()
        else:
            threads.append(stop.spawn(functools.partial(worker.work, job, priority[job.place], release)))
            threads[-1].add_done_callback(lambda thread: crashed.append(thread) if thread.exception() else None)

    crashed: list[Future[None]] = []
    try:
        while order.is_active():
            for place in sorted(order.get_ready(), key=lambda place: -priority[place]):
                if place in jobs:
                    start(jobs[place])
                else:
                    broken.update([place[1]] if not all(results[need].good for need in needs[place]) else [])
                    released.put(place)
            while True:
                stop.check()
                for thread in crashed:
                    thread.result()
                try:
                    order.done(released.get(timeout=stop.TICK))
                    break
                except queue.Empty:
                    continue
        for thread in threads:
            stop.result(thread)
    except stop.Interrupted:
        wait(threads, _WIND_DOWN)
