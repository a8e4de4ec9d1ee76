"""Copies, mirrors and signatures, between real registries and with the real cosign."""

import json
import os
import tracemalloc

import pytest

from nightly.config.model import Config
from nightly.plan.model import BUILD_LABEL
from nightly.publish.reconcile import Reconciler
from nightly.publish.signing import Signer
from nightly.records.history import Tag
from nightly.records.store import Store
from nightly.registry.images import RegistryImages, copy_image, delete_signatures, signatures_of
from nightly.registry.repository import OCI_CONFIG, OCI_MANIFEST, Manifest, Repository
from nightly.support import retry
from nightly.support.errors import NightlyError, collecting_warnings
from sandbox import programs, registry
from sandbox.cosign import Cosign
from sandbox.faults import FaultyRegistry, docker_config
from sandbox.process import run

LAYER = "application/vnd.oci.image.layer.v1.tar"


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    """A second registry, of another make."""
    with registry.crane(tmp_path_factory.mktemp("crane")) as address:
        yield address


@pytest.fixture
def store(lab):
    return Store.of_registry("nightly", lab.registry)


@pytest.fixture
def cosign(lab, monkeypatch):
    made = Cosign(lab.folder / "cosign", lab.env)
    for name in ("PATH", "COSIGN_KEY", "COSIGN_PASSWORD"):
        monkeypatch.setenv(name, made.env[name])
    return made


def push(store, *tags, content=None, labels=(BUILD_LABEL,), architecture="amd64"):
    """Pushes a new image `app`, and gives its digest."""
    app = store.registry.repository("app")
    layer = app.put_blob(content or os.urandom(100), LAYER)
    config = {
        "os": "linux",
        "architecture": architecture,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "config": {"Labels": dict.fromkeys(labels, "")},
    }
    manifest = Manifest.of(OCI_MANIFEST, config=app.put_blob(json.dumps(config).encode(), OCI_CONFIG), layers=[layer])
    for tag in tags or [manifest.digest]:
        app.put_manifest(tag, manifest)
    return manifest.digest


def mirror(store, addresses, *tags, **settings):
    Reconciler(store, Config(mirrors=addresses, **settings)).mirrors.follow([Tag("app", tag) for tag in tags])


def digests(name):
    repository = Repository(name)
    return {tag: repository.digest(tag) for tag in repository.tags()}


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


@pytest.mark.parametrize("bundle", ["true", "false"], ids=["cosign 3", "cosign 2"])
def test_a_signature_is_made_once_travels_and_is_deleted(lab, store, far, cosign, monkeypatch, caplog, bundle):
    monkeypatch.setenv("COSIGN_NEW_BUNDLE_FORMAT", bundle)
    app, digest = store.registry.repository("app"), push(store, "v")
    for _ in range(2):
        Signer("env://COSIGN_KEY").sign(store.images, "app", digest)
    mirror(store, [f"{far}/{lab.name}"], "v", sign={"key": "env://COSIGN_KEY"})
    assert cosign.signatures(f"{app.name}:v") == cosign.signatures(f"{far}/{lab.name}/app:v") == 1

    # A new key signs again. The mirror gains that signature, and keeps one that was made only there.
    rotated, local = Cosign(lab.folder / "rotated", lab.env), Cosign(lab.folder / "local", lab.env)
    Signer(str(lab.folder / "rotated/cosign.key")).sign(store.images, "app", digest)
    Signer(str(lab.folder / "local/cosign.key")).sign(RegistryImages(f"{far}/{lab.name}"), "app", digest)
    mirror(store, [f"{far}/{lab.name}"], "v", sign={"key": "env://COSIGN_KEY"})
    assert [key.signatures(f"{far}/{lab.name}/app:v") for key in (cosign, rotated, local)] == [1, 1, 1]
    assert not caplog.records

    attached = signatures_of(app, digest)
    doomed = [manifest.digest for manifest in (attached.referrer_index, *attached.tagged.values()) if manifest]
    doomed += [referrer["digest"] for referrer in attached.referrers]
    delete_signatures(store.images, "app", digest)
    assert lab.tags("app") == ["v"] and len(doomed) == (3 if bundle == "true" else 1)
    assert not any(lab.digest("app", signature) for signature in doomed)


def test_signatures_travel_from_a_registry_that_lists_referrers_itself(lab, store, far, cosign):
    app, digest = store.registry.repository("app"), push(store, "v")
    Signer("env://COSIGN_KEY").sign(store.images, "app", digest)
    index = app.existing(digest.replace(":", "-"))
    app.delete(index.digest)
    with FaultyRegistry(lab.box.registry) as proxy:
        proxy.referrers = {digest: index.body}
        copy_image(Repository(f"{proxy.address}/{lab.name}/app"), Repository(f"{far}/{lab.name}/app"), digest)
    assert cosign.signatures(f"{far}/{lab.name}/app@{digest}") == 1


@pytest.mark.parametrize(
    ("key", "variables", "message"),
    [
        ("env://COSIGN_KEY", {"PATH": "/nonexistent"}, "not on PATH"),
        ("env://NO_SUCH_KEY", {}, "NO_SUCH_KEY not found"),
        ("no-such-file.key", {}, "no such file"),
        ("env://COSIGN_KEY", {"COSIGN_PASSWORD": "a-wrong-one"}, "decryption failed.*COSIGN_PASSWORD"),
        (None, {}, "id-token: write"),
    ],
)
def test_what_keeps_cosign_from_signing_is_named(cosign, monkeypatch, key, variables, message):
    monkeypatch.delenv("ACTIONS_ID_TOKEN_REQUEST_URL", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(NightlyError, match=message):
        Signer(key).check()
