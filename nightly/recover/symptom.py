"""Says how an image failed, and whether its code can be the cause."""

import textwrap
from collections.abc import Iterator

from nightly.config.lock import Stored
from nightly.store.record import CheckResult, Failure, JobId, Result

NOT_THE_CODE = ("network", "disk", "login", "builder", "input")
_ERROR_WIDTH = 300


def step_number(failure: Failure | None) -> str:
    """A failed step's place, such as `build 2/5`. Its text would not do: BuildKit fills in build arguments."""
    return failure.step.partition("]")[0].lstrip("[") if failure else ""


def without_error(reason: str) -> str:
    """The symptom in a hold's reason."""
    return reason.partition(": ")[0]


class Symptom(Stored):
    """One way in which an image fails: its build, or one of its checks or benchmarks."""

    job_id: JobId
    check: str | None = None  # None for a failed build
    is_benchmark: bool = False
    status: str = "failed"
    platform: str | None = None  # of the check, if the image has several
    step: str = ""  # where the build failed
    error: str = ""  # its words differ from commit to commit, so they do not tell failures apart
    seen: str = ""  # when; verdicts are kept for this failure, and are not trusted for a later one

    def __str__(self) -> str:
        if self.check:
            kind, where = "benchmark" if self.is_benchmark else "check", f" on {self.platform}" if self.platform else ""
            return f"{kind} {self.check} of {self.job_id.image} {self.status}{where}"
        return f"the build of {self.job_id.image} failed" + (f" at [{self.step}]" if self.step else "")

    @property
    def with_error(self) -> str:
        """The symptom and its error in one line, which is a hold's reason."""
        return f"{self}: {textwrap.shorten(self.error, _ERROR_WIDTH)}" if self.error else str(self)

    def outcome(self, result: Result) -> CheckResult | None:
        """The result's verdict for the check in question, on the platform in question if it has that."""
        named = [one for one in (result.benchmarks if self.is_benchmark else result.checks) if one.name == self.check]
        return min(named, key=lambda one: (one.platform != self.platform, one.status != self.status), default=None)

    def is_absent_from(self, result: Result) -> bool:
        """Whether the result passed and does not show this failure."""
        outcome = self.outcome(result)
        return result.good and (not outcome or outcome.status != self.status)


def symptoms(result: Result) -> Iterator[Symptom]:
    """Yields each failure in a result that code could cause, even one that did not reject the image."""
    job_id, seen = result.job_id, str(result.finished)
    if result.failure and result.failure.cause not in NOT_THE_CODE and result.key and not result.digest:
        yield Symptom(job_id=job_id, step=step_number(result.failure), error=result.reason, seen=seen)
    for is_benchmark, outcomes in ((False, result.checks), (True, result.benchmarks)):
        for outcome in sorted(outcomes, key=lambda outcome: not outcome.rejects):
            if outcome.status in ("failed", "regressed"):
                yield Symptom(
                    job_id=job_id,
                    check=outcome.name,
                    is_benchmark=is_benchmark,
                    status=outcome.status,
                    platform=outcome.platform,
                    error=outcome.reason,
                    seen=seen,
                )


def fault_of_the_code(result: Result) -> Symptom | None:
    """Why an image was not published, if that was a step of its build or a check that really ran.

    Only such a failure starts a recovery, since no older commit mends a machine.
    """
    if result.status == "failed":
        return next(symptoms(result), None) if result.failure and result.failure.cause == "step" else None
    if result.status != "rejected" or any(o.rejects and o.status == "failed" and not o.span for o in result.outcomes):
        return None
    return next((found for found in symptoms(result) if (outcome := found.outcome(result)) and outcome.rejects), None)
