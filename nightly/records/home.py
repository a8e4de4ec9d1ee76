"""Keeps one history to one registry. Records that met another registry would have a prune delete the real images."""

import contextlib

from nightly.config.model import DEFAULT_NAME
from nightly.records import kinds
from nightly.records.documents import RegistryDocuments
from nightly.records.kinds import Home
from nightly.records.records import Records
from nightly.records.store import Store
from nightly.support import retry
from nightly.support.errors import LoginRefused, NightlyError, UsageError, only_warning

_OF_REGISTRY, _OF_RECORDS = "registry", "records"
_OF_PROJECT = "project."  # and its name


def require_own_records(store: Store, *, to_write: bool) -> None:
    """Raises unless the registry and the records belong together. With `to_write`, each then names the other."""
    if not (store.registry and store.storage):
        return
    name, present = f"{store.name}-records", Home(registry=store.registry.registry, storage=store.storage.registry)
    records = beside_images = store.records.scoped("")
    if present.registry != present.storage:
        beside_images = Records(RegistryDocuments(store.registry.repository(name)), "")
    elif not records.named(kinds.HOME):
        return  # the records have always been beside the images
    pointer, home = _read(beside_images, _OF_REGISTRY), _read(records, _OF_RECORDS)
    if present != pointer and pointer != home:  # copied records still have the pair that the registry has
        _refuse(present, pointer, home, name)
    elif not pointer and not records.names.nights and beside_images.dates():
        _refuse(present, Home(registry=present.registry, storage=present.registry), None, name)
    if to_write and (pointer, home) != (present, present):
        with only_warning(f"note in {present.registry}/{name} where the records are"):
            beside_images.write(kinds.HOME, _OF_REGISTRY, present)
        with only_warning("note in the records which registry they are of"):
            records.write(kinds.HOME, _OF_RECORDS, present)


def leave_signpost(store: Store) -> None:
    """Notes a project's name where somebody without its configuration will look. A registry may well refuse that."""
    if store.name == DEFAULT_NAME or not (store.registry and store.storage):
        return
    present = Home(registry=store.registry.registry, storage=store.storage.registry)
    signposts = Store.of_registry(DEFAULT_NAME, present.registry).records
    with contextlib.suppress(NightlyError), retry.single_try():
        if _read(signposts, _OF_PROJECT + store.name) != present:
            signposts.write(kinds.HOME, _OF_PROJECT + store.name, present)


def find_store(address: str, scope: str) -> Store:
    """The store of a registry's project, for a command that has no configuration."""
    store = Store.of_registry(DEFAULT_NAME, address, scope)
    records = store.records.scoped("")
    if records.dates() or not records.named(kinds.HOME):
        return store
    if home := records.read(kinds.HOME, _OF_REGISTRY):
        return Store.of_registry(DEFAULT_NAME, address, scope, home.storage)
    signposts = records.read_all(kinds.HOME, records.named(kinds.HOME, _OF_PROJECT))
    homes = {name.partition(_OF_PROJECT)[2]: home for name, home in signposts.items()}
    if len(homes) > 1:
        raise UsageError(f"{address} has the projects {', '.join(homes)}; run the command in the folder of one")
    return next((Store.of_registry(name, address, scope, home.storage) for name, home in homes.items()), store)


def _read(records: Records, which: str) -> Home | None:
    try:
        return records.read(kinds.HOME, which)
    except LoginRefused:  # as some registries answer for a repository that is not there
        return None


def _refuse(present: Home, pointer: Home | None, home: Home | None, name: str) -> None:
    if pointer:
        old, new = f"{pointer.storage}/{name}", f"{present.storage}/{name}"
        raise UsageError(
            f"the records of {present.registry} are in {old}, and not in {new}. Copy them first, as with "
            f"`crane copy --all-tags {old} {new}`, and likewise the caches; or set `storage` to {pointer.storage}"
        )
    if home and home.registry != present.registry:
        raise UsageError(
            f"the records in {present.storage}/{name} are those of {home.registry}, and not of {present.registry}. "
            f"Give this registry a `storage` of its own; or, to move, copy the images and {home.registry}/{name} to it"
        )
