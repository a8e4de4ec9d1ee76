"""Which stored caches a prune may delete."""

import pytest
import yaml

from nightly.cache.catalog import Catalog, CellUse
from nightly.cache.prune import CachePruner
from nightly.cache.stored import CacheSpec, CacheTag, StoredCaches
from nightly.cache.sync import index_folder
from nightly.config.load import load
from nightly.plan.model import cell_key
from nightly.records.record import JobId
from nightly.records.store import Store
from nightly.support.clock import now
from nightly.support.state import State
from nightly.support.text import slug

PLATFORM = "linux/amd64"


@pytest.fixture
def store(tmp_path):
    return Store.of_machine("nightly", None, State(tmp_path / "state"))


@pytest.fixture
def stale(tmp_path, store):
    def listed(cudas, recorded, key=None, over=()):
        (tmp_path / "Dockerfile").write_text("FROM scratch\nRUN --mount=type=cache,id=ccache,target=/c true\n")
        config = {
            "variants": {"v": {"matrix": {"cuda": cudas}}},
            "images": {"app": {"context": ".", "caches": ["ccache"]}},
            "caches": {"ccache": {"key": key} if key else {}},
        }
        (tmp_path / "nightly.yml").write_text(yaml.safe_dump(config))
        jobs = {JobId(cell, "app") for cell in recorded}
        pruner = CachePruner(load([tmp_path / "nightly.yml"]), store, jobs, jobs, over.__contains__)
        return {cache.name for cache in pruner.stale(State(tmp_path / "state"))}

    return listed


def built(store, cell, image="app", key=None, scope="", archives=()):
    """Stores what a build of the cell leaves, and gives the names of its catalog and its layer cache."""
    catalog = CacheTag(scope, "catalog", CacheSpec("ccache", image, PLATFORM, key or cell, 0).name, "1").name
    cells = {cell: CellUse(seen=now())}
    StoredCaches(store.cache_documents, "").blobs.write(
        catalog, Catalog(cache_id="ccache", image=image, cells=cells, archives=archives)
    )
    layers = f"{scope}{'___' if scope else ''}layers-{slug(image, PLATFORM)}.{cell_key(cell)}"
    store.cache_documents.put(layers, b"{}")
    return {catalog, layers}


def test_the_caches_of_renamed_cells_stay_until_the_new_ones_have_been_built(store, stale):
    old = built(store, "v-12")
    assert stale([13], ["v-12"]) == set()
    built(store, "v-13")
    assert stale([13, 14], ["v-12", "v-13"]) == set()
    assert stale([13], ["v-12", "v-13"]) == old


def test_a_cells_own_cache_stays_until_the_shared_one_exists(store, stale):
    own = built(store, "v-12")
    assert stale([12], ["v-12"], key="all") == set()
    built(store, "v-12", key="all")
    assert stale([12], ["v-12"], key="all") == {name for name in own if name.startswith("catalog-")}


def test_this_machines_copies_of_indexes_go_with_their_cache(store, stale, tmp_path):
    folders = {}
    for cell in ("v-11", "v-12", "v-13"):
        folders[cell] = index_folder(State(tmp_path / "state"), "", CacheSpec("ccache", "app", PLATFORM, cell, 0).name)
        folders[cell].mkdir(parents=True)
    old = built(store, "v-12")
    built(store, "v-13")
    assert stale([13], ["v-12", "v-13"]) == {*old, str(folders["v-11"]), str(folders["v-12"])}


def test_of_keys_that_depend_on_the_night_the_last_stays(store, stale):
    older = built(store, "v-12", key="26010105")
    built(store, "v-12", key="26010205")
    assert stale([12], ["v-12"], key="${{ date }}") == {name for name in older if name.startswith("catalog-")}


def test_another_projects_caches_stay_even_in_a_scope_that_is_over_here(store, stale):
    built(store, "v-12")
    ours = built(store, "v-12", scope="pr-1")
    for scope in ("", "pr-1"):
        built(store, "v-12", image="theirs", scope=scope)
        built(store, "their-cell", scope=scope)
    assert stale([12], ["v-12"], over=["pr-1"]) == ours


def test_an_archive_of_format_1_goes_once_it_is_replaced_or_taken_over(store, stale):
    names = [f"files-{slug('ccache', 'app', PLATFORM)}.{cell_key('v-12')}.{stamp}" for stamp in (9, 10)]
    names += [f"files-{slug('kernels', 'v-12', 'app')}.{key * 16}.{stamp}" for key, stamp in (("b", 1), ("a", 2))]
    for name in names:
        store.cache_documents.put(name, b"{}")
    assert stale([12], ["v-12"]) == {names[0], names[2]}
    built(store, "v-12", archives=[names[1]])
    assert stale([12], ["v-12"]) == set(names[:3])
