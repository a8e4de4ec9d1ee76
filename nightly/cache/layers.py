"""BuildKit's layer caches in the registry: the flags that use them, and deleting those that were overwritten."""

import contextlib

from nightly.engine import buildx
from nightly.records.kinds import split_scope
from nightly.records.store import Store
from nightly.registry.repository import Repository
from nightly.support import retry, stop
from nightly.support.errors import NightlyError
from nightly.support.reference import tag_of


class LayerCaches:
    """The layer caches of one run's builds.

    An overwritten cache loses its tag but stays, and with it a night's layers. Nobody could find it later.
    """

    def __init__(self, store: Store, compression: str) -> None:
        self._store, self._compression = store, compression
        self._overwritten: dict[str, str] = {}  # the tag that each digest had

    def flags(self, name: str, cache_bust: str, builder: buildx.Builder) -> list[str]:
        """Returns the flags that make a build read and write the layer cache of that name."""
        references = self._store.layer_caches(name, cache_bust)
        flags = [f"--cache-from=type=registry,ref={reference}" for reference in references]
        if references and builder.exports_cache:
            # ECR takes a cache only in the form of an image manifest.
            form = f"mode=max,image-manifest=true,oci-mediatypes=true,compression={self._compression},ignore-error=true"
            flags.append(f"--cache-to=type=registry,ref={references[0]},{form}")
        return flags

    def note_before_build(self, name: str, cache_bust: str) -> None:
        """Notes which cache a build is about to overwrite."""
        if repository := self._repository():
            tag = tag_of(self._store.layer_caches(name, cache_bust)[0])
            with contextlib.suppress(NightlyError), retry.quick_tries():
                if digest := repository.digest(tag):
                    self._overwritten[digest] = tag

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


def _image_of(tag: str) -> str:
    return split_scope(tag)[1].rpartition(".")[0]
