"""Which failures start a recovery, and how a later result is read for the same failure."""

import pytest

from nightly.night.symptoms import fault_of_the_code
from nightly.records.record import CheckResult, Result, Span
from nightly.support.clock import now

RAN = Span(lane="cpu", started=now(), seconds=1)


def checked(**statuses):
    checks = [
        CheckResult(name="cpu", status=status, rejects=status == "failed", platform=f"linux/{machine}", span=RAN)
        for machine, status in statuses.items()
    ]
    return Result(cell="c", image="app", status="rejected", checks=checks)


@pytest.mark.parametrize(("amd64", "arm64"), [("passed", "failed"), ("failed", "passed"), ("passed", "unchecked")])
def test_a_failure_on_one_platform_is_judged_on_that_platform(amd64, arm64):
    symptom = fault_of_the_code(checked(amd64="passed", arm64="failed"))
    assert str(symptom) == "check cpu of app failed on linux/arm64"
    assert symptom.outcome(checked(amd64=amd64, arm64=arm64)).status == arm64


def test_a_check_that_could_not_be_run_starts_no_recovery():
    result = checked(amd64="failed")
    result.checks.append(CheckResult(name="gpu", status="failed", rejects=True, reason="cannot run: no GPU"))
    assert fault_of_the_code(result) is None
