"""BuildKit's layer caches in the registry: their flags, sparing them uploads, and deleting the overwritten."""

import contextlib
from collections import defaultdict
from concurrent.futures import Future, wait

from nightly.engine import buildx
from nightly.records.kinds import split_scope
from nightly.records.store import Store
from nightly.registry.repository import Repository
from nightly.support import retry, stop
from nightly.support.errors import NightlyError
from nightly.support.reference import Reference, platform_fields, tag_of
from nightly.support.stop import Once

_IMAGE = "docker-image://"
_AFTER_SIGNAL = 3  # seconds for buildx to end


class LayerCaches:
    """The layer caches of one run's builds.

    An overwritten cache loses its tag but stays, and with it a night's layers. Nobody could find it later.
    """

    def __init__(self, store: Store, compression: str) -> None:
        self._store, self._compression = store, compression
        self._overwritten: dict[str, str] = {}  # the tag that each digest had
        self._exports: dict[str, list[Future[None]]] = defaultdict(list)  # by the cache's name
        self._mounted: Once[None] = Once()

    def flags(self, name: str, cache_bust: str, builder: buildx.Builder) -> list[str]:
        """Returns the flags that make a build read and write the layer cache of that name."""
        references = self._store.layer_caches(name, cache_bust)
        flags = [f"--cache-from=type=registry,ref={reference}" for reference in references]
        if references and builder.exports_cache:
            # ECR takes a cache only in the form of an image manifest.
            form = "mode=max,image-manifest=true,oci-mediatypes=true,ignore-error=true"
            # The image's layers are compressed by then. Those of the other stages are seldom read, so speed counts.
            compression = f"compression={self._compression},compression-level=1"
            flags.append(f"--cache-to=type=registry,ref={references[0]},{form},{compression}")
        return flags

    def prepare(self, name: str, cache_bust: str, request: buildx.BuildRequest) -> None:
        """Waits until the cache has what this run's earlier builds made, and notes that it is to be overwritten."""
        repository = self._repository()
        if not (repository and request.builder.exports_cache):
            return
        stop.all_done(list(self._exports[name]))
        tag = tag_of(self._store.layer_caches(name, cache_bust)[0])
        with contextlib.suppress(NightlyError), retry.quick_tries():
            if digest := repository.digest(tag):
                self._overwritten[digest] = tag
        bases = [context.removeprefix(_IMAGE) for context in request.contexts.values() if context.startswith(_IMAGE)]
        stop.in_parallel(lambda base: self.mount_layers(base, request.platform), bases)

    def note_export(self, name: str, export: Future[None]) -> None:
        """Takes the export of a cache, which is under way."""
        self._exports[name].append(export)

    def mount_layers(self, image: str, platform: str) -> None:
        """Shares an image's layers with the caches' repository, to which BuildKit would else upload them again."""
        repository, reference = self._repository(), Reference.parse(image)
        if not (repository and repository.host == reference.host):
            return
        source = Repository(f"{reference.host}/{reference.repository}")

        def mount() -> None:
            layers = _layers(source, reference.digest or reference.tag, platform)
            stop.in_parallel(lambda digest: repository.mount_blob(source, digest), layers)

        with contextlib.suppress(NightlyError), retry.single_try():
            self._mounted((image, platform), mount)

    def await_exports(self) -> None:
        """Lets the exports that a signal has cut in on stop their buildx."""
        wait([export for exports in list(self._exports.values()) for export in exports], _AFTER_SIGNAL)

    def delete_overwritten(self) -> None:
        """Deletes the noted caches that no tag names any more, where the registry allows that."""
        if not (self._overwritten and (repository := self._repository())):
            return
        images = {_image_of(tag) for tag in self._overwritten.values()}
        with contextlib.suppress(NightlyError), retry.quick_tries():
            # Cells and scopes whose steps are equal have equal caches, and a deletion takes every tag of a digest.
            tags = [tag for tag in repository.tags() if _image_of(tag) in images]
            stop.in_parallel(
                repository.discard, self._overwritten.keys() - set(stop.in_parallel(repository.digest, tags))
            )

    def _repository(self) -> Repository | None:
        return self._store.storage.repository(f"{self._store.name}-cache") if self._store.storage else None


def _layers(repository: Repository, tag: str, platform: str) -> set[str]:
    """The digests of an image's layers. Of an index, only the platform's count."""
    manifest, wanted = repository.existing(tag), platform_fields(platform).items()
    children = [child["digest"] for child in manifest.images if wanted <= child.get("platform", {}).items()]
    return {layer["digest"] for image in (manifest, *map(repository.existing, children)) for layer in image.layers}


def _image_of(tag: str) -> str:
    return split_scope(tag)[1].rpartition(".")[0]
