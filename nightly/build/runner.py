"""Builds an image: each platform on a builder of the pool, with its caches restored before and saved after."""

import concurrent.futures
import contextlib
import functools
import itertools
import shlex
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from nightly.build import pool, reproducible, shards
from nightly.build.inputs import BuildInputs, load_secrets
from nightly.build.model import BuildOrder, BuildOutcome, BuiltImage
from nightly.build.pool import NoBuilder, Pool, Slot
from nightly.build.push import PUSHING, BuilderDied, Push, try_push
from nightly.build.steps import StepTimes
from nightly.cache.builds import BuildCaches
from nightly.cache.layers import LayerCaches
from nightly.config.model import Config
from nightly.engine import buildx
from nightly.engine.progress import EXPORTING_CACHE, StepNews, Watcher
from nightly.plan.model import Build
from nightly.plan.tree import Snapshots
from nightly.records.record import LANE_PREFIX, CheckResult, Failure, Shard, Span
from nightly.records.store import Store
from nightly.support import retry, stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, logger
from nightly.support.files import append_to_log
from nightly.support.secrets import redact
from nightly.support.state import State
from nightly.support.stop import Once
from nightly.support.text import slug

_LONGEST_SAVE = 120  # seconds
_MOST_DEATHS = 3  # pods are replaced, so a build that kills its builder would go on for ever


