"""Where images are published: a registry, or the local engine."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from nightly.store.registry import DOCKER_LIST, DOCKER_MANIFEST, OCI_INDEX, Descriptor, Manifest, Repository
from nightly.support import process
from nightly.support.errors import NightlyError


class Images(Protocol):
    def name(self, image: str) -> str: ...

    def digest(self, image: str, tag: str) -> str | None:
        """What a tag names now. Given a digest for a tag, says whether it still exists."""

    def reference(self, image: str, digest: str) -> str:
        """What `docker run` takes for exactly this image."""

    def tag(self, image: str, digest: str, tag: str) -> None: ...

    def tags(self, image: str) -> list[str]: ...

    def size(self, image: str, digest: str) -> int: ...

    def children(self, image: str, digest: str) -> list[str]: ...

    def untag(self, image: str, tag: str) -> None: ...

    def delete(self, image: str, digest: str) -> None: ...


class RegistryImages:
    def __init__(self, registry: str) -> None:
        self.registry = registry
        self._repositories: dict[str, Repository] = {}

    def repository(self, image: str) -> Repository:
        if image not in self._repositories:
            self._repositories[image] = Repository(self.name(image))
        return self._repositories[image]

    def name(self, image: str) -> str:
        return f"{self.registry}/{image}"

    def digest(self, image: str, tag: str) -> str | None:
        return self.repository(image).digest(tag)

    def reference(self, image: str, digest: str) -> str:
        return f"{self.name(image)}@{digest}"

    def tag(self, image: str, digest: str, tag: str) -> None:
        self.repository(image).put_manifest(tag, self.repository(image).existing(digest))

    def tags(self, image: str) -> list[str]:
        return self.repository(image).tags()

    def _first_platform(self, image: str, digest: str) -> Manifest:
        manifest = self.repository(image).existing(digest)
        runnable = [child for child in manifest.children if child.get("platform", {}).get("os") != "unknown"]
        return self._first_platform(image, runnable[0]["digest"]) if runnable else manifest

    def labels(self, image: str, digest: str) -> dict[str, str]:
        config = self._first_platform(image, digest).fields.get("config")
        try:
            return dict(json.loads(self.repository(image).blob(config["digest"]))["config"]["Labels"]) if config else {}
        except (ValueError, KeyError, TypeError):
            return {}

    def size(self, image: str, digest: str) -> int:
        return sum(layer["size"] for layer in self._first_platform(image, digest).fields.get("layers", []))

    def children(self, image: str, digest: str) -> list[str]:
        manifest = self.repository(image).manifest(digest)
        return [child["digest"] for child in manifest.children] if manifest else []

    def merge(self, image: str, digests: Mapping[str, str], tag: str) -> str:
        """Joins one image for each platform, with its attestations, into an index."""
        children: list[Descriptor] = []
        for platform, digest in digests.items():
            part = self.repository(image).existing(digest)
            described = dict(zip(("os", "architecture", "variant"), platform.split("/"), strict=False))
            alone = {"mediaType": part.media_type, "digest": digest, "size": len(part.body), "platform": described}
            children += part.children or [alone]
        all_docker = all(child["mediaType"] == DOCKER_MANIFEST for child in children)
        index = Manifest.of(DOCKER_LIST if all_docker else OCI_INDEX, manifests=children)
        self.repository(image).put_manifest(tag, index)
        return index.digest

    def untag(self, image: str, tag: str) -> None:
        self.repository(image).untag(tag)

    def delete(self, image: str, digest: str) -> None:
        self.repository(image).delete(digest)


class EngineImages:
    """Here an image's id serves as its digest."""

    def _docker(self, *arguments: str) -> str | None:
        code, output = process.capture(["docker", *arguments])
        if code and "no such image" not in output.lower():
            raise NightlyError(f"with no registry, images live in the Docker engine, which says: {output}")
        return None if code else output

    def _inspect(self, reference: str, field: str) -> Any:
        output = self._docker("image", "inspect", "--format", f"{{{{json .{field}}}}}", reference)
        return json.loads(output.splitlines()[-1]) if output else None

    def name(self, image: str) -> str:
        return image

    def digest(self, image: str, tag: str) -> str | None:
        return self.id_of(tag if ":" in tag else f"{image}:{tag}")

    def id_of(self, reference: str) -> str | None:
        found: str | None = self._inspect(reference, "Id")
        return found

    def reference(self, image: str, digest: str) -> str:
        return digest

    def tag(self, image: str, digest: str, tag: str) -> None:
        if self._docker("tag", digest, f"{image}:{tag}") is None:
            raise NightlyError(f"{digest} is gone from the engine")

    def tags(self, image: str) -> list[str]:
        listed = self._docker("image", "ls", "--format", "{{.Tag}}", image) or ""
        return [tag for tag in listed.split() if tag != "<none>"]

    def size(self, image: str, digest: str) -> int:
        return int(self._inspect(digest, "Size") or 0)

    def children(self, image: str, digest: str) -> list[str]:
        return []

    def untag(self, image: str, tag: str) -> None:
        self._docker("image", "rm", f"{image}:{tag}")

    def delete(self, image: str, digest: str) -> None:
        # By name, so that the engine keeps an image that is also tagged in another repository.
        for name in self._inspect(digest, "RepoTags") or []:
            if name.startswith(f"{image}:"):
                self._docker("image", "rm", name)
