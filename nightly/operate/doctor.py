"""Tries each thing that a night depends on."""

import contextlib
import functools
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nightly.build.inputs import load_secrets
from nightly.build.pool import Pool
from nightly.build.push import try_push
from nightly.check.command import allocated, cluster_lane
from nightly.check.local import DockerLanes
from nightly.check.model import CommandFailed, Lane, PullFailed, Task
from nightly.check.runner import WAYS_OUT
from nightly.config.model import Check, Config
from nightly.engine import buildx
from nightly.engine.containers import Containers
from nightly.night import locking
from nightly.night.preflight import guard_private_storage
from nightly.night.request import LockChoice
from nightly.night.workspace import Workspace
from nightly.operate.gpu_models import LIST_GPUS, describe_gpus
from nightly.plan.model import Job, Plan, PlannedCheck
from nightly.plan.recipe import native_platform
from nightly.publish.signing import Signer
from nightly.records.documents import RegistryDocuments
from nightly.records.home import require_own_records
from nightly.records.loading import load_history
from nightly.records.store import Store, registry_address
from nightly.registry.repository import DeletionRefused, Repository
from nightly.support import process, stop, text
from nightly.support.errors import CannotRun, NightlyError, UsageError
from nightly.support.state import State
from nightly.support.stop import Once

TAG = "nightly-doctor"
_FIRST, _SECOND = b'{"format": 1, "write": 1}', b'{"format": 1, "write": 2}'
Examination = tuple[str, Callable[[], str]]  # a name, and what says what it found, or raises
_LONGEST_WAIT = 600
_NO_LOGIN = re.compile(r"\b40[13]\b|unauthorized|denied|credentials|authoriz|authentication", re.IGNORECASE)


def try_writing(repository: Repository, *, moves_tags: bool, is_public: bool) -> str:
    """Pushes a tiny manifest, tags it and reads it back. Raises where a night would fail, and else returns a remark.

    With `moves_tags` the tag is then moved. A repository that `is_public` gets no tag that could not be deleted.
    """
    documents = RegistryDocuments(repository)
    repository.check_push_access()
    written = [documents.upload(TAG, content) for content in ([_FIRST, _SECOND] if moves_tags else [_FIRST])]
    digests = [manifest.digest for manifest in written]
    if is_public:
        repository.put_manifest(digests[0], written[0])
        if remark := _delete(repository, digests[:1]):
            return remark
    try:
        for manifest in written:
            repository.put_manifest(TAG, manifest)
        if documents.get(TAG) not in (_FIRST, _SECOND):  # either, since another doctor may be at work
            raise NightlyError(f"{repository.name} takes a write, but does not give it back; may this login pull?")
    finally:
        remark = _delete(repository, digests)
    return remark


def _delete(repository: Repository, digests: list[str]) -> str:
    try:
        for digest in digests:
            repository.delete(digest)
    except DeletionRefused as refusal:
        return f"; a tiny test manifest stays, as {refusal}"
    return ""


class Finding(NamedTuple):
    """What an examination found. The exit code is 0 if all is well."""

    name: str
    detail: str
    exit_code: int


def examine(space: Workspace) -> list[Finding]:
    """Tries the machine and, if its configuration loads, the project."""
    loaded = _finding(("configuration", lambda: str(space.project and space.store)))
    if loaded.exit_code:
        return [*stop.in_parallel(_finding, _of_machine(space.state, needs_engine=True)), loaded]
    config, store = space.project.config, space.store
    plans: Once[Plan] = Once(keep_errors=True)

    def plan() -> Plan:
        lock = functools.partial(locking.lock_sources, space, LockChoice(), None)
        return plans((), lambda: locking.plan_from(space, lock(), engine_bases=not store.in_registry))

    checks: list[tuple[Job, PlannedCheck]] = []
    with contextlib.suppress(UsageError):  # which `configuration` reports
        checks = [(job, check) for job in space.planner.offline().jobs.values() for check in job.checks]
    all_on_clusters = bool(checks) and all(config.lane(check.spec.lane).is_cluster for _, check in checks)
    machine = _of_machine(space.state, needs_engine=not (all_on_clusters and store.in_registry))
    project = [*_of_project(space, plan), *_of_builders(space), *_of_publishing(config, store)]
    findings = stop.in_parallel(_finding, [*machine, *project])
    # The lanes pull from the repositories, which the first write may have made.
    return findings + stop.in_parallel(_finding, _of_lanes(space, checks, plan))


