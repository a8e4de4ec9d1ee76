"""Runs one check or benchmark command in a container, with its files, caches, lane and GPU."""

import contextlib
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from nightly.config.model import Lane
from nightly.plan.model import Job, Probe
from nightly.run.context import Run
from nightly.run.inputs import BuildInputs
from nightly.run.lanes import Lanes
from nightly.store.caches import CACHE_ERRORS, KernelCache
from nightly.store.credentials import find_login
from nightly.support.errors import NightlyError
from nightly.support.files import below_top, unpack
from nightly.support.once import Once
from nightly.support.reference import Reference
from nightly.support.text import duration, slug

if TYPE_CHECKING:
    from nightly.engine.containers import Containers

OUT = "/nightly-out"


class CommandFailed(Exception):
    def __init__(self, reason: str, exit_code: int | None) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


class Executor:
    def __init__(self, run: Run, inputs: BuildInputs, folder: Path) -> None:
        self._run, self._inputs, self._folder = run, inputs, folder
        self._lanes = Lanes()
        self._engine: Once[Containers] = Once()
        self._pulled: Once[None] = Once()
        self._gpus: Once[list[str]] = Once()
        self._caches: Once[KernelCache] = Once()

    def engine(self) -> "Containers":
        from nightly.engine.containers import Containers

        return self._engine((), lambda: Containers(self._run.state.owner))

    def fetch(self, reference: str) -> None:
        """An image named by digest is pulled only if it is missing; one named by tag, if a registry has it."""

        def pull() -> None:
            present = self.engine().has(reference)
            if present and "sha256:" in reference:
                return
            login = find_login(Reference.parse(reference).host)
            fields = dict(zip(("username", "password", "identitytoken"), login or (), strict=False))
            if not (present and "/" not in reference):
                self.engine().pull(reference, fields)

        self._pulled(reference, pull)

    def _lane(self, probe: Probe) -> Lane:
        return self._run.config.lanes.get(probe.spec.lane) or Lane()

    @contextlib.contextmanager
    def turn(self, probe: Probe, reference: str) -> Iterator[str | None]:
        """Waits for the probe's turn in its lane, and yields its GPU."""
        lane = self._lane(probe)

        def discover() -> list[str]:
            return self.engine().gpus(reference)

        self.fetch(reference)
        gpus = self._gpus((), discover) if "all" in lane.gpus else lane.gpus
        with self._lanes.hold(probe.spec.lane, lane.slots, gpus, alone=probe.is_benchmark) as gpu:
            yield gpu

    def _caches_of(self, job: Job, probe: Probe) -> dict[str, KernelCache]:
        def open_cache(name: str) -> KernelCache:
            prefix, key = slug(name, *job.place), job.build.key[:16] if job.build else ""
            cap = self._run.config.cache(name).max_size
            return self._caches(prefix, lambda: KernelCache(self._run.store.caches, prefix, key, cap, self._folder))

        return {self._run.config.cache(name).path or f"/cache/{name}": open_cache(name) for name in probe.spec.caches}

    @contextlib.contextmanager
    def _only_costs_time(self, action: str) -> Iterator[None]:
        try:
            yield
        except CACHE_ERRORS as error:
            self._run.warn(f"could not {action}: {error}")

    def save_caches(self, job: Job, probe: Probe) -> None:
        for path, cache in self._caches_of(job, probe).items():
            with self._only_costs_time(f"save the cache at {path}"):
                cache.save()

    def execute(self, job: Job, probe: Probe, reference: str, gpu: str | None, log: TextIO, out: Path) -> int:
        """Gives the exit code if that is a pass. What the command leaves in $NIGHTLY_OUT lands in `out` either way."""
        from nightly.engine import containers

        spec, lane, caches = probe.spec, self._lane(probe), self._caches_of(job, probe)
        with self._run.state.scratch() as folder:
            downloads = {path: folder / f"{index}.tar" for index, path in enumerate([OUT, *caches])}
            request = containers.Run(
                image=reference,
                command=spec.run,
                timeout=spec.timeout,
                env={"NIGHTLY_OUT": OUT, **spec.env},
                upload=self._upload(probe, caches, folder / "upload.tar"),
                downloads=downloads,
                gpu=gpu,
                cpus=lane.cpus,
                low_priority=lane.low_priority,
                network=self._run.config.build.network,
            )
            ended = self.engine().run(request, log.write)
            if downloads[OUT].exists():
                try:
                    with tarfile.open(downloads[OUT]) as archive:
                        unpack(archive, out)
                except tarfile.TarError as error:
                    raise NightlyError(f"cannot read $NIGHTLY_OUT: {error}") from None
            # What a killed command left may be half written.
            for path, cache in caches.items() if ended.code is not None and not ended.out_of_memory else ():
                with self._only_costs_time(f"keep the cache at {path}"):
                    cache.merge(downloads[path])
        if ended.code is None:
            raise CommandFailed(f"stopped after {duration(spec.timeout)}; raise its `timeout` if it needs longer", None)
        if ended.code not in (0, *spec.ok_exit_codes):
            memory = "killed for lack of memory; give its lane fewer `slots`"
            raise CommandFailed(memory if ended.out_of_memory else f"exit code {ended.code}", ended.code)
        return ended.code

    def _upload(self, probe: Probe, caches: Mapping[str, KernelCache], path: Path) -> Path:
        def readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.mode |= 0o055 if member.mode & 0o100 else 0o044
            return member

        with tarfile.open(path, "w") as archive:
            for folder in (OUT, *caches):  # the image's user may be anyone
                member = tarfile.TarInfo(folder.strip("/"))
                member.type, member.mode = tarfile.DIRTYPE, 0o777
                archive.addfile(member)
            if probe.files:
                archive.add(self._inputs.copy_of(probe.files), "checks", filter=readable_by_all)
            for folder, cache in caches.items():
                with self._only_costs_time(f"restore the cache at {folder}"):
                    if packed := cache.current():
                        with tarfile.open(packed) as stored:
                            for member in stored:
                                member.name = f"{folder.strip('/')}/{below_top(member.name)}"
                                archive.addfile(member, stored.extractfile(member) if member.isfile() else None)
        return path
