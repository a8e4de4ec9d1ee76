import pytest

from nightly.records.store import Store
from nightly.registry.repository import Repository
from nightly.support import retry
from nightly.support.errors import collecting_warnings
from sandbox.fakes.faults import FaultyRegistry
from tests.helpers.copying import mirror, push


@pytest.fixture
def store(lab):
    return Store.of_registry("nightly", lab.registry)


def digests(name):
    repository = Repository(name)
    return {tag: repository.digest(tag) for tag in repository.tags()}


def test_a_mirror_that_is_down_holds_up_neither_the_night_nor_another_mirror(lab, store, far, pauses):
    with FaultyRegistry(far) as proxy, collecting_warnings() as warnings:
        addresses = [f"{proxy.address}/{lab.name}", f"{far}/{lab.name}/healthy"]
        proxy.fail(".", 503)
        digest = push(store, "v-0102", "v")
        with retry.budget(300):
            mirror(store, addresses, "v-0102", "v")
    assert len(warnings) == 1 and f"the mirror {addresses[0]}/app is behind" in warnings[0]
    assert len(pauses) == retry.ATTEMPTS - 1
    assert digests(f"{addresses[1]}/app") == {"v-0102": digest, "v": digest}


def test_a_new_mirror_catches_up_on_what_passed_in_real_nights(lab, store, far):
    passed = lab.night()["images"][0]["digest"]
    lab.night("--scope", "pr-7")
    push(store, "by-hand", labels=())
    lab.config["mirrors"] = [f"{far}/{lab.name}"]
    lab.app["checks"] = {"works": {"run": "false"}}
    lab.up.commit({"version.txt": "2.0"})
    lab.night(code=1)
    assert digests(f"{far}/{lab.name}/app") == {"v-1-26010105": passed, "v-1": passed}


def test_a_mirror_ends_on_the_newer_image_if_the_tag_moves_during_the_copy(lab, store, far, caplog):
    push(store, "v")
    newer = []
    with FaultyRegistry(far) as proxy:

        def another_night():
            if proxy.seen[-1].endswith("/manifests/v") and not newer:
                newer.append(push(store, "v"))

        proxy.at_random = another_night
        mirror(store, [f"{proxy.address}/{lab.name}"], "v")
    assert digests(f"{far}/{lab.name}/app") == {"v": newer[0]}
    assert not caplog.records
