import pytest

from nightly.publish.signing import Signer
from nightly.records.store import Store
from nightly.registry.images import RegistryImages, copy_image, delete_signatures, signatures_of
from nightly.registry.repository import Repository
from nightly.support.errors import NightlyError
from sandbox.fakes.faults import FaultyRegistry
from sandbox.services.cosign import Cosign
from tests.helpers.copying import mirror, push


@pytest.fixture
def store(lab):
    return Store.of_registry("nightly", lab.registry)


@pytest.fixture
def cosign(lab, monkeypatch):
    made = Cosign(lab.folder / "cosign", lab.env)
    for name in ("PATH", "COSIGN_KEY", "COSIGN_PASSWORD"):
        monkeypatch.setenv(name, made.env[name])
    return made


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
