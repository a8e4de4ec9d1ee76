"""Judges a check by its tests, and not by its exit code: only those that passed in the last good image must pass."""

import shutil
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass, replace
from pathlib import Path

from nightly.check import junit
from nightly.check.baselines import Baseline, Baselines
from nightly.check.command import allocated, past_cluster_faults
from nightly.check.junit import TestRun
from nightly.check.model import CommandFailed, Lane, Task
from nightly.engine.containers import Exit
from nightly.records.record import LISTED_TESTS, CheckResult, TestCounts, name_some
from nightly.support.errors import NightlyError, logger, only_warning
from nightly.support.secrets import redact
from nightly.support.state import State
from nightly.support.text import counted

_MAY_BE_MISSING = 0.1  # of the tests that passed in the last good image
_IN_EXCERPT = 20
_ACCEPT = "`nightly build --rebaseline` accepts that"


@dataclass(frozen=True)
class Suite:
    """One check with `fail-on: new-failures`, in one image."""

    lane: Lane
    task: Task
    state: State
    baselines: Baselines
    digest: str
    last_good: str | None  # a digest
    reference_of: Callable[[str], str]  # takes a digest
    rebaseline: bool

    def run(self, out: Path) -> CheckResult:
        """Gives the verdict. It raises CommandFailed if the run was not whole."""
        if chosen := self.baselines.check.tests:
            self.task.log(f"nightly: running only {counted(len(chosen), 'test')}\n")
            ended, run = self._run(self.digest, chosen, out)
            if not run.problem and all(map(run.reports, chosen)):
                return self._judge_chosen(ended, run, chosen)
            self.task.log("nightly: it did not report all the tests in $NIGHTLY_TESTS, so the whole suite runs\n")
        return self._judge_whole(*self._run(self.digest, (), out))

    def _judge_chosen(self, ended: Exit, run: TestRun, chosen: Collection[str]) -> CheckResult:
        """These are known to pass in the last good image."""
        failing = self._fail_again(run, run.failed.keys() & set(chosen))
        return self._verdict(ended, run, _summary(run, Baseline(), failing), failing)

    def _judge_whole(self, ended: Exit, run: TestRun) -> CheckResult:
        baseline = self.baselines.load(self.last_good)
        why = _why_not_whole(ended, run, self.task.spec.ok_exit_codes)
        if not (why or self.rebaseline):
            why = _why_shrunken(run, baseline)
        if why:
            raise CommandFailed(why, max(ended.codes))
        failed_at_first = set(run.failed)
        new = set() if self.rebaseline else self._new_failures(run, baseline)
        outcome = self._verdict(ended, run, _summary(run, baseline, new), new)
        if new and not baseline.image:
            outcome.reason = f"{counted(len(new), 'failed test')}, and no tested image to compare with; {_ACCEPT}"
        if not new and (flaky := failed_at_first - run.failed.keys()):
            outcome.flaky, outcome.reason = True, f"flaky: {name_some(sorted(flaky))} passed when run again"
        if not (new and self.task.spec.required):  # a rejected image makes no failure known
            with only_warning("store the names of a check's tests"):
                self.baselines.save(self.digest, run)
        return outcome

    def _new_failures(self, run: TestRun, baseline: Baseline) -> set[str]:
        if not baseline.image:
            return set(run.failed)
        # An edit of the check may have mended a test, which must not be excused any longer.
        known = baseline.failed if baseline.definition == self.baselines.check.planned_definition else frozenset()
        failing = self._fail_again(run, run.failed.keys() - known)
        if not failing or baseline.image == self.digest:
            return set()
        before = self._run_aside(baseline.image, failing, "in the last good image")
        return failing - (before.failed.keys() if before else baseline.failed)

    def _fail_again(self, run: TestRun, failing: set[str]) -> set[str]:
        """Those that fail each time. The others count as passed, or they would be excused from now on."""
        for _ in range(self.task.spec.retries or 1):
            again = self._run_aside(self.digest, failing, "once more") if failing else None
            for test in failing & again.passed if again else ():
                del run.failed[test]
                run.passed.add(test)
            failing = failing & run.failed.keys()
        return failing

    def _run_aside(self, digest: str, tests: Collection[str], how: str) -> TestRun | None:
        """A run that does not report excuses nothing, so its fault is only logged."""
        self.task.log(f"nightly: running {counted(len(tests), 'failed test')} {how}\n")
        try:
            with self.state.scratch() as folder:
                _, run = past_cluster_faults(lambda: self._run(digest, tests, folder / "out"), self.task)
        except (CommandFailed, NightlyError) as error:
            self.task.log(redact(f"nightly: that run tells nothing: {error}\n"))
            return None
        return run if run.files else None

    def _run(self, digest: str, tests: Iterable[str], out: Path) -> tuple[Exit, TestRun]:
        shutil.rmtree(out, ignore_errors=True)  # an earlier run's JUnit files would count for this one
        with allocated(self.lane, replace(self.task, tests=sorted(tests)), [self.reference_of(digest)]) as run:
            ended = run(out)
        return ended, junit.read(out)

    def _verdict(self, ended: Exit, run: TestRun, counts: TestCounts, new: set[str]) -> CheckResult:
        self.task.log(_listing(run, new))
        outcome = CheckResult(name="", status="passed", exit_code=max(ended.codes), junit=counts)
        if new:
            tests = sorted(new)
            outcome.status, outcome.reason = "failed", f"{counted(len(tests), 'new failure')}: {name_some(tests)}"
            outcome.excerpt = "\n".join(f"{test[:200]}: {run.failed[test]}" for test in tests[:_IN_EXCERPT])
        return outcome


