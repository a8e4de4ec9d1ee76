"""All that a project remembers, in its registry or else on this machine."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from nightly.config.model import Config
from nightly.records import kinds
from nightly.records.documents import Documents, FolderDocuments, RegistryDocuments
from nightly.records.kinds import in_scope
from nightly.records.record import JobId
from nightly.records.records import Records
from nightly.registry.images import Images, RegistryImages
from nightly.support import clock
from nightly.support.errors import UsageError, only_warning
from nightly.support.reference import TAG, Reference
from nightly.support.state import State
from nightly.support.stop import Once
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
        *,
        in_registry: bool,
        storage: RegistryImages | None = None,
    ) -> None:
        self.name, self.scope, self.in_registry = name, scope, in_registry
        self.project = f"{home}/{name}"  # tells projects apart on a builder
        self.images = images
        self.registry = images if isinstance(images, RegistryImages) else None
        self.storage = storage  # the namespace of the records and caches
        self.records = Records(records, scope)
        self.cache_documents = caches
        self.is_scratch = False  # --registry names another registry than the configuration does
        self._elsewhere: Once[Images] = Once()

    @classmethod
    def of_registry(
        cls,
        name: str,
        address: str,
        scope: str = "",
        storage_address: str | None = None,
        repositories: Mapping[str, str] | None = None,
    ) -> Self:
        """The store in a registry. Its records and caches may have a namespace of their own."""
        images = RegistryImages(address, repositories)
        storage = RegistryImages(storage_address) if storage_address else images
        records, caches = (RegistryDocuments(storage.repository(f"{name}-{kind}")) for kind in ("records", "cache"))
        return cls(name, address, images, records, caches, scope, in_registry=True, storage=storage)

    @classmethod
    def of_machine(cls, name: str, images: Images, state: State, scope: str = "", address: str | None = None) -> Self:
        """The store in the engine and the state folder. `address` is the registry that --no-push passes over."""
        records, caches = (FolderDocuments(state.folder / f"{name}-{kind}") for kind in ("records", "cache"))
        return cls(name, address or state.owner, images, records, caches, scope, in_registry=False)

    def scoped(self, scope: str) -> Self:
        """The same store as another scope sees it. The real nights have the empty scope."""
        other = copy.copy(self)
        other.scope = scope
        other.records = self.records.scoped(scope)
        return other

    def elsewhere(self, address: str) -> Images:
        """The project's images in another registry: a mirror, or one that is promoted to."""
        repositories = self.registry.paths if self.registry else None
        return self._elsewhere(address, lambda: RegistryImages(registry_address(address), repositories))

    def mirrors(self, config: Config) -> Sequence[str]:
        """The addresses of the mirrors that follow this store's tags."""
        return config.mirrors if self.guards_dated_tags and not self.is_scratch else ()

    def registry_time(self) -> datetime | None:
        """The time by the registry's clock, if there is one that tells it."""
        return self.storage.repository(f"{self.name}-records").now() if self.storage else None

    def set_clock(self) -> None:
        """Goes by the registry's time from here on, if this machine's clock is far from it."""
        self.records.dates()  # which is needed in any case, and its answer tells the time
        if told := self.registry_time():
            clock.follow(told)

    @property
    def guards_dated_tags(self) -> bool:
        """Whether a dated tag names its image for good, as only a real night's in a registry does."""
        return self.in_registry and not self.scope

    @property
    def is_unreviewed(self) -> bool:
        """Whether it builds what nobody may have reviewed. A bisection builds only commits that a night could take."""
        return self.scope not in ("", kinds.BISECT_SCOPE)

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

    def layer_caches(self, cache_name: str, cache_bust: str = "") -> list[str]:
        """The layer caches for BuildKit to read. The first is where this scope writes.

        Each generation has one of its own, so that the layers from before it are there for a rollback.
        """
        if not self.storage:
            return []
        image, _, cell = cache_name.rpartition(".")
        names = [kinds.LAYERS.name(f"{image}__{cache_bust}.{cell}")] if cache_bust else []
        names.append(kinds.LAYERS.name(cache_name))
        tags = dict.fromkeys([in_scope(self.scope, names[0]), *names])
        return [f"{self.storage.name(f'{self.name}-cache')}:{tag}" for tag in tags]


@dataclass(frozen=True)
class Logs:
    """The logs of one run."""

    store: Store
    state: State
    date: str
    run_id: str

    def path(self, job_id: JobId, name: str) -> Path:
        """A new path among the night's logs. The run's id is in it, so a second try overwrites nothing."""
        folder = self.state.logs / in_scope(self.store.scope, self.date) / job_id.cell
        with only_warning("make a folder for logs"):
            folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{job_id.image.replace('/', '_')}.{self.run_id}.{name}"

    def upload(self, log: Path) -> str | None:
        """Copies a log to the registry, for machines that did not run the night, and gives its name there."""
        if self.store.in_registry:
            with only_warning("store a log"):
                return self.store.records.save_log(f"{self.date}-{fingerprint(str(log), 16)}", log)
        return None
