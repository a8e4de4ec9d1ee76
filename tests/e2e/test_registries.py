"""The real registry, behind a proxy that behaves as the hosted ones do."""

import json
import os

import pytest

from nightly.records.documents import RegistryDocuments
from nightly.registry import session
from nightly.registry.repository import OCI_MANIFEST, Manifest, Repository, digest_of
from nightly.support import stop
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.retry import ATTEMPTS
from sandbox.faults import docker_config
from tests.lab import statuses


@pytest.fixture
def configure(lab, monkeypatch):
    """Sets Docker's configuration, for the lab's commands and for this process."""
    original = dict(lab.env)

    def write(**settings):
        lab.env |= docker_config(lab.folder / "docker", original, settings)
        monkeypatch.setenv("DOCKER_CONFIG", lab.env["DOCKER_CONFIG"])

    monkeypatch.delenv("DOCKER_AUTH_CONFIG", raising=False)
    write()
    return write


@pytest.fixture
def helper(lab, monkeypatch):
    def install(script):
        lab.write("bin/docker-credential-lab", f"#!/bin/sh\n{script}\n")
        (lab.folder / "bin/docker-credential-lab").chmod(0o755)
        lab.env["PATH"] = f"{lab.folder / 'bin'}{os.pathsep}{lab.env['PATH']}"
        monkeypatch.setenv("PATH", lab.env["PATH"])

    return install


@pytest.fixture
def documents(lab, proxy, configure):
    return RegistryDocuments(Repository(f"{lab.registry}/documents"))


def test_nights_on_a_registry_with_every_habit_at_once(lab, proxy, configure, helper):
    proxy.auth, proxy.token_uses, proxy.missing, proxy.page, proxy.tells_digests = "token", 6, 401, 2, False
    proxy.immutable = r"^v-1-\d+$|^nightly-key-"
    helper(f"echo '{json.dumps({'Username': proxy.user, 'Secret': proxy.password})}'")
    configure(credHelpers={proxy.address: "lab"})
    lab.config["registry"] = lab.registry.upper()
    lab.config["build"]["provenance"] = True
    lab.app["checks"] = {"runs": {"run": "test -s /token"}}
    lab.add_child()

    first = lab.night()
    assert statuses(first) == {"v-1/app": "built", "v-1/child": "built"}
    assert first["warnings"] == []
    app = first["images"][0]
    assert app["tags"] == [f"{lab.registry}/app:v-1-26010105", f"{lab.registry}/app:v-1"]
    index = Repository(f"{lab.box.registry}/{lab.name}/app").existing(app["digest"])
    assert "unknown" in [child["platform"]["os"] for child in index.children]
    assert [digest for _, tag, digest in proxy.tagged if tag == app["own_tag"]] == [app["digest"]]  # one push
    assert app["size"] > 100_000  # of the image, not of its attestation

    assert set(statuses(lab.json("build", "--night", "26010105")).values()) == {"reused"}
    assert lab.digest("app", "v-1") == lab.digest("app", "v-1-26010105") == app["digest"]
    assert proxy.count("tags/list.*last=")


def test_basic_auth_and_a_refused_login(lab, proxy, configure, steps):
    proxy.auth, proxy.missing = "basic", 403
    configure(auths={proxy.address: {"username": proxy.user, "password": "not-the-password"}})
    refused = lab.run("build", code=3)
    assert f"docker login {proxy.address}" in refused.stderr
    assert "not-the-password" not in refused.stderr
    assert steps.ran == []

    configure(auths={proxy.address: {"auth": proxy.login}})
    assert statuses(lab.night()) == {"v-1/app": "built"}


def test_a_dated_tag_of_another_image_is_refused_before_building(lab, steps):
    lab.box.busybox(f"{lab.name}/app:v-1-26010105", marker="foreign")
    foreign = lab.digest("app", "v-1-26010105")
    date = lab.next_date()
    [image] = lab.json("build", "--date", date, code=1)["images"]
    assert "already names another image" in image["reason"]
    assert (steps.ran, lab.digest("app", "v-1-26010105"), lab.digest("app", "v-1")) == ([], foreign, None)

    [image] = lab.json("build", "--date", date, "--force")["images"]
    assert lab.digest("app", "v-1-26010105") == image["digest"] != foreign


def test_where_no_tag_can_change_dated_images_still_come_out(lab, proxy):
    proxy.immutable = "."
    del lab.app["moving-tags"]
    lab.night()
    lab.up.commit({"version.txt": "2.0\n"})
    second = lab.night()
    assert lab.digest("app", "v-1-26010205") == second["images"][0]["digest"]
    assert any("layer cache" in warning for warning in second["warnings"])
    assert lab.json("build", "--failed")["images"] == []  # so the record is whole


