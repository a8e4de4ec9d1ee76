"""Runs one check's or benchmark's command in a container, with its files, caches, lane and GPU."""

import contextlib
import functools
import tarfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nightly.cache.kernels import KernelCaches
from nightly.check.model import ContainerEngine
from nightly.config.model import Config, Lane
from nightly.plan.model import Job, PlannedCheck
from nightly.plan.tree import Snapshots
from nightly.registry.session import find_login
from nightly.support import stop
from nightly.support.errors import CannotRun, Cause, NightlyError
from nightly.support.files import unpack
from nightly.support.once import Once
from nightly.support.reference import Reference
from nightly.support.state import State
from nightly.support.text import duration

if TYPE_CHECKING:
    from nightly.engine.containers import Exit

DEFAULT_SLOTS = 2
OUT = "/nightly-out"
# Takes an image and the folder for $NIGHTLY_OUT. It returns the exit code of a pass, and else raises CommandFailed.
RunCommand = Callable[[str, Path], int]


class Lanes:
    """Serves each lane's checks in their order. A GPU serves one check at a time, even if two lanes name it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, deque[object]] = defaultdict(deque)
        self._used: dict[str, int] = defaultdict(int)
        self._busy_gpus: set[str | None] = set()

    @contextlib.contextmanager
    def hold(self, lane: str, slots: int | None, gpus: Sequence[str], *, alone: bool) -> Iterator[str | None]:
        """Waits for a slot, or for all of the lane's if `alone`, and yields the GPU to use."""
        slots = slots or len(gpus) or DEFAULT_SLOTS
        taken = slots if alone else 1
        queue, ticket = self._queues[lane], object()
        with self._changed:
            queue.append(ticket)
            try:
                while True:
                    stop.check()
                    gpu = next((gpu for gpu in gpus if gpu not in self._busy_gpus), None)
                    if queue[0] is ticket and self._used[lane] + taken <= slots and (gpu or not gpus):
                        break
                    self._changed.wait(stop.TICK * 5)
            finally:
                queue.remove(ticket)
                self._changed.notify_all()
            self._used[lane] += taken
            self._busy_gpus.add(gpu)
        try:
            yield gpu
        finally:
            with self._changed:
                self._used[lane] -= taken
                self._busy_gpus.discard(gpu)
                self._changed.notify_all()


class CommandFailed(Exception):
    """The command ran, and did not pass."""

    def __init__(self, reason: str, exit_code: int | None, cause: Cause | None = None) -> None:
        super().__init__(reason)
        self.exit_code, self.cause = exit_code, cause


