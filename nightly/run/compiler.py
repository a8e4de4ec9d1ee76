"""Builds each image once: on a builder of the pool, with its caches, and again only for what is transient."""

import functools
import shlex
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightly.engine import buildx, mounts
from nightly.plan.model import Build, Job
from nightly.run import schedule
from nightly.run.context import Run
from nightly.run.inputs import BuildInputs
from nightly.run.pool import NoBuilder, Pool
from nightly.run.travel import TravellingCaches
from nightly.store.record import LANE_PREFIX, CacheCounts, Cause, Failure, Span, now
from nightly.support import stop
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.once import Once
from nightly.support.retry import retrying
from nightly.support.secrets import redact

_PUSHING = ("exporting", "pushing")
_CAUSES: dict[type, Cause] = {NoBuilder: "builder", LoginRefused: "login", TransientError: "network"}
Parents = Mapping[str, tuple[str, str]]  # each needed image's digest and own tag


def own_tag(build: Build, parents: Parents) -> str:
    return build.own_tag({name: digest for name, (digest, _) in parents.items()})


@dataclass
class Compiled:
    job: Job  # the one that asked first
    log: Path
    digest: str | None = None
    error: str = ""
    failure: Failure | None = None
    spans: list[Span] = field(default_factory=list)
    # These go on in the background, so that what needs the image can start.
    saves: list[Future[list[CacheCounts]]] = field(default_factory=list)
    stored_log: Future[str | None] | None = None


class _BuilderDied(Exception):
    pass


