"""Runs one check's or benchmark's command in a container, with its files, caches, lane and GPU."""

import contextlib
import tarfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nightly.cache.kernels import KernelCaches
from nightly.check.model import ContainerEngine
from nightly.config.model import Config, Lane
from nightly.plan.model import Job, PlannedCheck
from nightly.plan.tree import Snapshots
from nightly.registry.session import find_login
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.files import unpack
from nightly.support.once import Once
from nightly.support.reference import Reference
from nightly.support.state import State
from nightly.support.text import duration

DEFAULT_SLOTS = 2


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


OUT = "/nightly-out"


class CommandFailed(Exception):
    """The command ran, and did not pass."""

    def __init__(self, reason: str, exit_code: int | None) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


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

    def engine(self) -> ContainerEngine:
        """The engine, connected on first use."""
        return self._engine((), lambda: self._connect(self._endpoint))

    def on_engine(self, endpoint: str) -> "Commands":
        """The same on another engine, with lanes of its own. Caches start empty there: its processor is another."""
        return Commands(self._config, self.state, self._snapshots, self.kernel_caches, self._connect, endpoint)

    def prepare(self, check: PlannedCheck) -> None:
        """Copies the check's files now, so that later edits do not reach it."""
        if check.files:
            self._snapshots.of(check.files)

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

    def run(
        self, job: Job, check: PlannedCheck, reference: str, gpu: str | None, log: Callable[[str], None], out: Path
    ) -> int:
        """Runs the command, and gives its exit code if that is a pass. $NIGHTLY_OUT lands in `out` either way."""
        from nightly.engine.containers import Container

        spec, lane, folders = check.spec, self._lane(check), [OUT, *self.kernel_caches.paths(check)]
        with self.state.scratch() as scratch:
            downloads = {folder: scratch / f"{index}.tar" for index, folder in enumerate(folders)}
            container = Container(
                image=reference,
                command=spec.run,
                timeout=spec.timeout,
                env={"NIGHTLY_OUT": OUT, **spec.env},
                upload=self._upload(job, check, folders, scratch / "upload.tar"),
                downloads=downloads,
                gpu=gpu,
                cpus=lane.cpus,
                low_priority=lane.low_priority,
                network=self._config.build.network,
            )
            ended = self.engine().run(container, log)
            if downloads[OUT].exists():
                try:
                    with tarfile.open(downloads[OUT]) as archive:
                        unpack(archive, out)
                except tarfile.TarError as error:
                    raise NightlyError(f"cannot read $NIGHTLY_OUT: {error}") from None
            # What a killed command left may be half written.
            if ended.code is not None and not ended.out_of_memory and not self._endpoint:
                self.kernel_caches.keep(job, check, downloads)
        if ended.code is None:
            raise CommandFailed(f"stopped after {duration(spec.timeout)}; raise its `timeout` if it needs longer", None)
        if ended.code not in (0, *spec.ok_exit_codes):
            memory = "killed for lack of memory; give its lane fewer `slots`"
            raise CommandFailed(memory if ended.out_of_memory else f"exit code {ended.code}", ended.code)
        return ended.code

    def _upload(self, job: Job, check: PlannedCheck, folders: list[str], path: Path) -> Path:
        def readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.mode |= 0o055 if member.mode & 0o100 else 0o044
            return member

        with tarfile.open(path, "w") as archive:
            for folder in folders:  # the image's user may be anyone
                member = tarfile.TarInfo(folder.strip("/"))
                member.type, member.mode = tarfile.DIRTYPE, 0o777
                archive.addfile(member)
            if check.files:
                archive.add(self._snapshots.of(check.files), "checks", filter=readable_by_all)
            if not self._endpoint:
                self.kernel_caches.restore(job, check, archive)
        return path