def _finding(examination: Examination) -> Finding:
    name, run = examination
    try:
        return Finding(name, run(), 0)
    except NightlyError as error:
        return Finding(name, str(error), error.exit_code)


def _of_machine(state: State, *, needs_engine: bool) -> Iterator[Examination]:
    def disk() -> str:
        existing = next(folder for folder in (state.folder, *state.folder.parents) if folder.exists())
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise NightlyError(f"cannot write to {existing}: {error.strerror}; choose another --state") from None
        return f"{text.size(shutil.disk_usage(existing).free)} free for {state.folder}"

    yield "git", lambda: process.capture(["git", "--version"])[1]
    yield "buildx", buildx.version
    if needs_engine:
        yield "engine", lambda: Containers("doctor").version
    yield "disk", disk


def _of_project(space: Workspace, plan: Callable[[], Plan]) -> Iterator[Examination]:
    planner = space.planner
    config = planner.project.config

    def configuration() -> str:
        cells, images = len(planner.project.cells), len(planner.offline().jobs)
        warnings = [f"warning: {warning}" for warning in sorted(planner.offline().warnings)]
        return "\n".join([f"{text.counted(cells, 'cell')}, {text.counted(images, 'image')}", *warnings])

    def secrets() -> str:
        load_secrets(config.build)
        return ", ".join(config.build.secrets) or "none are configured"

    def upstreams() -> str:
        lock = plan().lock
        if lock.errors:
            raise NightlyError("\n".join(lock.errors.values()))
        return f"{text.counted(len(lock.sources), 'source')}, {text.counted(len(lock.bases), 'base')}"

    yield "configuration", configuration
    yield "secrets", secrets
    yield "upstreams", upstreams


def _of_builders(space: Workspace) -> Iterator[Examination]:
    settings, pushes = space.project.config.build, space.store.in_registry
    pools: Once[Pool] = Once(keep_errors=True)

    def pool() -> Pool:
        return pools((), lambda: Pool(settings, None, pushes=pushes))

    def builder(name: str | None) -> str:
        if problem := pool().problems.get(name or ""):
            raise NightlyError(problem)
        return "\n".join(
            describe(one) for one in pool().builders.values() if name in (None, one.name.partition("/")[0])
        )

    def describe(found: buildx.Builder) -> str:
        try_push(space.store, settings, found)
        cache = "" if found.exports_cache else "; cannot export a layer cache without the containerd image store"
        return f"{found.name}: {found.driver} driver, BuildKit {found.version}, {', '.join(found.platforms[:1])}{cache}"

    names: list[str | None] = [member.name for member in settings.builders if pushes]
    for name in names or [None]:
        yield "builder", functools.partial(builder, name)
    yield "platforms", lambda: _platforms(space, pool)


def _platforms(space: Workspace, pool: Callable[[], Pool]) -> str:
    builds = [job.build for job in space.planner.offline().jobs.values() if job.build]
    for build in builds:
        if len(build.platforms) > 1 and not space.store.in_registry:
            raise NightlyError(f"{build.name} is for several platforms, which needs a registry")
    wanted = sorted({platform for build in builds for platform in build.platforms})
    for platform in wanted:
        pool().able(platform)
    return ", ".join(wanted)


