"""The lanes that run checks on a Docker engine, and which engine runs which platform."""

import contextlib
import functools
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nightly.check.model import RunRound, Task, add_files, node_variables, tar_with_folders, unpack_out
from nightly.check.slots import Slots
from nightly.config.model import Benchmark, Check, Config, PoolMember
from nightly.engine.containers import Container, Containers, Exit
from nightly.registry.session import find_login
from nightly.support.errors import CannotRun, NightlyError
from nightly.support.reference import Reference
from nightly.support.state import State
from nightly.support.stop import Once

_OUT = "/nightly-out"
# What a processor runs besides its own platform. Nothing is checked under emulation, which is slow and has no GPU.
_ALSO_RUNS = {"linux/amd64": ("linux/amd64/", "linux/386"), "linux/arm64": ("linux/arm/",)}


class DockerLanes:
    """All the local lanes on one engine, as a `check.model.ShellLane`. It reaches the engine only when it has to."""

    def __init__(self, config: Config, state: State, endpoint: str | None = None) -> None:
        self._config, self._state, self._endpoint = config, state, endpoint
        self._slots = Slots()
        self._engine: Once[Containers] = Once(keep_errors=True)  # a missing engine takes half a minute to find out
        self._fetched: Once[None] = Once()

    def engine(self) -> Containers:
        """The engine. Its first use removes the containers that a killed run with this state folder left."""
        return self._engine((), lambda: Containers(self._state.owner, self._endpoint))

    def on_engine(self, endpoint: str) -> "DockerLanes":
        """The same lanes on another engine."""
        return DockerLanes(self._config, self._state, endpoint)

    def require(self, spec: Check, platform: str) -> None:
        engine = self.engine()
        self._gpus_for(spec)
        wanted = platform.removesuffix("/v8")
        if not (engine.platform == wanted or wanted.startswith(_ALSO_RUNS.get(engine.platform, ()))):
            raise CannotRun(f"the Docker engine is {engine.platform}, and does not run {platform}")

    def _gpus_for(self, spec: Check) -> list[str]:
        """The GPUs of the check's lane. It raises CannotRun if they are fewer than the check needs."""
        names, count = self._config.lane(spec.lane).gpus, self._config.gpus_of(spec)
        try:
            devices = self.engine().gpus.devices(names) if names else []
        except CannotRun:
            if count:
                raise
            return []
        if count > len(devices):
            raise CannotRun(f"it needs {count} GPUs, and the engine has {len(devices)}")
        return devices

    @contextlib.contextmanager
    def allocate(self, task: Task) -> Iterator[RunRound]:
        lane, count = self._config.lane(task.spec.lane), self._config.gpus_of(task.spec)
        gpus = self._gpus_for(task.spec)
        self._fetch(task.images[-1])  # the new one; a baseline may be gone
        images, exits = iter(task.images), list[Exit]()
        alone = isinstance(task.spec, Benchmark)
        with self._slots.hold(task.spec.lane, lane.slots, gpus, count, alone=alone) as chosen:
            task.on_start()
            with self._caches(task, exits) as volumes:

                def run_round(out: Path) -> Exit:
                    exits.append(self._run(task, next(images), chosen, volumes, out))
                    return exits[-1]

                yield run_round

    def _fetch(self, reference: str) -> None:
        def login() -> dict[str, str]:
            found = find_login(Reference.parse(reference).host)
            return dict(zip(("username", "password", "identitytoken"), found or (), strict=False))

        self._fetched(reference, lambda: self.engine().fetch(reference, login))

    @contextlib.contextmanager
    def _caches(self, task: Task, exits: Sequence[Exit]) -> Iterator[list[str]]:
        if self._endpoint or not task.caches:  # on another engine they start empty, since its processor is another
            yield []
            return
        with self._state.scratch() as scratch:
            downloads = {folder: scratch / f"{index}.tar" for index, folder in enumerate(task.caches)}
            with tar_with_folders(scratch / "upload.tar", task.caches) as archive:
                task.restore_caches(archive)
            with self.engine().volumes(task.images[-1], scratch / "upload.tar", downloads) as volumes:
                yield volumes
            if not any(ended.was_killed for ended in exits):
                task.merge_caches(downloads)

    def _run(self, task: Task, image: str, gpus: list[str], volumes: list[str], out: Path) -> Exit:
        self._fetch(image)
        with self._state.scratch() as scratch:
            ended = self.engine().run(self._container(task, image, gpus, volumes, scratch), task.log)
            unpack_out(scratch / "out.tar", out)
        return ended

    def interact(self, task: Task, command: Sequence[str]) -> int:
        gpus = self._gpus_for(task.spec)[: self._config.gpus_of(task.spec)]
        self._fetch(task.images[0])
        with self._state.scratch() as scratch:
            container = self._container(task, task.images[0], gpus, [], scratch)
            with tarfile.open(scratch / "upload.tar", "a") as archive:
                task.restore_caches(archive)
            return self.engine().interact(replace(container, command=command))

    def _container(self, task: Task, image: str, gpus: list[str], volumes: list[str], scratch: Path) -> Container:
        spec, lane = task.spec, self._config.lane(task.spec.lane)
        with tar_with_folders(scratch / "upload.tar", [_OUT, *task.folders]) as archive:
            add_files(archive, task)
        return Container(
            image=image,
            command=spec.command,
            timeout=spec.timeout,
            env={"NIGHTLY_OUT": _OUT, **node_variables(1, 0, "127.0.0.1"), **task.variables},
            upload=scratch / "upload.tar",
            secrets=task.secrets,
            downloads={_OUT: scratch / "out.tar"},
            volumes=volumes,
            gpus=gpus,
            cpus=lane.cpus,
            low_priority=lane.low_priority,
            network=self._config.build.network,
        )


class PlatformEngine(NamedTuple):
    """An engine that can run a platform."""

    lanes: DockerLanes
    is_native: bool  # it would choose this platform from an index by itself


class PlatformEngines:
    """The default engine, and the Docker engines behind the pool's builders."""

    def __init__(
        self, default: DockerLanes, members: Sequence[PoolMember], endpoints_of: Callable[[str], list[str]]
    ) -> None:
        """`endpoints_of` lists the Docker engines that a builder runs on."""
        self.default, self._members, self._endpoints_of = default, members, endpoints_of
        self._endpoints: Once[list[str]] = Once()
        self._lanes: Once[DockerLanes] = Once()

    def for_platform(self, platform: str) -> PlatformEngine:
        """Returns the first engine that runs the platform, and raises CannotRun if there is none."""
        wanted, problems = platform.removesuffix("/v8"), []
        for lanes, member in self._candidates(wanted):
            try:
                own = lanes.engine().platform
            except NightlyError as error:
                problems.append(f"{member.name if member else 'this machine'}: {error}")
                continue
            listed = member is not None and platform in member.platforms
            if own == wanted or (listed and wanted.startswith(_ALSO_RUNS.get(own, ()))):
                return PlatformEngine(lanes, is_native=own == wanted)
        advice = "; ".join(problems) or "add a builder on one to build.builders"
        raise CannotRun(f"no Docker engine runs {platform} ({advice})")

    def _candidates(self, wanted: str) -> Iterator[tuple[DockerLanes, PoolMember | None]]:
        yield self.default, None
        for member in self._members:
            if not member.platforms or wanted in (listed.removesuffix("/v8") for listed in member.platforms):
                for endpoint in self._endpoints(member.name, functools.partial(self._endpoints_of, member.name)):
                    yield self._lanes(endpoint, functools.partial(self.default.on_engine, endpoint)), member
