"""Builds an image: each platform on a builder of the pool, with its caches restored before and saved after."""

import functools
import shlex
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from nightly.build import reproducible, slots
from nightly.build.caches import BuildCaches
from nightly.build.inputs import BuildInputs, load_secrets
from nightly.build.model import BuildOrder, BuildOutcome, BuiltImage
from nightly.build.pool import NoBuilder, Pool
from nightly.build.push import PUSHING, BuilderDied, Push
from nightly.config.model import Config
from nightly.engine import buildx, mounts
from nightly.plan.model import Build
from nightly.plan.snapshots import Snapshots
from nightly.store.record import LANE_PREFIX, CheckResult, Failure, Span, now
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.failures import Cause, Warn
from nightly.support.once import Memo, Once
from nightly.support.secrets import redact

_CAUSES: dict[type, Cause] = {NoBuilder: "builder", LoginRefused: "login", TransientError: "network"}


class BuildRunner:
    """Makes images with buildx. It reaches no builder until there is something to build."""

    def __init__(
        self, config: Config, store: Store, state: State, snapshots: Snapshots, jobs: int | None, warn: Warn
    ) -> None:
        self._config, self._store, self._state, self._warn = config, store, state, warn
        self._inputs = BuildInputs(config, store, state, snapshots)
        self._new_pool = functools.partial(Pool, config.build, jobs, store.in_registry, warn)
        self._pools: Once[Pool] = Once()  # builders that do not answer are asked only once
        self._mounts: Memo[set[str] | None] = Memo()
        self._unfinished: dict[str, slots.UnfinishedBuild] = {}
        self._lock = threading.Lock()

    @property
    def _pool(self) -> Pool:
        return self._pools((), self._new_pool)

    def prepare(self, builds: Collection[Build]) -> None:
        """Reads the secrets, copies the contexts, starts fetching the sources and reaches the builders."""
        load_secrets(self._config.build)
        self._inputs.prepare(builds)
        for build in builds:
            needs = [need for need in build.inputs.needs.values() if need in self._unfinished]
            waits_for = {key for need in needs for key in (need, *self._unfinished[need].waits_for)}
            self._unfinished[build.key] = slots.UnfinishedBuild(len(build.platforms), waits_for)
        builders = self._pool.builders.values()
        if any(build.image.caches for build in builds):
            for builder in builders:
                stop.spawn(functools.partial(self._mounts_of, builder))  # while the sources are fetched

    def _mounts_of(self, builder: buildx.Builder) -> set[str] | None:
        return self._mounts(builder.name, lambda: mounts.held_by(builder))

    def build(self, order: BuildOrder) -> BuildOutcome:
        """Builds and pushes one image. A failure is part of the outcome, and is not raised."""
        outcome = BuildOutcome()
        order.log.touch()
        try:
            outcome.digest = self._all_platforms(order, outcome)
        except buildx.BuildFailed as error:
            found = error.diagnosis
            outcome.error = found.summary
            outcome.failure = Failure(cause=found.cause, step=found.step, excerpt=found.excerpt)
        except (NightlyError, OSError) as error:
            outcome.error, outcome.failure = redact(str(error)), Failure(cause=_CAUSES.get(type(error), "input"))
            _log_writer(order, "")(f"nightly: {outcome.error}\n")
        finally:
            with self._lock:
                self._unfinished.pop(order.build.key, None)
        return outcome

    def _all_platforms(self, order: BuildOrder, outcome: BuildOutcome) -> str:
        build, registry = order.build, self._store.registry
        if len(build.platforms) == 1:
            return self._one_platform(order, outcome, build.platforms[0], order.tag)
        if not registry:
            raise NightlyError("an image for several platforms needs a registry; drop --no-push, or list one platform")
        for platform in build.platforms:
            self._pool.able(platform)

        def part(platform: str) -> str:
            tag = f"{order.tag}_{platform.replace('/', '-')}"
            # A platform that an earlier run finished is not built again for another's sake.
            finished = None if order.forced else registry.digest(build.name, tag)
            return finished or self._one_platform(order, outcome, platform, tag)

        parts = {platform: stop.spawn(functools.partial(part, platform)) for platform in build.platforms}
        for future in parts.values():
            future.exception()  # let every platform end before one's failure is raised
        return registry.merge(build.name, {platform: future.result() for platform, future in parts.items()}, order.tag)

    def _one_platform(self, order: BuildOrder, outcome: BuildOutcome, platform: str, tag: str) -> str:
        while True:
            try:
                with self._pool.slot(platform, order.priority, order.last_builders) as builder:
                    self._on_builder(order, outcome, builder, platform, tag)
                break
            except BuilderDied as death:
                self._warn(f"the builder {death} died; its builds go to another, if there is one")
        if digest := self._store.images.digest(order.build.name, tag):
            return digest
        raise NightlyError(f"{self._store.images.name(order.build.name)}:{tag} was built, but cannot be found")

    def _on_builder(
        self, order: BuildOrder, outcome: BuildOutcome, builder: buildx.Builder, platform: str, tag: str
    ) -> None:
        build = order.build
        write = _log_writer(order, f"{platform} " if len(build.platforms) > 1 else "")
        started, clock = now(), time.monotonic()
        order.on_step(f"building on {builder.name}")
        request = self._request(order, builder, platform)
        caches = BuildCaches(self._config, self._store, self._state, self._warn, build, request)
        if build.image.caches:
            request = replace(request, args={**request.args, "BUILDKIT_CACHE_MOUNT_NS": caches.namespace})
        push = Push(self._config.build, self._store, self._pool, self._warn, order, tag)
        request = push.publishing(request)
        save_caches = functools.cache(lambda: outcome.cache_saves.append(stop.spawn(caches.save)))

        def on_step(name: str) -> None:
            order.on_step(name)
            if name.startswith(PUSHING):  # every step is done, so the caches can go beside the image
                save_caches()

        try:
            for line in caches.restore(lambda: self._mounts_of(builder)):
                write(f"nightly: {line}\n")
            write(f"nightly: {redact(shlex.join(request.command()))}\n")
            push.run(request, write, on_step)
        except buildx.BuildFailed:
            save_caches()
            raise
        else:
            save_caches()
        finally:
            seconds = round(time.monotonic() - clock, 2)
            outcome.spans.append(Span(lane=LANE_PREFIX + builder.name, started=started, seconds=seconds))

    def _request(self, order: BuildOrder, builder: buildx.Builder, platform: str) -> buildx.Request:
        contexts = self._inputs.contexts(order.build, order.parents)
        with self._lock:
            share = slots.share(order.build.key, self._unfinished, self._pool.slots[builder.name])
        return self._inputs.request(order.build, builder, platform, contexts, order.own_tag, share)

    def compare_with_rebuild(self, order: BuildOrder, digest: str) -> CheckResult:
        """Builds an image's first platform a second time, without caches, and says which files differ."""
        build, platform = order.build, order.build.platforms[0]
        try:
            with self._state.scratch() as folder, self._pool.slot(platform, 0, ()) as builder:
                itself = self._inputs.built({build.name: BuiltImage(digest, order.own_tag)})
                request = self._request(order, builder, platform)
                return reproducible.compare(build, itself, request, folder, order.log)
        except (buildx.BuildFailed, NightlyError, OSError) as error:
            return reproducible.failed(f"the second build failed: {error}", order.log)

    def finish(self) -> None:
        """Each job has waited for its own cache uploads."""


def _log_writer(order: BuildOrder, prefix: str) -> Callable[[str], None]:
    def write(text: str) -> None:
        with order.log.open("a", encoding="utf-8") as log:
            log.write("".join(prefix + line for line in text.splitlines(keepends=True)) if prefix else text)

    return write
