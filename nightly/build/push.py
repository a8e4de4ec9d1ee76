"""Runs one buildx build that pushes its image, and runs it again after a fault that may pass."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path

from nightly.build.model import BuildOrder
from nightly.build.pool import Pool
from nightly.config.model import BuildSettings
from nightly.engine import buildx
from nightly.engine.progress import EXPORTING_CACHE, Diagnosis, StepNews, Watcher, is_refusal, may_pass
from nightly.records.store import Store
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError, logger
from nightly.support.text import fingerprint

PUSHING = ("exporting", "pushing")  # how the names of BuildKit's last steps start
_PUSH_MENDS = (
    "buildx before 0.26 does not read DOCKER_AUTH_CONFIG, so use `docker login`. "
    "If the registry takes only OCI's media types, as zot does, set `build.compression: zstd`"
)
_CUT_SHORT = "the build was cut short"


class BuilderDied(Exception):
    """The builder of that name stopped answering in the middle of a build."""


@dataclass
class Push:
    """One platform of an image on its way to a tag."""

    settings: BuildSettings
    store: Store
    pool: Pool
    order: BuildOrder
    tag: str
    log: Callable[[str], None]

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        self._is_built = False
        self._failures: list[buildx.BuildFailed] = []
        self._dropped_flags: list[str] = []

    @property
    def reference(self) -> str:
        """The name and tag that it is pushed under."""
        return f"{self.store.images.name(self.order.build.name)}:{self.tag}"

    def publishing(self, request: buildx.BuildRequest) -> buildx.BuildRequest:
        """Returns the request with its output and attestations."""
        settings, name = self.settings, self.reference
        request = request.with_flags(f"--provenance={settings.provenance}".lower(), f"--sbom={settings.sbom}".lower())
        if not self.store.in_registry:
            return replace(request, output=f"type=image,name={name}")
        return replace(request, output=_output(settings, request.builder, name))

    def run(self, request: buildx.BuildRequest, watcher: Watcher) -> Future[None]:
        """Builds until the image is pushed. The same build goes on to export its layer cache, which ends the future.

        A second build for the export could find its steps collected as garbage, and would compile them again.
        """
        exporting: Future[str | None] = Future()

        def on_step(news: StepNews) -> None:
            watcher.on_step(news)
            if news.name.startswith(EXPORTING_CACHE) and not exporting.done():
                exporting.set_result(None)

        build = stop.spawn(lambda: self._all_tries(request, replace(watcher, on_step=on_step)))
        wait([build, exporting], return_when=FIRST_COMPLETED)  # past a signal too, since the build must stop buildx
        if build.done() or not self._is_surely_pushed():
            build.result()
        return stop.spawn(lambda: self._finish_export(request, build))

    def _is_surely_pushed(self) -> bool:
        """A BuildKit may export the cache beside the push, and not after it."""
        with contextlib.suppress(NightlyError, stop.Interrupted), retry.single_try():
            return bool(self.store.images.digest(self.order.build.name, self.tag))
        return False

    def _all_tries(self, request: buildx.BuildRequest, watcher: Watcher) -> str | None:
        """Returns why the layer cache was not exported, if it was not.

        The builder keeps finished steps, so another try compiles nothing.
        """
        try:
            with retry.quick_tries() as budget:
                return retry.retrying(lambda: self._one_try(request, watcher, budget))
        except TransientError:
            raise self._failures[-1] from None

    def _one_try(self, request: buildx.BuildRequest, watcher: Watcher, budget: retry.RetryBudget) -> str | None:
        """It raises TransientError if another try is worth it."""
        request = request.without(*self._dropped_flags)
        try:
            return buildx.build(request, self.log, watcher).cache_export_error()
        except buildx.BuildFailed as failure:
            self._failures.append(failure)
        diagnosis = self._failures[-1].diagnosis
        if self.pool.drop_if_it_died(request.builder, diagnosis):
            self.log(f"nightly: the builder {request.builder.name} died\n")
            raise BuilderDied(request.builder.name)
        if self._failed_in_push(diagnosis) and not self._is_built:
            self._is_built = True
            budget.seconds = self._worth_waiting()
        if self._was_pushed(diagnosis):
            self.log("nightly: the image was pushed all the same\n")
            return _CUT_SHORT if request.values_of("--cache-to") else None
        if _may_be_a_damaged_cache(diagnosis, request):
            self._dropped_flags = ["--cache-from"]
        elif not self._may_pass(diagnosis):
            raise self._failures[-1]
        self.log(f"nightly: transient failure: {diagnosis.summary}\n")
        raise TransientError(diagnosis.summary)

    def _failed_in_push(self, diagnosis: Diagnosis) -> bool:
        return self.store.in_registry and diagnosis.step.startswith(PUSHING)

    def _was_pushed(self, diagnosis: Diagnosis) -> bool:
        """Whether the image is there in spite of the failure, so that an immutable tag would refuse another push.

        A push's answer can get lost. BuildKit also fails a finished build, at no step, if it is slow to file it in its
        history.
        """
        if not self.store.in_registry:
            return False
        if diagnosis.step and not diagnosis.step.startswith(PUSHING):
            return False
        return bool(self.store.images.digest(self.order.build.name, self.tag))

    def _may_pass(self, diagnosis: Diagnosis) -> bool:
        refusals = sum(is_refusal(failure.diagnosis.summary) for failure in self._failures)
        if refusals >= retry.ATTEMPTS or diagnosis.cause not in ("login", "network"):
            return False
        if not self._failed_in_push(diagnosis):
            return diagnosis.cause == "network"
        assert self.store.registry
        repository = self.store.registry.repository(self.order.build.name)
        if diagnosis.cause == "login" and "403" in diagnosis.summary:
            return repository.denial_has_passed(diagnosis.summary)
        # This waits out a Retry-After, which BuildKit ignores, and tells a lapsed token from a refused login.
        repository.check_push_access()
        return True

    def _finish_export(self, request: buildx.BuildRequest, build: Future[str | None]) -> None:
        """Waits for the layer cache. If its export fails, this tries again, and warns if that is no use."""
        try:
            error = build.result() or ""
        except BuilderDied as death:
            error = f"the builder {death} died"
        except NightlyError as failure:
            error = str(failure)

        def attempt() -> None:
            nonlocal error
            try:
                error = buildx.build(replace(request, output="type=cacheonly"), self.log).cache_export_error() or ""
            except buildx.BuildFailed as failure:
                error = failure.diagnosis.summary
            if may_pass(error):
                raise TransientError(error)

        if may_pass(error) or error == _CUT_SHORT:
            with contextlib.suppress(TransientError), retry.budget(0 if is_refusal(error) else self._worth_waiting()):
                retry.retrying(attempt)
        if error:
            logger.warning(f"could not export the layer cache of {self.order.build.name}: {error}")

    def _worth_waiting(self) -> float:
        return retry.worth_waiting(time.monotonic() - self._started)


def _may_be_a_damaged_cache(diagnosis: Diagnosis, request: buildx.BuildRequest) -> bool:
    """BuildKit then names the blob that it lacks."""
    names_a_blob = diagnosis.cause == "other" and "sha256:" in diagnosis.summary
    return names_a_blob and bool(request.values_of("--cache-from"))


def try_push(store: Store, settings: BuildSettings, builder: buildx.Builder) -> None:
    """Has the builder push a tiny image. Its logins and media types are not ours, so our own writes prove nothing."""
    if not store.storage:
        return
    repository = store.storage.repository(f"{store.name}-cache")
    tag = f"probe-{fingerprint(builder.name.partition('/')[0], 8)}"
    name = f"{repository.name}:{tag}"
    with tempfile.TemporaryDirectory() as folder:
        dockerfile = buildx.write_dockerfile(Path(folder), ["FROM scratch", "COPY Dockerfile /"])
        output = f"{_output(settings, builder, name)},store=false"
        flags = [f"--provenance={settings.provenance}".lower()]
        try:
            buildx.build(
                buildx.BuildRequest(
                    builder, builder.platforms[0], dockerfile.parent, dockerfile, output, 120, flags=flags
                )
            )
        except buildx.BuildFailed as failure:
            # A tag that exists may be immutable.
            if _is_lasting_refusal(failure.diagnosis) and not repository.digest(tag):
                problem = f"the builder {builder.name} cannot push to {repository.name}: {failure}"
                raise NightlyError(f"{problem}\n{_PUSH_MENDS}") from None
        finally:
            buildx.forget_pushed(builder, name)
    with contextlib.suppress(NightlyError), retry.single_try():
        repository.discard(*filter(None, [repository.digest(tag)]))


def _is_lasting_refusal(diagnosis: Diagnosis) -> bool:
    """What may pass by itself has hours to do so."""
    was_refused = diagnosis.cause in ("login", "other") and diagnosis.step.startswith(PUSHING)
    return was_refused and not may_pass(diagnosis.summary)


def _output(settings: BuildSettings, builder: buildx.Builder, name: str) -> str:
    # Layers that exist already, such as the base's, stay as they are: clusters have pulled those before.
    zstd = ",compression=zstd,oci-mediatypes=true" if settings.compression == "zstd" else ""
    return buildx.push_output(builder, name) + zstd