class Compiler:
    def __init__(self, run: Run, pool: Pool, inputs: BuildInputs, builds: Collection[Build]) -> None:
        self._run, self._pool, self._inputs = run, pool, inputs
        self._compiled: Once[Compiled] = Once()
        self._mounts: Once[set[str] | None] = Once()
        self._lock = threading.Lock()
        ancestors: dict[str, set[str]] = {}
        for build in builds:
            ancestors[build.key] = {
                key for need in build.inputs.needs.values() for key in (need, *ancestors.get(need, ()))
            }
        self._unfinished = {build.key: (len(build.platforms), ancestors[build.key]) for build in builds}
        if any(build.image.caches for build in builds):
            for builder in pool.builders.values():
                stop.spawn(functools.partial(self._held_by, builder))  # while the sources are fetched

    def _held_by(self, builder: buildx.Builder) -> set[str] | None:
        return self._mounts(builder.name, lambda: mounts.held_by(builder))

    def compile(self, job: Job, build: Build, parents: Parents, priority: float, warm: Collection[str]) -> Compiled:
        def work() -> Compiled:
            compiled = Compiled(job, self._run.file(job.place, "log"))
            compiled.log.touch()
            try:
                compiled.digest = self._all_platforms(compiled, build, parents, priority, warm)
            except buildx.BuildFailed as error:
                cause, step, compiled.error, excerpt = error.diagnosis
                compiled.failure = Failure(cause=cause, step=step, excerpt=excerpt)
            except (NightlyError, OSError) as error:
                compiled.error = redact(str(error))
                compiled.failure = Failure(cause=_CAUSES.get(type(error), "input"))
                self._writer(compiled, "")(f"nightly: {compiled.error}\n")
            finally:
                with self._lock:
                    self._unfinished.pop(build.key, None)
            compiled.stored_log = stop.spawn(lambda: self._run.store_log(compiled.log))
            return compiled

        return self._compiled(own_tag(build, parents), work)

    def _all_platforms(
        self, compiled: Compiled, build: Build, parents: Parents, priority: float, warm: Collection[str]
    ) -> str:
        store = self._run.store
        tag = store.own_tags(own_tag(build, parents))[0]
        several = len(build.platforms) > 1
        if several and not store.registry:
            raise NightlyError("an image for several platforms needs a registry; drop --no-push, or list one platform")
        for platform in build.platforms:
            self._pool.able(platform)

        def one(platform: str) -> str:
            part = f"{tag}_{platform.replace('/', '-')}" if several else tag
            # A platform that an earlier run finished is not built again for another's sake.
            if not several or build.key in self._run.options.force or not store.images.digest(build.name, part):
                while True:
                    try:
                        with self._pool.slot(platform, priority, warm) as builder:
                            self._on_builder(compiled, build, parents, builder, platform, part)
                        break
                    except _BuilderDied as death:
                        self._run.warn(f"the builder {death} died; its builds go to another, if there is one")
            if digest := store.images.digest(build.name, part):
                return digest
            raise NightlyError(f"{store.images.name(build.name)}:{part} was built, but cannot be found")

        futures = {platform: stop.spawn(functools.partial(one, platform)) for platform in build.platforms}
        for future in futures.values():
            future.exception()  # let every platform end before one's failure is raised
        digests = {platform: future.result() for platform, future in futures.items()}
        return (
            store.registry.merge(build.name, digests, tag)
            if several and store.registry
            else digests[build.platforms[0]]
        )

    def _writer(self, compiled: Compiled, prefix: str) -> Callable[[str], None]:
        def write(text: str) -> None:
            with compiled.log.open("a", encoding="utf-8") as log:
                log.write("".join(prefix + line for line in text.splitlines(keepends=True)) if prefix else text)

        return write

    def _request(self, build: Build, parents: Parents, builder: buildx.Builder, platform: str) -> buildx.Request:
        contexts = self._inputs.contexts(build, parents)
        with self._lock:
            share = schedule.share(build.key, self._unfinished, self._pool.slots[builder.name])
        return self._inputs.request(build, builder, platform, contexts, own_tag(build, parents), share)

    def _on_builder(
        self, compiled: Compiled, build: Build, parents: Parents, builder: buildx.Builder, platform: str, tag: str
    ) -> None:
        run = self._run
        write = self._writer(compiled, f"{platform} " if len(build.platforms) > 1 else "")
        started, clock = now(), time.monotonic()
        run.observer.step(compiled.job.place, f"building on {builder.name}")
        request = self._publishing(self._request(build, parents, builder, platform), build, tag)
        caches = TravellingCaches(run, build, builder, platform, request.contexts)
        if build.image.caches:
            request = replace(request, args={**request.args, "BUILDKIT_CACHE_MOUNT_NS": caches.namespace})
        save = functools.cache(lambda: compiled.saves.append(stop.spawn(caches.save)))

        def step(name: str) -> None:
            run.observer.step(compiled.job.place, name)
            if name.startswith(_PUSHING):  # every step is done, so the caches can travel beside the image
                save()

        try:
            for line in caches.restore(lambda: self._held_by(builder)):
                write(f"nightly: {line}\n")
            write(f"nightly: {redact(shlex.join(request.command()))}\n")
            self._with_retries(request, build, tag, write, step)
        except buildx.BuildFailed:
            save()
            raise
        else:
            save()
        finally:
            seconds = round(time.monotonic() - clock, 2)
            compiled.spans.append(Span(lane=LANE_PREFIX + builder.name, started=started, seconds=seconds))

    def _publishing(self, request: buildx.Request, build: Build, tag: str) -> buildx.Request:
        store, settings = self._run.store, self._run.config.build
        name = f"{store.images.name(build.name)}:{tag}"
        flags = [
            *request.flags,
            f"--provenance={str(settings.provenance).lower()}",
            f"--sbom={str(settings.sbom).lower()}",
        ]
        if layers := store.layer_caches(build.line(request.platform)):
            flags += [f"--cache-from=type=registry,ref={reference}" for reference in layers]
            if request.builder.exports_cache:
                # ECR takes a cache only in the form of an image manifest.
                form = "mode=max,image-manifest=true,oci-mediatypes=true,ignore-error=true"
                flags.append(f"--cache-to=type=registry,ref={layers[0]},{form}")
        if build.key in self._run.options.force:
            # A new host name is part of every RUN's cache key. --no-cache would also empty the cache mounts.
            flags.append(f"--add-host=nightly-{self._run.id}.invalid:127.0.0.1")
        # On the containerd store, `true` makes buildx push a second time, through the engine, which points the tag
        # at each part of an index in turn. BuildKit takes an empty value for true, and buildx does not.
        push = "" if request.builder.driver == "docker" and request.builder.exports_cache else "true"
        output = f"type=image,name={name}" + (f",push={push},unpack=false" if store.registry else "")
        return replace(request, flags=flags, output=output)

    def _with_retries(
        self, request: buildx.Request, build: Build, tag: str, write: Callable[[str], None], step: Callable[[str], None]
    ) -> None:
        """The builder keeps the finished steps, so another try after a failed push compiles nothing."""
        failures: list[buildx.BuildFailed] = []
        registry = self._run.store.registry

        def attempt() -> None:
            nonlocal request
            try:
                if error := buildx.build(request, write, step).cache_export_error():
                    self._run.warn(f"could not export the layer cache of {build.name}: {error}")
                return
            except buildx.BuildFailed as failure:
                failures.append(failure)
            cause, where, summary, _ = failures[-1].diagnosis
            if cause != "step" and self._pool.drop_if_dead(request.builder):
                write(f"nightly: the builder {request.builder.name} died\n")
                raise _BuilderDied(request.builder.name)
            pushed_to = registry.repository(build.name) if registry and where.startswith(_PUSHING) else None
            # A push's answer can get lost. BuildKit also fails a finished build, at no step, if it is slow to file it
            # in its history. Either way the image is there, and an immutable tag would refuse another push.
            may_be_done = registry and (pushed_to or not where) and build.key not in self._run.options.force
            if may_be_done and self._run.store.images.digest(build.name, tag):
                write("nightly: the image was pushed all the same\n")
                return
            without_cache = [flag for flag in request.flags if not flag.startswith("--cache-from")]
            if cause == "other" and "sha256:" in summary and without_cache != request.flags:
                request = replace(request, flags=without_cache)  # the layer cache may be damaged
            elif pushed_to and cause in ("login", "network") and "403 Forbidden" not in summary:
                # This waits out a Retry-After, which BuildKit ignores, and tells a lapsed token from a refused login.
                pushed_to.check_push_access()
            elif cause != "network":
                raise failures[-1]
            write(f"nightly: transient failure: {summary}\n")
            raise TransientError(summary)

        try:
            retrying(attempt)
        except TransientError:
            raise failures[-1] from None

    def export_afresh(
        self, build: Build, parents: Parents, itself: Parents, folder: Path, log: Path
    ) -> tuple[Path, Path]:
        """Tar files of an image's files, and of a second build's that used no cache of any kind."""
        with self._pool.slot(build.platforms[0], 0, ()) as builder, log.open("a", encoding="utf-8") as file:
            again = self._request(build, parents, builder, build.platforms[0])
            (folder / "Dockerfile").write_text(f"FROM {build.name}\n")
            first = replace(
                again, dockerfile=folder / "Dockerfile", args={}, flags=[], contexts=self._inputs.built(itself)
            )
            args = {**again.args, "BUILDKIT_CACHE_MOUNT_NS": f"afresh-{build.line(again.platform)}"}
            again = replace(again, args=args, flags=[*again.flags, "--no-cache"])
            for name, request in (("first.tar", first), ("again.tar", again)):
                output = buildx.options(type="tar", dest=str(folder / name))
                buildx.build(replace(request, output=output, flags=[*request.flags, "--provenance=false"]), file.write)
        return folder / "first.tar", folder / "again.tar"
