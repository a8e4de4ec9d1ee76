"""`doctor`'s trial of each lane: a tiny job, with the nodes and GPUs of the lane's largest check."""

import functools
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nightly.check.command import allocated, cluster_lane
from nightly.check.model import CommandFailed, Lane, PullFailed, Task
from nightly.check.runner import WAYS_OUT
from nightly.config.model import Check
from nightly.night.engine import docker_lanes
from nightly.night.workspace import Workspace
from nightly.plan.model import Job, Plan, PlannedCheck
from nightly.plan.recipe import native_platform
from nightly.support.errors import CannotRun, NightlyError
from nightly.support.state import State

_LONGEST_WAIT = 600
_NO_LOGIN = re.compile(r"\b40[13]\b|unauthorized|denied|credentials|authoriz|authentication", re.IGNORECASE)


def examinations(
    space: Workspace, checks: Sequence[tuple[Job, PlannedCheck]], plan: Callable[[], Plan]
) -> Iterator[tuple[str, Callable[[], str]]]:
    """One for each configured lane that a check uses. A local one whose checks may all be skipped has none."""
    config = space.project.config
    for name, lane in config.lanes.items():
        users = [(job, check) for job, check in checks if check.spec.lane == name]
        if not lane.is_cluster:
            users = [(job, check) for job, check in users if check.spec.required and not check.spec.allow_skip]
        if users:
            job, check = max(users, key=lambda user: (user[1].spec.nodes, config.gpus_of(user[1].spec)))
            is_for_gpus = lane.gpus and not lane.is_cluster
            yield "gpus" if is_for_gpus else "lane", functools.partial(_try_lane, space, job, check, plan)


def _try_lane(space: Workspace, job: Job, check: PlannedCheck, plan: Callable[[], Plan]) -> str:
    name, config = check.spec.lane, space.project.config
    wait = min(config.lane(name).queue_timeout, _LONGEST_WAIT)
    impatient = config.lane(name).model_copy(update={"queue_timeout": wait})
    config = config.model_copy(update={"lanes": {name: impatient}})
    spec = Check(run=("sh", "-c", ":"), lane=name, nodes=check.spec.nodes, gpus=check.spec.gpus, timeout=60)
    platform = job.build.platforms[0] if job.build else native_platform()
    task = Task(uuid.uuid4().hex, spec, (), platform, log=lambda text: None, is_probe=True)

    with tempfile.TemporaryDirectory() as folder:
        scratch = State(Path(folder))  # a night may hold the real one
        scratch.work.mkdir()
        scratch.slurm = space.state.slurm  # but the nodes may share only that
        lane = cluster_lane(config, name, space.store, scratch) or docker_lanes(config, scratch)
        try:
            lane.require(spec, platform)
        except CannotRun as error:
            needs = "needs a GPU" if config.gpus_of(spec) and not impatient.is_cluster else "cannot run"
            raise CannotRun(f"the check {check.name} {needs} in the lane {name}: {error}\n{WAYS_OUT}") from None
        try:
            own = _last_good(space, job)
            image = own or _a_base(plan(), job)
            if not own and impatient.is_cluster:
                _try_login(lane, task, space.store.images.reference(job.name, "sha256:" + "0" * 64), scratch.work)
            if not image:
                return f"{name} would take a job; there is no image to run one in yet"
            with allocated(lane, task, [image]) as run:
                run(scratch.work / "out")
        except (CommandFailed, NightlyError) as error:
            raise NightlyError(f"a job in the lane {name} failed: {error}") from None
    return f"{name} ran a job in {image}"


def _last_good(space: Workspace, job: Job) -> str | None:
    good = space.store.records.last_good_now(job.id)
    return good.result.reference if good else None


def _a_base(plan: Plan, job: Job) -> str | None:
    """A base of the job's image, or of one that it needs."""
    for build in (one.build for one in reversed(plan.with_needs({job.id}))):
        if build and build.bases:
            return build.pinned_base(list(build.bases)[-1])
    return None


def _try_login(lane: Lane, task: Task, absent: str, folder: Path) -> None:
    """The registry has no image of ours yet, but its answer to a pull tells "not found" from "not allowed"."""
    try:
        with allocated(lane, task, [absent]) as run:
            run(folder / "out")
    except PullFailed as error:
        if _NO_LOGIN.search(error.said.replace(absent, "")):
            raise
