"""The images in the Docker engine, which is where a project with no registry keeps its own."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from docker.errors import NotFound

from nightly.engine.containers import connect, explained, inspect_image
from nightly.registry.images import Images
from nightly.support.errors import CannotRun, NightlyError
from nightly.support.reference import tag_of


class EngineImages(Images):
    """The engine as a place to keep images. Here an image's id serves as its digest."""

    def __init__(self, repositories: Mapping[str, str] | None = None) -> None:
        self._repositories = repositories or {}

    @functools.cached_property
    def _api(self) -> Any:
        try:
            return connect()
        except CannotRun as error:
            raise CannotRun(f"with no registry, images live in the Docker engine, but {error}") from None

    def id_of(self, reference: str) -> str | None:
        """The image's id, or None if the engine does not have it."""
        return inspect_image(self._api, reference).get("Id")

    def remove(self, reference: str) -> None:
        """Drops one name of an image, and the image with its last name."""
        with explained(), contextlib.suppress(NotFound):
            self._api.remove_image(reference)

    def name(self, image: str) -> str:
        return self._repositories.get(image, image)

    def digest(self, image: str, tag: str) -> str | None:
        return self.id_of(tag if ":" in tag else f"{self.name(image)}:{tag}")

    def reference(self, image: str, digest: str) -> str:
        return digest

    def tag(self, image: str, digest: str, tag: str) -> None:
        with explained():
            try:
                self._api.tag(digest, self.name(image), tag)
            except NotFound:
                raise NightlyError(f"{digest} is gone from the engine") from None

    def tags(self, image: str) -> list[str]:
        with explained():
            return [tag for found in self._api.images(self.name(image)) for tag in _tags_of(self.name(image), found)]

    def settings(self, reference: str) -> dict[str, Any]:
        """An image's labels, working directory and the like."""
        return dict(inspect_image(self._api, reference).get("Config", {}))

    def labels(self, image: str, digest: str) -> dict[str, str]:
        return dict(self.settings(digest).get("Labels") or {})

    def size(self, image: str, digest: str) -> int:
        return int(inspect_image(self._api, digest).get("Size", 0))

    def untag(self, image: str, tag: str) -> None:
        self.remove(f"{self.name(image)}:{tag}")

    def delete(self, image: str, digest: str) -> None:
        # By name, so that the engine keeps an image that is also tagged in another repository.
        for tag in _tags_of(self.name(image), inspect_image(self._api, digest)):
            self.untag(image, tag)


def _tags_of(image: str, description: Mapping[str, Any]) -> list[str]:
    return [tag_of(name) for name in description.get("RepoTags") or [] if name.startswith(f"{image}:")]
