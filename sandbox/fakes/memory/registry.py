"""A registry in memory, behind the interfaces that the store uses."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from nightly.records.store import Store
from nightly.registry.images import Images
from nightly.support.errors import NightlyError

ADDRESS = "registry.invalid/ml"
# Called with a request's method, repository and tag before it takes effect. It may wait or raise.
Network = Callable[[str, str, str], None]


def _in_pages(network: Network, repository: str, tags: list[str]) -> Iterator[str]:
    """As from a real registry, each thousand takes a request, and the reader gets strings of its own."""
    for start in range(0, len(tags), 1000):
        if start:
            network("PAGE", repository, "")
        yield from "\n".join(tags[start : start + 1000]).split("\n")


@dataclass
class MemoryRegistry:
    """What a registry holds. As on a real one, deleting a digest takes all its tags along."""

    labels: dict[str, dict[str, dict[str, str]]] = field(default_factory=lambda: defaultdict(dict))  # by digest
    tags: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    documents: dict[str, dict[str, bytes]] = field(default_factory=lambda: defaultdict(dict))
    on_tag: Callable[[str, str, str], None] = lambda image, tag, digest: None  # just before it is written
    now: Callable[[], datetime | None] = lambda: None
    address: str = ADDRESS
    signed: set[str] = field(default_factory=set)  # digests
    others: dict[str, "MemoryRegistry"] = field(default_factory=dict)

    def other(self, address: str) -> "MemoryRegistry":
        """A mirror, or a registry to promote to."""
        return self.others.setdefault(address, MemoryRegistry(address=address))

    def store(self, network: Network = lambda *_: None, scope: str = "") -> Store:
        """The store as one process sees it."""
        records, caches = (MemoryDocuments(self, f"nightly-{kind}", network) for kind in ("records", "cache"))
        return _Store("nightly", ADDRESS, MemoryImages(self, network), records, caches, scope, in_registry=True)


class _Store(Store):
    def registry_time(self) -> datetime | None:
        assert isinstance(self.images, MemoryImages)
        return self.images.registry.now()

    def elsewhere(self, address: str) -> "MemoryImages":
        """Its requests name their repositories as ADDRESS/IMAGE."""
        images = self.images
        assert isinstance(images, MemoryImages)
        return MemoryImages(
            images.registry.other(address), lambda method, image, tag: images.network(method, f"{address}/{image}", tag)
        )


class MemorySigner:
    """Stands in for `publish.signing.Signer`."""

    def __init__(self, key: str | None) -> None: ...

    def check(self) -> None:
        """There is no key to try."""

    def sign(self, images: "MemoryImages", image: str, digest: str) -> None:
        if digest not in images.registry.signed:
            images.network("PUT", image, "signature")
            images.registry.signed.add(digest)


@dataclass
class MemoryImages:
    """`registry.images.Images` on a registry in memory."""

    registry: MemoryRegistry
    network: Network

    def push(self, image: str, digest: str, labels: dict[str, str], tag: str) -> None:
        """Uploads a new image, as a builder does."""
        self.network("PUT", image, tag)
        self.registry.on_tag(image, tag, digest)
        self.registry.labels[image][digest] = labels
        self.registry.tags[image][tag] = digest

    def name(self, image: str) -> str:
        return f"{self.registry.address}/{image}"

    def digest(self, image: str, tag: str) -> str | None:
        self.network("HEAD", image, tag)
        return tag if tag in self.registry.labels[image] else self.registry.tags[image].get(tag)

    def reference(self, image: str, digest: str) -> str:
        return f"{self.name(image)}@{digest}"

    def tag(self, image: str, digest: str, tag: str) -> None:
        labels = self.labels(image, digest)
        self.push(image, digest, labels, tag)  # a client writes the whole manifest again

    def tags(self, image: str) -> Iterator[str]:
        self.network("LIST", image, "")
        return _in_pages(self.network, image, sorted(self.registry.tags[image]))

    def labels(self, image: str, digest: str) -> dict[str, str]:
        self.network("GET", image, digest)
        if digest not in self.registry.labels[image]:
            raise NightlyError(f"{self.reference(image, digest)} is gone from the registry")
        return self.registry.labels[image][digest]

    def size(self, image: str, digest: str) -> int:
        return len(json.dumps(self.labels(image, digest)))

    def layers(self, image: str, digest: str) -> dict[str, int]:
        return {"base": 1000, digest: 1}

    def backup(self, image: str, digest: str) -> str:
        self.network("GET", image, digest)
        return json.dumps([digest, labels]) if (labels := self.registry.labels[image].get(digest)) else ""

    def restore(self, image: str, backup: str) -> None:
        digest, labels = json.loads(backup)
        self.network("PUT", image, digest)
        self.registry.labels[image][digest] = labels

    def children(self, image: str, digest: str) -> list[str]:
        return []

    def check_push_access(self, image: str) -> None:
        self.network("POST", image, "")

    def copy_from(self, source: Images, image: str, digest: str) -> None:
        assert isinstance(source, MemoryImages)
        labels = source.labels(image, digest)
        self.network("PUT", image, digest)
        self.registry.labels[image][digest] = labels
        self.registry.signed |= source.registry.signed & {digest}

    def untag(self, image: str, tag: str) -> None:
        self.network("DELETE", image, tag)
        self.registry.tags[image].pop(tag, None)

    def delete(self, image: str, digest: str) -> None:
        self.network("DELETE", image, digest)
        self.registry.labels[image].pop(digest, None)
        self.registry.tags[image] = {tag: named for tag, named in self.registry.tags[image].items() if named != digest}


@dataclass
class MemoryDocuments:
    """`records.documents.Documents` on a registry in memory. It keeps no attachments."""

    registry: MemoryRegistry
    repository: str
    network: Network

    def names(self) -> Iterator[str]:
        self.network("LIST", self.repository, "")
        return _in_pages(self.network, self.repository, sorted(self.registry.documents.get(self.repository, ())))

    def get(self, name: str) -> bytes | None:
        self.network("GET", self.repository, name)
        return self.registry.documents.get(self.repository, {}).get(name)

    def put(self, name: str, document: bytes, attachment: Path | None = None) -> None:
        self.network("PUT", self.repository, name)
        self.registry.documents[self.repository][name] = document

    def download(self, name: str, path: Path) -> None:
        raise NightlyError(f"{self.repository}:{name} has no attachment")

    def delete(self, name: str) -> None:
        self.network("DELETE", self.repository, name)
        self.registry.documents[self.repository].pop(name, None)
