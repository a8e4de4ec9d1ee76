"""The images in the Docker engine: those of a project with no registry, and those pulled for checks."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from docker.errors import APIError, NotFound
from docker.utils import parse_repository_tag

from nightly.engine.client import connect, explained
from nightly.support import stop
from nightly.support.errors import CannotRun, NightlyError, TransientError
from nightly.support.reference import tag_of
from nightly.support.retry import retrying

PULL_TIMEOUT = 3600
_PULL_REFUSED = re.compile(r"not found|unknown:|manifest unknown|denied|unauthorized|no basic auth|no space", re.I)


class EngineImages:
    """The engine as a place to keep images. Here an image's id serves as its digest."""

    def __init__(self, endpoint: str | None = None) -> None:
        self._endpoint = endpoint

    @functools.cached_property
    def _api(self) -> Any:
        try:
            return connect(self._endpoint)
        except CannotRun as error:
            raise CannotRun(f"with no registry, images live in the Docker engine, but {error}") from None

    def _inspect(self, reference: str) -> dict[str, Any]:
        with explained(), contextlib.suppress(NotFound):
            return dict(self._api.inspect_image(reference))
        return {}

    def id_of(self, reference: str) -> str | None:
        """The image's id, or None if the engine does not have it."""
        return self._inspect(reference).get("Id")

    def pull(self, reference: str, login: Callable[[], Mapping[str, str]]) -> None:
        """Pulls an image, and tries again after a fault that may pass."""

        def once() -> None:
            try:
                events = self._api.pull(*parse_repository_tag(reference), stream=True, decode=True, auth_config=login())
                error = next((event["error"] for event in events if "error" in event), None)
            except APIError as failure:
                error = str(failure.explanation)
            if error and re.search(r"no match(ing manifest)? for", error):
                raise CannotRun(f"this engine cannot run the image's platform: {error}")
            if error and (passing := re.search("rate limit|403 Forbidden|expired", error)):  # GHCR's and ECR's ways
                raise TransientError(f"cannot pull {reference}: {error}", may_last=300 * (passing[0] == "rate limit"))
            if error:
                kind = NightlyError if _PULL_REFUSED.search(error) else TransientError
                raise kind(f"cannot pull {reference}: {error}")

        with explained():
            try:
                stop.result(stop.spawn(lambda: retrying(once)), PULL_TIMEOUT)
            except TimeoutError:
                raise NightlyError(f"pulling {reference} did not finish in {PULL_TIMEOUT} s") from None

    def remove(self, reference: str) -> None:
        """Drops one name of an image, and the image with its last name."""
        with explained(), contextlib.suppress(NotFound):
            self._api.remove_image(reference)

    # The rest is what `store.images.Images` describes.

    def name(self, image: str) -> str:
        return image

    def digest(self, image: str, tag: str) -> str | None:
        return self.id_of(tag if ":" in tag else f"{image}:{tag}")

    def reference(self, image: str, digest: str) -> str:
        return digest

    def tag(self, image: str, digest: str, tag: str) -> None:
        with explained():
            try:
                self._api.tag(digest, image, tag)
            except NotFound:
                raise NightlyError(f"{digest} is gone from the engine") from None

    def tags(self, image: str) -> list[str]:
        with explained():
            return [tag for found in self._api.images(image) for tag in _tags_of(image, found)]

    def labels(self, image: str, digest: str) -> dict[str, str]:
        return dict(self._inspect(digest).get("Config", {}).get("Labels") or {})

    def size(self, image: str, digest: str) -> int:
        return int(self._inspect(digest).get("Size", 0))

    def layers(self, image: str, digest: str) -> dict[str, int]:
        return {}

    def backup(self, image: str, digest: str) -> str:
        return ""

    def restore(self, image: str, backup: str) -> None:
        raise NightlyError("the engine cannot bring a deleted image back")

    def children(self, image: str, digest: str) -> list[str]:
        return []

    def check_push_access(self, image: str) -> None:
        """The engine takes any image."""

    def untag(self, image: str, tag: str) -> None:
        self.remove(f"{image}:{tag}")

    def delete(self, image: str, digest: str) -> None:
        # By name, so that the engine keeps an image that is also tagged in another repository.
        for tag in _tags_of(image, self._inspect(digest)):
            self.untag(image, tag)


def _tags_of(image: str, description: Mapping[str, Any]) -> list[str]:
    return [tag_of(name) for name in description.get("RepoTags") or [] if name.startswith(f"{image}:")]
