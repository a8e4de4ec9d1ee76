"""Keeps private sources out of a layer cache that anyone can read. That cache holds every stage of a build."""

from collections.abc import Iterable

from nightly.config.lock import LockedSource
from nightly.config.model import Config
from nightly.plan.model import Build
from nightly.records.store import Store
from nightly.registry.session import Session
from nightly.support import web
from nightly.support.errors import LoginRefused, NightlyError, UsageError
from nightly.support.reference import Reference
from nightly.support.retry import retrying


def guard_private_sources(store: Store, config: Config, builds: Iterable[Build]) -> None:
    """Raises if a source needs credentials, the cache's repository is public, and `storage` is not set."""
    sources = {name: source for build in builds for name, source in build.sources.items()}
    if config.storage or not (sources and store.storage):
        return
    cache = store.storage.name(f"{store.name}-cache")
    if _is_public(Reference.parse(cache)):
        for name, source in sources.items():
            if _needs_credentials(source):
                raise UsageError(
                    f"the source {name} needs credentials, and its files would be in the layer cache {cache}, which "
                    "anyone can read; make that repository private, or set `storage` to a private namespace"
                )


def _is_public(repository: Reference) -> bool:
    """Whether anyone can read it, but not write it. A registry with no logins at all relies on its network."""
    stranger = Session(repository.host, anonymous=True)

    def is_allowed(method: str, path: str) -> bool:
        try:
            return stranger.call(method, repository.repository, path).status not in (401, 403)
        except LoginRefused:
            return False

    return is_allowed("GET", "tags/list") and not is_allowed("POST", "blobs/uploads/")


def _needs_credentials(source: LockedSource) -> bool:
    """Asks as a stranger would. A lock's URLs have no login in them."""
    url = source.git or source.url or ""
    if not url.startswith(("http://", "https://")):
        return not url.startswith("git://")  # which has no logins; ssh and this machine's folders are private
    if source.git:
        url = f"{url.rstrip('/')}/info/refs?service=git-upload-pack"
    try:
        # The function in place of a login keeps ~/.netrc out of it.
        return not retrying(lambda: web.send("GET", url, stream=True, auth=lambda request: request)).ok
    except NightlyError:
        return True  # only git's own settings reach it, as with a proxy or `insteadOf`


def guard_storage(store: Store) -> None:
    """Raises if `storage` is new and the records are still in the registry, where no rollback would be heeded."""
    if store.storage is store.registry or not (store.storage and store.registry) or store.records.names:
        return
    name = f"{store.name}-records"
    if store.registry.tags(name):
        raise UsageError(
            f"`storage` has no records, and {store.registry.name(name)} has. Copy them first, as with "
            f"`crane copy --all-tags {store.registry.name(name)} {store.storage.name(name)}`, and likewise the caches"
        )