def _why_not_whole(ended: Exit, run: TestRun, ok_codes: Collection[int]) -> str:
    if run.problem:
        return run.problem
    if not run.files:
        return f"exit code {max(ended.codes)}, and no JUnit file in $NIGHTLY_OUT"
    for node, code in enumerate(ended.codes):
        if code not in (0, *ok_codes) and node not in run.failing_nodes:
            return f"exit code {code}{f' on node {node}' if ended.codes[1:] else ''}, but no test is reported to fail"
    if run.skipped and not (run.passed or run.failed):
        return "every test was skipped"
    return ""


def _why_shrunken(run: TestRun, baseline: Baseline) -> str:
    missing = _missing(run, baseline)
    if len(missing) <= _MAY_BE_MISSING * len(baseline.passed):
        return ""
    return (
        f"{len(missing)} of the {len(baseline.passed)} tests that passed in the last good image are missing or "
        f"skipped: {name_some(sorted(missing))}; {_ACCEPT}"
    )


def _missing(run: TestRun, baseline: Baseline) -> Set[str]:
    return baseline.passed - run.passed - run.failed.keys()


def _summary(run: TestRun, baseline: Baseline, new: Collection[str]) -> TestCounts:
    counts = run.counts.model_copy()
    counts.failed_tests = sorted(run.failed)[:LISTED_TESTS]
    counts.newly_failed = sorted(new)[:LISTED_TESTS]
    counts.fixed = sorted(baseline.failed - run.failed.keys() - run.skipped)[:LISTED_TESTS]
    counts.known_failures = len(run.failed) - len(new)
    counts.missing = len(_missing(run, baseline))
    return counts


def _listing(run: TestRun, new: Collection[str]) -> str:
    """Every name, for the log. The new ones come last, where a reader looks first."""
    lines = [f"nightly: known failure: {test}\n" for test in sorted(run.failed) if test not in new]
    return "".join(lines + [f"nightly: new failure: {test}\n" for test in sorted(new)])


def summarise(out: Path, baselines: Baselines, digest: str, last_good: str | None) -> TestCounts | None:
    """The tests of a check that was judged by its exit code, or whose run was not whole."""
    run = junit.read(out)
    if run.problem:
        logger.warning(f"not all tests of the check {baselines.check.name} are counted: {run.problem}")
    if not run.files:
        return None
    if baselines.check.spec.fails_on_new:  # a run that is not whole is compared with nothing
        return run.counts.model_copy(update={"failed_tests": sorted(run.failed)[:LISTED_TESTS]})
    baseline = Baseline()
    with only_warning("compare a check's tests with those of the last good image"):
        baseline = baselines.load(last_good)
        baselines.save(digest, run)
    return _summary(run, baseline, run.failed.keys() - baseline.failed)