def _of_publishing(config: Config, store: Store) -> Iterator[Examination]:
    if not store.registry:
        yield "registry", lambda: "none; images go to the local engine"
        return
    moves_tags = {name: bool(image.moving_tags) for name, image in config.images.items()}
    # A night with moving tags must be able to replace the record of its last good images.
    moves_tags |= {f"{store.name}-records": any(moves_tags.values()), f"{store.name}-cache": False}

    def push(address: str, name: str) -> str:
        repository = Repository(f"{registry_address(address)}/{config.repositories.get(name, name)}")
        return repository.name + try_writing(repository, moves_tags=moves_tags[name], is_public=name in config.images)

    def storage() -> str:
        require_own_records(store, to_write=False)
        guard_private_storage(store, config)
        return "may be public" if config.allow_public_storage else "private, or in a registry without logins"

    yield "storage", storage
    for name in moves_tags:
        home = store.registry if name in config.images else store.storage or store.registry
        yield "push", functools.partial(push, home.registry, name)
    for address in store.scoped("").mirrors(config):
        for name in config.images:
            yield "mirror", functools.partial(push, address, name)
    if config.sign:
        signer = Signer(config.sign.key)
        yield "sign", lambda: f"cosign, as {signer.check()}"


def _of_lanes(
    space: Workspace, checks: Sequence[tuple[Job, PlannedCheck]], plan: Callable[[], Plan]
) -> Iterator[Examination]:
    """A tiny job in each lane that a check has to run in, with the nodes and GPUs of the lane's largest check."""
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
    short_wait = config.lane(name).model_copy(update={"queue_timeout": wait})
    config = config.model_copy(update={"lanes": {name: short_wait}})
    spec = Check(run=("sh", "-c", ":"), lane=name, nodes=check.spec.nodes, gpus=check.spec.gpus, timeout=60)
    platform = job.build.platforms[0] if job.build else native_platform()
    task = Task(uuid.uuid4().hex, spec, (), platform, log=lambda text: None, is_probe=True)

    with tempfile.TemporaryDirectory() as folder:
        scratch = State(Path(folder))  # a night may hold the real one
        scratch.work.mkdir()
        scratch.slurm = space.state.slurm  # but the nodes may share only that
        lane = cluster_lane(config, name, space.store, scratch) or DockerLanes(config, scratch)
        try:
            lane.require(spec, platform)
        except CannotRun as error:
            needs = "needs a GPU" if config.gpus_of(spec) and not short_wait.is_cluster else "cannot run"
            raise CannotRun(f"the check {check.name} {needs} in the lane {name}: {error}\n{WAYS_OUT}") from None
        try:
            own = _last_good(space, job)
            image = own or _a_base(plan(), job)
            if not own and short_wait.is_cluster:
                _try_login(lane, task, space.store.images.reference(job.name, "sha256:" + "0" * 64), scratch.work)
            if not image:
                return f"{name} would take a job; there is no image to run one in yet"
            gpus = _run_probe(config, lane, task, image, scratch.work / "out")
        except (CommandFailed, NightlyError) as error:
            raise NightlyError(f"a job in the lane {name} failed: {error}") from None
    return "\n".join([f"{name} ran a job in {image}", *gpus])


def _run_probe(config: Config, lane: Lane, task: Task, image: str, out: Path) -> list[str]:
    """Runs the tiny job, and describes the GPUs that it got. On Docker those are all of the lane's."""
    spec, count = task.spec, config.gpus_of(task.spec)
    if count and isinstance(lane, DockerLanes):
        count = len(lane.engine().gpus.devices(config.lane(spec.lane).gpus))
    if count:
        spec = spec.model_copy(update={"run": ("sh", "-c", LIST_GPUS), "gpus": count})
    with allocated(lane, replace(task, spec=spec), [image]) as run:
        run(out)
    return describe_gpus(spec.lane, out) if count else []


def _last_good(space: Workspace, job: Job) -> str | None:
    good = load_history(space.store, [job.id], recent=1).current(job.id)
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
