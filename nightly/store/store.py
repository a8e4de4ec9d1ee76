"""All that a project remembers, in its registry or else on this machine."""

import copy
import re
from typing import Self

from nightly.store.caches import Caches
from nightly.store.documents import Documents, FolderDocuments, RegistryDocuments
from nightly.store.images import EngineImages, Images, RegistryImages
from nightly.store.records import Records, in_scope
from nightly.store.state import State
from nightly.support.errors import UsageError
from nightly.support.reference import TAG, Reference
from nightly.support.text import fingerprint


def registry_address(text: str) -> str:
    """As people write it, to what a registry takes: GitHub owners have capitals, and repositories may not."""
    address = re.sub(r"^https?://", "", text.strip()).strip("/").lower()
    try:
        Reference.parse(f"{address}/image")
    except ValueError:
        shown = address.rpartition("@")[2]
        raise UsageError(
            f"{shown!r} is not a registry such as ghcr.io/acme/ml; credentials belong in `docker login`"
        ) from None
    return address


class Store:
    """A scope, such as a pull request's, writes only under its own name."""

    def __init__(self, name: str, registry: str | None, state: State, scope: str = "", push: bool = True) -> None:
        self.name = name
        self.project = f"{registry or state.owner}/{name}"  # tells projects apart on a builder
        self.registry = RegistryImages(registry) if registry and push else None
        self.images: Images = self.registry or EngineImages()

        def documents(kind: str) -> Documents:
            if self.registry:
                return RegistryDocuments(self.registry.repository(f"{name}-{kind}"))
            return FolderDocuments(state.folder / f"{name}-{kind}")

        self.scope = scope
        self.records = Records(documents("records"), scope)
        self.caches = Caches(documents("cache"), scope)

    def scoped(self, scope: str) -> Self:
        other = copy.copy(self)
        other.scope = scope
        other.records = Records(self.records.documents, scope)
        other.caches = Caches(self.caches.documents, scope)
        return other

    def public_tag(self, tag: str) -> str:
        scoped = f"{self.scope}-{tag}" if self.scope else tag
        return scoped if TAG.fullmatch(scoped) else f"{scoped[:119]}-{fingerprint(tag, 8)}"

    def own_tags(self, own_tag: str) -> list[str]:
        """Where to look for a build. The first is where this scope writes it."""
        return [f"{own_tag}.{self.scope}", own_tag] if self.scope else [own_tag]

    def layer_caches(self, line: str) -> list[str]:
        """References for BuildKit to read. The first is where this scope writes."""
        if not self.registry:
            return []
        tags = dict.fromkeys([in_scope(self.scope, f"layers-{line}"), f"layers-{line}"])
        return [f"{self.registry.name(f'{self.name}-cache')}:{tag}" for tag in tags]
