"""All that a project remembers, in its registry or else on this machine."""

import copy
import re
from datetime import datetime
from typing import Self

from nightly.records import kinds
from nightly.records.documents import Documents, FolderDocuments, RegistryDocuments
from nightly.records.kinds import in_scope
from nightly.records.records import Records
from nightly.registry.images import Images, RegistryImages
from nightly.support import clock
from nightly.support.errors import UsageError
from nightly.support.reference import TAG, Reference
from nightly.support.state import State
from nightly.support.text import fingerprint


def registry_address(text: str) -> str:
    """Turns an address as people write it into what a registry takes, such as lower case for a GitHub owner."""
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
    """A project's images, records and caches. A scope, such as a pull request's, writes only under its own name."""

    def __init__(
        self,
        name: str,
        home: str,
        images: Images,
        records: Documents,
        caches: Documents,
        scope: str,
        in_registry: bool,
    ) -> None:
        self.name, self.scope, self.in_registry = name, scope, in_registry
        self.project = f"{home}/{name}"  # tells projects apart on a builder
        self.images = images
        self.registry = images if isinstance(images, RegistryImages) else None
        self.records = Records(records, scope)
        self.cache_documents = caches

    @classmethod
    def of_registry(cls, name: str, address: str, scope: str = "") -> Self:
        """The store in a registry."""
        images = RegistryImages(address)
        records, caches = (RegistryDocuments(images.repository(f"{name}-{kind}")) for kind in ("records", "cache"))
        return cls(name, address, images, records, caches, scope, in_registry=True)

    @classmethod
    def of_machine(
        cls,
        name: str,
        images: Images,
        state: State,
        scope: str = "",
        address: str | None = None,
    ) -> Self:
        """The store in the engine and the state folder. `address` is the registry that --no-push passes over."""
        records, caches = (FolderDocuments(state.folder / f"{name}-{kind}") for kind in ("records", "cache"))
        return cls(name, address or state.owner, images, records, caches, scope, in_registry=False)

    def scoped(self, scope: str) -> Self:
        """The same store as another scope sees it. The real nights have the empty scope."""
        other = copy.copy(self)
        other.scope = scope
        other.records = self.records.scoped(scope)
        return other

    def registry_time(self) -> datetime | None:
        """The time by the registry's clock, if there is one that tells it."""
        return self.registry.repository(f"{self.name}-records").now() if self.registry else None

    def set_clock(self) -> None:
        """Goes by the registry's time from here on, if this machine's clock is far from it."""
        self.records.dates()  # which is needed in any case, and its answer tells the time
        if told := self.registry_time():
            clock.follow(told)

    @property
    def guards_dated_tags(self) -> bool:
        """Whether a dated tag names its image for good, as only a real night's in a registry does."""
        return self.in_registry and not self.scope

    def public_tag(self, tag: str) -> str:
        """A configured tag as this scope writes it."""
        scoped = f"{self.scope}-{tag}" if self.scope else tag
        return scoped if TAG.fullmatch(scoped) else f"{scoped[:119]}-{fingerprint(tag, 8)}"

    def public_reference(self, image: str, tag: str) -> str:
        """What `docker pull` takes for a configured tag."""
        return f"{self.images.name(image)}:{self.public_tag(tag)}"

    def own_tags(self, own_tag: str) -> list[str]:
        """The tags under which to look for a build. The first is where this scope writes it."""
        return [f"{own_tag}.{self.scope}", own_tag] if self.scope else [own_tag]

    def layer_caches(self, cache_name: str) -> list[str]:
        """The layer caches for BuildKit to read. The first is where this scope writes."""
        if not self.registry:
            return []
        tags = dict.fromkeys([in_scope(self.scope, kinds.LAYERS.name(cache_name)), kinds.LAYERS.name(cache_name)])
        return [f"{self.registry.name(f'{self.name}-cache')}:{tag}" for tag in tags]