class BuildRunner:
    """Makes images with buildx. It reaches no builder until there is something to build."""

    def __init__(self, config: Config, store: Store, state: State, snapshots: Snapshots, jobs: int | None) -> None:
        self._config, self._store, self._state = config, store, state
        self._inputs = BuildInputs(config, store, state, snapshots)
        self._new_pool = functools.partial(Pool, config.build, jobs, pushes=store.in_registry)
        self._pools: Once[Pool] = Once(keep_errors=True)  # builders that do not answer are asked only once
        self._probed: Once[None] = Once(keep_errors=True)
        self._caches = BuildCaches(config, store, state, snapshots.folder)
        self._layer_caches = LayerCaches(store, config.build.compression)
        self._unfinished: dict[str, pool.UnfinishedBuild] = {}
        self._shard_locks = shards.CacheLocks()
        self._lock = threading.Lock()

    @property
    def _pool(self) -> Pool:
        return self._pools((), self._new_pool)

    def share_builders_of(self, other: "BuildRunner") -> None:
        """Takes turns with another scope's runner on one pool."""
        self._pools, self._probed = other._pools, other._probed

    def _probe(self) -> None:
        builders = self._pool.one_of_each()
        stop.in_parallel(functools.partial(try_push, self._store, self._config.build), builders, len(builders))

    def prepare(self, builds: Collection[Build]) -> None:
        """Reads the secrets, copies the contexts, starts fetching the sources and reaches the builders."""
        load_secrets(self._config.build)
        self._inputs.prepare(builds)
        self._probed((), self._probe)
        one_builder = len(self._pool.builders) == 1
        for build in builds:
            caches = self._caches.of(build, build.platforms[0])
            with self._lock:  # other builds may be running
                needs = [need for need in build.inputs.needs.values() if need in self._unfinished]
                waits_for = {key for need in needs for key in (need, *self._unfinished[need].waits_for)}
                self._unfinished[build.key] = pool.UnfinishedBuild(len(build.platforms), waits_for, caches, one_builder)

    def build(self, order: BuildOrder) -> BuildOutcome:
        """Builds and pushes one image. A failure is part of the outcome, and is not raised."""
        outcome = BuildOutcome()
        append_to_log(order.log, "")  # so that `logs --follow` finds it
        try:
            outcome.digest = self._all_platforms(order, outcome)
        except buildx.BuildFailed as error:
            diagnosis = error.diagnosis
            outcome.error = diagnosis.summary
            outcome.failure = Failure(cause=diagnosis.cause, step=diagnosis.step, excerpt=diagnosis.excerpt)
        except (NightlyError, OSError) as error:
            outcome.error = redact(str(error))
            outcome.failure = Failure(cause=error.cause if isinstance(error, NightlyError) else "input")
            append_to_log(order.log, f"nightly: {outcome.error}\n")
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
            return registry.digest(build.name, tag) or self._one_platform(order, outcome, platform, tag)

        parts = {platform: stop.spawn(functools.partial(part, platform)) for platform in build.platforms}
        concurrent.futures.wait(parts.values())  # let every platform end before one's failure is raised
        with _retry_budget_for(outcome):
            return registry.merge(build.name, {platform: part.result() for platform, part in parts.items()}, order.tag)

    def _one_platform(self, order: BuildOrder, outcome: BuildOutcome, platform: str, tag: str) -> str:
        caches = self._caches.of(order.build, platform)
        if order.build.image.shards and self.count_builders(platform) > 1 and order.is_worth_sharding():
            in_turn = functools.partial(order.on_wait, "waiting for another cell's shards")
            with self._shard_locks.hold(frozenset(caches) or order.build.key, in_turn):
                count = order.build.image.shards.count
                outcome.shards += self._build_shards(order, platform, range(count), count)
        step = "waiting for a builder and its turn with the cache" if caches else "waiting for a builder"
        waiting = functools.partial(order.on_wait, step)
        for deaths in itertools.count(1):
            try:
                with self._pool.slot(platform, order.priority, order.last_builders, caches, waiting) as slot:
                    self._on_builder(order, outcome, slot, platform, tag)
                break
            except BuilderDied as death:
                if deaths >= _MOST_DEATHS:
                    raise NoBuilder(
                        f"{deaths} builders died during this build, last {death}; do they lack memory?"
                    ) from None
                logger.warning(f"the builder {death} died; its builds go to another, if there is one")
        with _retry_budget_for(outcome):
            if digest := self._store.images.digest(order.build.name, tag):
                return digest
        raise NightlyError(f"{self._store.images.name(order.build.name)}:{tag} was built, but cannot be found")

    def _on_builder(self, order: BuildOrder, outcome: BuildOutcome, slot: Slot, platform: str, tag: str) -> None:
        """Restores the caches, then builds and pushes. What is left to upload goes on in the background."""
        build, builder = order.build, slot.builder
        prefix = f"{platform} " if len(build.platforms) > 1 else ""
        log, times = functools.partial(append_to_log, order.log, prefix=prefix), StepTimes(prefix, outcome.steps)
        started, clock = now(), time.monotonic()
        order.on_step(f"building on {builder.name}")
        with self._lock:
            if build.key in self._unfinished:
                self._unfinished[build.key].queued = False
        push = Push(self._config.build, self._store, self._pool, order, tag, log)
        request = self._with_caches(push.publishing(self._request(order, slot, platform)), order)
        caches = self._caches.use(build, request, log, slot.release_caches)

        def on_step(news: StepNews) -> None:
            order.on_step(str(news))
            if news.name.startswith(PUSHING):
                caches.end()
            if news.name.startswith(EXPORTING_CACHE):
                stop.spawn(functools.partial(self._layer_caches.mount_layers, push.reference, platform))

        layer_cache = build.cache_name(platform)
        prepared = stop.spawn(functools.partial(self._layer_caches.prepare, layer_cache, order.cache_bust, request))
        try:
            with times.timing("restoring the caches"):
                caches.begin(order.last_seconds)  # while the sources are still being fetched
            with times.timing("fetching the sources"):
                request = self._inputs.with_sources(request, build)
            stop.result(prepared)
            log(f"nightly: {redact(shlex.join(request.command()))}\n")
            watcher = Watcher(on_step, caches.step_ended, caches.step_began, on_times=times.add)
            export = push.run(request, watcher)
            outcome.layer_exports.append(export)
            self._layer_caches.note_export(layer_cache, export)
        except BuilderDied:
            caches.abandon()
            raise
        finally:
            caches.close()
            if caches.saved:
                outcome.cache_saves.append(caches.saved)
            seconds = round(time.monotonic() - clock, 2)
            outcome.spans.append(Span(lane=LANE_PREFIX + builder.name, started=started, seconds=seconds))

    def count_builders(self, platform: str) -> int:
        """How many builders can build for the platform."""
        return len(self._pool.able(platform))

    def build_shard(self, order: BuildOrder, index: int, count: int) -> None:
        """Compiles one part of an image into its caches, for each of its platforms."""
        stop.in_parallel(lambda platform: self._build_shards(order, platform, [index], count), order.build.platforms)

    def _build_shards(self, order: BuildOrder, platform: str, indexes: Sequence[int], count: int) -> list[Shard]:
        """Runs shards on whichever builders are free, and waits until what they compiled is stored."""
        build, progress = order.build, shards.ShardProgress(len(indexes), order.on_step)

        def one(index: int) -> Shard:
            which = f"{index}-{slug(platform)}" if len(build.platforms) > 1 else index
            log = order.log.with_suffix(f".shard-{which}.log")
            shard = Shard(
                cell=build.first_cell, image=build.name, key=build.key, platform=platform, index=index, count=count
            )
            shard.log = str(log)
            try:
                self._build_one_shard(replace(order, log=log), shard, progress)
            except (NightlyError, OSError) as error:
                shard.status, shard.reason = "failed", redact(str(error))
                logger.warning(
                    f"shard {index} of {build.name} in {shard.cell} failed, which costs only time: {shard.reason}"
                )
            progress.end(shard)
            order.on_shard(shard)
            return shard

        return stop.in_parallel(one, indexes, width=len(indexes))

    def _build_one_shard(self, order: BuildOrder, shard: Shard, progress: shards.ShardProgress) -> None:
        build, log = order.build, functools.partial(append_to_log, order.log)
        assert build.image.shards
        with self._pool.slot(shard.platform, order.priority, (), self._caches.of(build, shard.platform)) as slot:
            shard.builder, shard.started, clock = slot.builder.name, now(), time.monotonic()
            progress.count(shard, "")
            request = self._with_caches(self._request(order, slot, shard.platform), order)
            request = shards.as_shard(request, build.image.shards.target, shard, order.night)
            caches = self._caches.use(build, request, log, slot.release_caches)
            try:
                caches.begin(order.last_seconds)
                request = self._inputs.with_sources(request, build)
                watcher = Watcher(
                    on_step=lambda news: progress.count(shard, news.count_so_far),
                    on_begin=caches.step_began,
                    is_unwanted=lambda: progress.is_slow(shard),
                )
                buildx.build(request, log, watcher)
            except buildx.BuildFailed as failure:
                if self._pool.drop_if_it_died(slot.builder, failure.diagnosis):
                    caches.abandon()
                raise
            finally:
                caches.close()
                shard.seconds = round(time.monotonic() - clock, 2)
        # The slot is free meanwhile. A save that stalls must not hold the build up for longer than the compile did.
        if caches.saved and stop.first_done([caches.saved], shard.seconds + _LONGEST_SAVE):
            shard.cache = next(iter(caches.saved.result()), None)

    def _with_caches(self, request: buildx.BuildRequest, order: BuildOrder) -> buildx.BuildRequest:
        build, args = order.build, dict(request.args)
        flags = self._layer_caches.flags(build.cache_name(request.platform), order.cache_bust, request.builder)
        # A host name is part of every RUN's cache key. --no-cache would also empty the cache mounts.
        if order.cache_bust:
            flags.append(f"--add-host=nightly-{order.cache_bust}.invalid:127.0.0.1")
        if self._store.is_unreviewed:  # its layers come of its own mounts, so no real night may take them
            flags.append(f"--add-host=scope-{self._store.scope}-nightly.invalid:127.0.0.1")
        if build.image.caches or self._store.is_unreviewed:
            args["BUILDKIT_CACHE_MOUNT_NS"] = self._caches.namespace(build, request.platform)
        return replace(request, args=args).with_flags(*flags)

    def _request(self, order: BuildOrder, slot: Slot, platform: str) -> buildx.BuildRequest:
        contexts = self._inputs.contexts(order.build, order.parents)
        with self._lock:
            share = pool.share(order.build.key, self._unfinished, self._pool.slots[slot.builder.name])
        return self._inputs.request(order.build, slot.builder, platform, contexts, order.own_tag, share)

    def load(self, order: BuildOrder, platform: str, name: str) -> buildx.BuildRequest:
        """Builds an image into the local engine, with the stored caches, and gives the request. It stores nothing."""
        build, log = order.build, functools.partial(append_to_log, order.log)
        load_secrets(self._config.build)
        self._inputs.prepare([build])
        with self._pool.slot(platform, 0, order.last_builders) as slot:
            request = self._with_caches(self._request(order, slot, platform), order)
            # Not `uncompressed`: the builder would keep the layers so, and a later night would push them.
            output = f"type=docker,name={name},compression=gzip,compression-level=1"
            request = replace(request, output=output).without("--cache-to").with_flags("--provenance=false")
            order.on_step(f"restoring the caches on {slot.builder.name}, and fetching the sources")
            self._caches.use(build, request, log, slot.release_caches).restore(0)
            watcher = Watcher(lambda news: order.on_step(str(news)))
            try:
                buildx.build(self._inputs.with_sources(request, build), log, watcher)
            finally:
                self._caches.finish()
        return request

    def compare_with_rebuild(self, order: BuildOrder, digest: str) -> CheckResult:
        """Builds an image's first platform a second time, without caches, and says which files differ."""
        build, platform = order.build, order.build.platforms[0]
        try:
            with self._state.scratch() as folder, self._pool.slot(platform, 0, ()) as slot:
                itself = self._inputs.built({build.name: BuiltImage(digest, order.own_tag)})
                request = self._inputs.with_sources(self._request(order, slot, platform), build)
                return reproducible.compare(build, itself, request, folder, order.log)
        except (NightlyError, OSError) as error:
            return reproducible.failed(f"the second build failed: {error}", order.log)

    def finish(self) -> None:
        """Waits for the saves that a signal has cut in on, and frees what builds left in the registry and builders."""
        deleted = None if stop.requested() else stop.spawn(self._layer_caches.delete_overwritten)
        with contextlib.suppress(stop.Interrupted):
            self._layer_caches.await_exports()
            self._caches.finish()
            if deleted:
                stop.result(deleted)


def _retry_budget_for(outcome: BuildOutcome) -> AbstractContextManager[object]:
    return retry.budget(retry.worth_waiting(sum(span.seconds for span in outcome.spans)))