@pytest.mark.parametrize("kept", ["auths", "identity token", "credsStore", "DOCKER_AUTH_CONFIG"])
def test_credentials_come_from_wherever_docker_keeps_them(proxy, documents, configure, helper, monkeypatch, kept):
    proxy.auth, proxy.token_uses = "token", 1
    auths = {proxy.address: {"auth": proxy.login}}
    if kept == "auths":
        configure(auths=auths)
    elif kept == "DOCKER_AUTH_CONFIG":
        monkeypatch.setenv(kept, json.dumps({"auths": auths}))
    else:
        answer = {"Username": "<token>" if kept == "identity token" else proxy.user, "Secret": proxy.password}
        helper(f"test \"$(cat)\" = {proxy.address} && echo '{json.dumps(answer)}'")
        configure(credsStore="lab")
    documents.put("a", b"1")
    assert documents.get("a") == b"1"
    documents.delete("a")
    assert documents.get("a") is None


@pytest.mark.filterwarnings("ignore:docker-credential-lab not installed")
@pytest.mark.parametrize(
    ("script", "message"), [(None, "on PATH"), ("echo nonsense", "cannot read"), ("exec sleep 2", "no answer")]
)
def test_a_broken_credential_helper_is_named(proxy, configure, helper, monkeypatch, script, message):
    configure(credsStore="lab")
    if script:
        helper(script)
    if message == "no answer":
        monkeypatch.setattr(session, "HELPER_TIMEOUT", 0.2)
    with pytest.raises(NightlyError, match=message):
        session.find_login(proxy.address)


def test_a_refused_login_is_tried_once(proxy, documents, configure, pauses):
    proxy.auth = "token"
    with pytest.raises(LoginRefused, match="docker login"):  # the token of nobody grants nothing
        documents.repository.check_push_access()
    configure(auths={proxy.address: {"username": proxy.user, "password": "not-the-password"}})
    with pytest.raises(LoginRefused, match="refused the login"):
        documents.put("a", b"1")
    assert (proxy.count("/token"), pauses) == (2, [])


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_missing_repository_is_empty(proxy, documents, configure, status):
    proxy.auth, proxy.missing = "token", status
    configure(auths={proxy.address: {"auth": proxy.login}})
    assert (documents.names(), documents.get("a"), documents.repository.digest("a")) == ([], None, None)


def test_a_denial_in_a_repository_that_exists_is_not_absence(proxy, documents):
    documents.put("a", b"1")
    assert documents.names() == ["a"]
    proxy.fail(".", 403)
    for read in (documents.names, lambda: documents.get("a"), lambda: documents.repository.digest("a")):
        with pytest.raises(LoginRefused):
            read()


def test_pages_and_missing_digests(lab, proxy, documents):
    for name in "abcde":
        documents.put(name, b"1")
    proxy.page, proxy.tells_digests = 2, False
    assert documents.names() == list("abcde")
    assert documents.repository.digest("c") == lab.digest("documents", "c")
    proxy.fail("last=b", 404)
    with pytest.raises(NightlyError, match="breaks off"):
        documents.names()


@pytest.mark.parametrize("fault", [429, 500, 502, 503, 504, 520, "reset", "lost"])
def test_every_request_survives_a_passing_fault(proxy, documents, pauses, tmp_path, fault):
    proxy.immutable = "."  # so that repeating a write whose answer was lost is refused
    kinds = ("POST", "PUT .*blobs", "PUT .*manifests", "GET .*manifests", "GET .*blobs", "GET .*tags", "DELETE")
    rules = [proxy.fail(kind, fault, times=1) for kind in kinds]
    (tmp_path / "in").write_bytes(os.urandom(200_000))
    documents.put("a", b"1", tmp_path / "in")
    documents.download("a", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    assert documents.names() == ["a"]
    documents.delete("a")
    assert documents.get("a") is None
    assert not any(rule.times for rule in rules)


@pytest.mark.parametrize("status", [429, 403])
def test_retry_after_is_honoured_and_retries_end(proxy, documents, pauses, status):
    proxy.fail(".", status, retry_after="40")
    with pytest.raises(TransientError, match=str(status)):
        documents.names()
    assert len(proxy.seen) == ATTEMPTS
    assert all(40 < pause < 50 for pause in pauses)


def test_an_immutable_tag_is_explained(proxy, documents):
    proxy.immutable = "."
    documents.put("a", b"1")
    with pytest.raises(NightlyError, match="The tag is immutable"):
        documents.put("a", b"2")
    assert documents.get("a") == b"1"


def test_a_manifest_is_sent_again_while_its_blob_is_hidden(lab, monkeypatch):
    """The registry hides a blob for a moment when two clients upload it at once."""
    repository = Repository(f"{lab.registry}/documents")
    config = {"mediaType": "application/json", "digest": digest_of(b"{}"), "size": 2}
    monkeypatch.setattr(stop, "sleep", lambda _: repository.put_blob(b"{}", "application/json"))
    repository.put_manifest("late", Manifest.of(OCI_MANIFEST, config=config, layers=[config]))
    assert lab.tags("documents") == ["late"]