class Commands:
    """Runs the commands of checks and benchmarks. It reaches the engine only when one has to run."""

    def __init__(
        self,
        config: Config,
        state: State,
        snapshots: Snapshots,
        kernel_caches: KernelCaches,
        connect: Callable[[str | None], ContainerEngine],
        endpoint: str | None = None,
    ) -> None:
        """`connect` reaches the engine at an endpoint, or the default one for None."""
        self._endpoint = endpoint
        self._config, self._snapshots, self._connect = config, snapshots, connect
        self.state, self.kernel_caches = state, kernel_caches
        self._lanes = Lanes()
        self._engine: Once[ContainerEngine] = Once(keep_errors=True)  # a missing engine takes half a minute to find out
        self._fetched: Once[None] = Once()
        self._gpus: Once[list[str]] = Once()
        self._missing_gpu: Once[str | None] = Once()

    def engine(self) -> ContainerEngine:
        """The engine, connected on first use."""
        return self._engine((), lambda: self._connect(self._endpoint))

    def on_engine(self, endpoint: str) -> "Commands":
        """The same on another engine, with lanes of its own. Caches start empty there: its processor is another."""
        return Commands(self._config, self.state, self._snapshots, self.kernel_caches, self._connect, endpoint)

    def prepare(self, check: PlannedCheck) -> None:
        """Reads the check's secrets, and copies its files now, so that later edits do not reach it."""
        for name in check.spec.secrets:
            self._config.build.read_secret(name)
        if check.files:
            self._snapshots.of(check.files)

    def require_lane(self, check: PlannedCheck) -> None:
        """Raises unless there is an engine, with a GPU if the check's lane has any."""
        engine = self.engine()
        if self._lane(check).gpus and (missing := self._missing_gpu((), engine.missing_gpu_support)):
            raise CannotRun(f"no GPU ({missing})")

    def fetch(self, reference: str) -> None:
        """Makes sure that the engine has the image."""

        def login() -> dict[str, str]:
            found = find_login(Reference.parse(reference).host)
            return dict(zip(("username", "password", "identitytoken"), found or (), strict=False))

        self._fetched(reference, lambda: self.engine().fetch(reference, login))

    @contextlib.contextmanager
    def slot(self, check: PlannedCheck, reference: str) -> Iterator[str | None]:
        """Waits for a slot in the check's lane, and yields its GPU."""
        lane = self._lane(check)
        self.fetch(reference)
        gpus = self._gpus((), lambda: self.engine().gpus(reference)) if "all" in lane.gpus else lane.gpus
        with self._lanes.hold(check.spec.lane, lane.slots, gpus, alone=check.is_benchmark) as gpu:
            yield gpu

    def _lane(self, check: PlannedCheck) -> Lane:
        return self._config.lanes.get(check.spec.lane) or Lane()

    @contextlib.contextmanager
    def with_caches(
        self, job: Job, check: PlannedCheck, reference: str, gpu: str | None, log: Callable[[str], None]
    ) -> Iterator[RunCommand]:
        """Yields what runs the check's command. Its caches are copied in and out once, however often it runs."""
        folders = self.kernel_caches.paths(check)
        if self._endpoint or not folders:
            yield functools.partial(self._run, check, gpu, log, [], [])
            return
        exits: list[Exit] = []
        failure = None
        with self.state.scratch() as scratch:
            downloads = {folder: scratch / f"{index}.tar" for index, folder in enumerate(folders)}
            with _tar_with_folders(scratch / "upload.tar", folders) as archive:
                self.kernel_caches.restore(job, check, archive)
            with self.engine().volumes(reference, scratch / "upload.tar", downloads) as volumes:
                try:
                    yield functools.partial(self._run, check, gpu, log, volumes, exits)
                except CommandFailed as error:  # what it compiled is worth keeping all the same
                    failure = error
            # What a killed command left may be half written.
            if not any(ended.code is None or ended.out_of_memory for ended in exits):
                self.kernel_caches.merge(job, check, downloads)
        if failure:
            raise failure

    def _run(
        self,
        check: PlannedCheck,
        gpu: str | None,
        log: Callable[[str], None],
        volumes: list[str],
        exits: list["Exit"],
        reference: str,
        out: Path,
    ) -> int:
        from nightly.engine.containers import Container  # the SDK is slow to import

        spec, lane = check.spec, self._lane(check)
        with self.state.scratch() as scratch:
            with _tar_with_folders(scratch / "upload.tar", [OUT, *self.kernel_caches.paths(check)]) as archive:
                if check.files:
                    archive.add(self._snapshots.of(check.files), "checks", filter=_readable_by_all)
            container = Container(
                image=reference,
                command=spec.command,
                timeout=spec.timeout,
                env={"NIGHTLY_OUT": OUT, **spec.env},
                upload=scratch / "upload.tar",
                secrets={name: self._config.build.read_secret(name) for name in spec.secrets},
                downloads={OUT: scratch / "out.tar"},
                volumes=volumes,
                gpu=gpu,
                cpus=lane.cpus,
                low_priority=lane.low_priority,
                network=self._config.build.network,
            )
            ended = self.engine().run(container, log)
            exits.append(ended)
            if (scratch / "out.tar").exists():
                try:
                    with tarfile.open(scratch / "out.tar") as archive:
                        unpack(archive, out)
                except tarfile.TarError as error:
                    raise NightlyError(f"cannot read $NIGHTLY_OUT: {error}") from None
        if ended.code is None:
            advice = "raise its `timeout` if it needs longer"
            raise CommandFailed(f"stopped after {duration(spec.timeout)}; {advice}", None, "timeout")
        if ended.code not in (0, *spec.ok_exit_codes):
            if ended.out_of_memory:
                raise CommandFailed("killed for lack of memory; give its lane fewer `slots`", ended.code, "memory")
            raise CommandFailed(f"exit code {ended.code}", ended.code)
        return ended.code


def _tar_with_folders(path: Path, folders: Sequence[str]) -> tarfile.TarFile:
    archive = tarfile.open(path, "w")  # noqa: SIM115
    for folder in folders:
        member = tarfile.TarInfo(folder.strip("/"))
        member.type, member.mode = tarfile.DIRTYPE, 0o777  # the image's user may be anyone
        archive.addfile(member)
    return archive


def _readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode |= 0o055 if member.mode & 0o100 else 0o044
    return member
