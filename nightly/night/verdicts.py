"""Reads from a trial's results whether its commits are good or bad for a bisection."""

from nightly.attempt.model import Outcome
from nightly.night.symptoms import LACKS, NOT_THE_CODE, step_number
from nightly.records.kinds import Symptom, Trial
from nightly.records.record import Result
from nightly.support.errors import NightlyError


def judge(symptom: Symptom, results: Outcome) -> Trial:
    """Whether a trial shows the symptom. One that fails in another way cannot tell, and a machine's fault is raised."""
    for result in results.values():
        if result.failure and result.failure.cause in NOT_THE_CODE:
            raise NightlyError(f"bisect stopped: {result.reason}\nRun it again to go on from here")
    result = results[symptom.job_id]
    return _judge_check(symptom, result) if symptom.check else _judge_build(symptom, result)


def _judge_build(symptom: Symptom, result: Result) -> Trial:
    trial = Trial(digest=result.digest, witnessed=bool(result.spans), step=step_number(result.failure))
    if result.digest:
        trial.verdict = "good"
    elif result.failure and (result.failure.cause not in LACKS or result.failure.cause == symptom.cause):
        trial.verdict = "bad"
    return trial


def _judge_check(symptom: Symptom, result: Result) -> Trial:
    outcome = symptom.outcome(result)
    if not outcome:
        return Trial(verdict="skip")
    if outcome.status in ("failed", "unchecked") and not outcome.span:
        raise NightlyError(f"bisect stopped: {outcome.name} {outcome.reason}")
    trial = Trial(digest=result.digest, witnessed=bool(result.spans), reference=result.reference)
    if outcome.cause not in (None, symptom.cause):
        return trial
    if symptom.tests and outcome.status == "failed":
        failed = {*outcome.new_failures, *(outcome.junit.failed_tests if outcome.junit else ())}
        trial.tests = sorted(failed.intersection(symptom.tests))
        if trial.tests:
            trial.verdict = "bad"
        elif outcome.new_failures:  # the run was whole, and only other tests failed
            trial.verdict = "good"
    elif outcome.status == symptom.status:
        trial.verdict = "bad"
    elif outcome.status != "failed":
        trial.verdict = "good"
    return trial
