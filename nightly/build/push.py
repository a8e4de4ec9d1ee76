"""Runs one buildx build that pushes its image, and runs it again after a fault that may pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nightly.build.model import BuildOrder
from nightly.build.pool import Pool
from nightly.config.model import BuildSettings
from nightly.engine import buildx
from nightly.store.store import Store
from nightly.support.errors import TransientError
from nightly.support.failures import Warn
from nightly.support.retry import retrying

PUSHING = ("exporting", "pushing")  # how the names of BuildKit's last steps start


class BuilderDied(Exception):
    """The builder of that name stopped answering in the middle of a build."""


@dataclass(frozen=True)
class Push:
    """One platform of an image on its way to a tag."""

    settings: BuildSettings
    store: Store
    pool: Pool
    warn: Warn
    order: BuildOrder
    tag: str

    def publishing(self, request: buildx.Request) -> buildx.Request:
        """The request with its output, attestations and layer caches."""
        store, build = self.store, self.order.build
        name = f"{store.images.name(build.name)}:{self.tag}"
        flags = [
            *request.flags,
            f"--provenance={str(self.settings.provenance).lower()}",
            f"--sbom={str(self.settings.sbom).lower()}",
        ]
        if layers := store.layer_caches(build.cache_name(request.platform)):
            flags += [f"--cache-from=type=registry,ref={reference}" for reference in layers]
            if request.builder.exports_cache:
                # ECR takes a cache only in the form of an image manifest.
                form = "mode=max,image-manifest=true,oci-mediatypes=true,ignore-error=true"
                flags.append(f"--cache-to=type=registry,ref={layers[0]},{form}")
        if self.order.cache_bust:
            # A host name is part of every RUN's cache key. --no-cache would also empty the cache mounts.
            flags.append(f"--add-host=nightly-{self.order.cache_bust}.invalid:127.0.0.1")
        # On the containerd store, `true` makes buildx push a second time, through the engine, which points the tag
        # at each part of an index in turn. BuildKit takes an empty value for true, and buildx does not.
        push = "" if request.builder.driver == "docker" and request.builder.exports_cache else "true"
        output = f"type=image,name={name}" + (f",push={push},unpack=false" if store.in_registry else "")
        return replace(request, flags=flags, output=output)

    def run(self, request: buildx.Request, write: Callable[[str], None], on_step: Callable[[str], None]) -> None:
        """Builds until the image is pushed. The builder keeps finished steps, so another try compiles nothing."""
        failures: list[buildx.BuildFailed] = []
        image, registry = self.order.build.name, self.store.registry

        def attempt() -> None:
            nonlocal request
            try:
                if error := buildx.build(request, write, on_step).cache_export_error():
                    self.warn(f"could not export the layer cache of {image}: {error}")
                return
            except buildx.BuildFailed as failure:
                failures.append(failure)
            found = failures[-1].diagnosis
            if found.cause != "step" and self.pool.drop_if_dead(request.builder):
                write(f"nightly: the builder {request.builder.name} died\n")
                raise BuilderDied(request.builder.name)
            was_pushing = registry and found.step.startswith(PUSHING)
            # A push's answer can get lost. BuildKit also fails a finished build, at no step, if it is slow to file it
            # in its history. Either way the image is there, and an immutable tag would refuse another push.
            may_be_done = registry and (was_pushing or not found.step) and not self.order.forced
            if may_be_done and self.store.images.digest(image, self.tag):
                write("nightly: the image was pushed all the same\n")
                return
            without_cache = [flag for flag in request.flags if not flag.startswith("--cache-from")]
            if found.cause == "other" and "sha256:" in found.summary and without_cache != request.flags:
                request = replace(request, flags=without_cache)  # the layer cache may be damaged
            elif was_pushing and found.cause in ("login", "network") and "403 Forbidden" not in found.summary:
                # This waits out a Retry-After, which BuildKit ignores, and tells a lapsed token from a refused login.
                self.store.images.check_push_access(image)
            elif found.cause != "network":
                raise failures[-1]
            write(f"nightly: transient failure: {found.summary}\n")
            raise TransientError(found.summary)

        try:
            retrying(attempt)
        except TransientError:
            raise failures[-1] from None
