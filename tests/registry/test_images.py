import os
import tracemalloc

import pytest

from nightly.records.store import Store
from nightly.registry.images import copy_image
from nightly.registry.repository import Repository
from sandbox.fakes.faults import docker_config
from sandbox.host import programs
from sandbox.host.process import run
from tests.helpers.copying import push


@pytest.fixture
def store(lab):
    return Store.of_registry("nightly", lab.registry)


def test_an_index_is_copied_whole_and_never_held_in_memory(lab, store, far):
    parts = {"linux/amd64": push(store, content=os.urandom(40 << 20)), "linux/arm64": push(store, architecture="arm64")}
    digest = store.registry.merge("app", parts, "both")
    tracemalloc.start()
    copy_image(store.registry.repository("app"), Repository(f"{far}/{lab.name}/app"), digest)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20
    assert "PASS" in run(programs.find("crane"), "validate", "--fast", f"--remote={far}/{lab.name}/app@{digest}")
    copy = Repository(f"{far}/{lab.name}/app")
    assert len(copy.blob(copy.existing(parts["linux/amd64"]).fields["layers"][0]["digest"])) == 40 << 20


def test_within_a_registry_blobs_are_mounted(lab, store, proxy, monkeypatch):
    digest = push(store)
    proxy.auth = "token"
    config = docker_config(lab.folder / "docker", lab.env, {"auths": {proxy.address: {"auth": proxy.login}}})
    monkeypatch.setenv("DOCKER_CONFIG", config["DOCKER_CONFIG"])
    copy_image(Repository(f"{lab.registry}/app"), Repository(f"{lab.registry}/released"), digest)
    assert lab.digest("released", digest) == digest
    assert proxy.count("(GET|PUT) .*/blobs/") == 0 and proxy.count("/token.*scope=.*released.*scope=.*app")
