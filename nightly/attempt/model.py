"""What the executor is asked to do, and whom it tells."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from nightly.plan.model import Job
from nightly.records.inputs import Inputs
from nightly.records.record import JobId, Purpose, Result

Outcome = dict[JobId, Result]  # for each job of an attempt, in its order


@dataclass(frozen=True)
class Options:
    """How to build and check."""

    force: bool = False
    jobs: int | None = None
    against: str | None = None
    check_reproducible: bool = False
    rebaseline: bool = False


class Observer(Protocol):
    """Whoever shows a run to the user."""

    def say(self, text: str) -> None:
        """Shows a line of news."""

    def planned(self, job_id: JobId, needs: Sequence[JobId], last_seconds: float | None) -> None:
        """This image is part of the run. `last_seconds` is how long its last build took, if it is to be built."""

    def step(self, job_id: JobId, text: str, *, waiting: bool = False) -> None:
        """Work on this image has reached a new step, which may be to wait, as for a builder."""

    def finished(self, result: Result) -> None:
        """Work on this image has ended."""


class Recipient(Protocol):
    """Whoever wants an attempt's images."""

    def admit(self, job: Job, result: Result) -> None:
        """Raises TagTaken if the image could not be used, before it is built."""

    def publish(self, job: Job, result: Result) -> None:
        """Gets an image as soon as it has passed. If that raises, the job fails."""

    def record(self, result: Result) -> None:
        """Gets the job's verdict, whatever it is. What needs the image starts after that."""


@dataclass(frozen=True)
class Attempt:
    """Some jobs of one cell, on one set of inputs. Each job has the checks that are to run."""

    inputs: Inputs
    jobs: Sequence[Job]  # each after those that it needs
    targets: Collection[JobId]  # the others are only built on
    purpose: Purpose = ""
    recipient: Recipient | None = None
    scope: str | None = None  # for its images and verdicts, if that is not the run's
    against: str | None = None  # what benchmarks are compared with, if that is not the run's choice
    built_elsewhere: Collection[str] = ()  # keys of targets that another machine has to build
    shard: tuple[int, int] | None = None  # all that is built of the targets

    def recipient_of(self, job: Job) -> Recipient | None:
        """Who wants this job's image."""
        return self.recipient if job.id in self.targets else None

    def blanks(self) -> list[Result]:
        """The targets' results before any work is done on them."""
        return [self.blank(job) for job in self.jobs if job.id in self.targets]

    def blank(self, job: Job) -> Result:
        """A job's result before any work is done on it."""
        result, generation = job.blank_result(), self.inputs.generations[job.name]
        result.cache_bust, result.refreshed = generation.name, generation.night
        result.purpose = self.purpose or ("" if job.id in self.targets else "parent")
        for need in self.jobs:
            if need.id in job.needs:
                result.parent_generations = result.parent_generations | self.blank(need).generations
        result.locked_bases = dict(job.locked_bases)
        return result
