"""Whole nights under the rules of hosted registries, as the sandbox imitates them."""

import base64
import contextlib
import json
import os
import threading
import time

import pytest

from nightly.cache.blobs import RegistryBlobs
from nightly.cache.catalog import Catalog, Layer
from nightly.config.lock import Lock
from nightly.records.documents import RegistryDocuments
from nightly.records.record import Record, Result
from nightly.records.records import Records
from nightly.registry import session
from nightly.registry.repository import OCI_MANIFEST, Manifest, Repository
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import LoginRefused, NightlyError
from sandbox.fakes import hosted
from sandbox.fakes.faults import docker_config
from tests.helpers.cached import add_cache, night_without_the_mount
from tests.helpers.lab import statuses, wait_until


@pytest.fixture
def service(lab, monkeypatch):
    """Puts the lab behind a hosted registry, logged in through a credential helper that always has the newest login."""
    with contextlib.ExitStack() as stack:

        def start(kind):
            proxy = stack.enter_context(kind(lab.box.registry))
            lab.config["registry"] = lab.registry = f"{proxy.address}/{lab.name}"
            proxy.projects = {lab.name}
            proxy.repositories = {f"{lab.name}/{name}" for name in ("app", "nightly-records", "nightly-cache")}
            log_in(lab, proxy)
            lab.write("bin/docker-credential-lab", f"#!/bin/sh\ncat {lab.folder}/login.json\n")
            (lab.folder / "bin/docker-credential-lab").chmod(0o755)
            lab.env["PATH"] = f"{lab.folder / 'bin'}{os.pathsep}{lab.env['PATH']}"
            lab.env |= docker_config(lab.folder / "docker", lab.env, {"credHelpers": {proxy.address: "lab"}})
            lab.env |= proxy.stand_in(lab.folder / "site")
            for name in ("PATH", "DOCKER_CONFIG"):
                monkeypatch.setenv(name, lab.env[name])
            return proxy

        yield start


def log_in(lab, proxy):
    lab.write("login.json", json.dumps({"Username": proxy.user, "Secret": proxy.password}))


def records(lab):
    return RegistryDocuments(Repository(f"{lab.registry}/nightly-records"))


@pytest.mark.parametrize(
    "kind",
    [hosted.ArtifactRegistry, hosted.Ghcr, hosted.Harbor, hosted.GitLab, hosted.Ecr, hosted.DockerHub, hosted.Quay],
)
def test_nights_status_and_prune(lab, service, kind):
    proxy = service(kind)
    lab.config["build"]["provenance"] = True  # so that each image is an index
    lab.app["checks"] = {"runs": {"run": "test -s /token"}}
    add_cache(lab)
    first = lab.night()
    assert (statuses(first), first["warnings"]) == ({"v-1/app": "built"}, [])
    old = Repository(f"{lab.box.registry}/{lab.name}/app").existing(first["images"][0]["digest"])
    second = night_without_the_mount(lab, lab.box.engine)
    assert second["warnings"] == []
    new = second["images"][0]["digest"]
    assert statuses(lab.night("--state", "another-machine")) == {"v-1/app": "reused"}
    assert list(lab.json("status")["cells"][0]["nights"].values()) == ["built", "built", "reused"]

    lab.run("prune", "--keep-last", 1, "--yes")
    assert lab.public_tags("app") == ["v-1", "v-1-26010305"]
    assert lab.digest("app", "v-1") == lab.digest("app", "v-1-26010305") == new
    assert not any(lab.digest("app", digest) for digest in (old.digest, *(c["digest"] for c in old.children)))
    assert not [tag for tag in lab.tags("nightly-records") if "26010105" in tag]
    assert proxy.count("tags/list.*last=")

    before = {name: lab.tags(name) for name in ("app", "nightly-records", "nightly-cache")}
    lab.run("doctor")
    assert {name: lab.tags(name) for name in before} == before


@pytest.mark.parametrize("kind", [hosted.Harbor, hosted.Ecr])
def test_a_missing_project_or_repository_is_named_before_compiling(lab, service, steps, kind):
    proxy = service(kind)
    proxy.projects.clear()
    proxy.repositories.discard(f"{lab.name}/app")
    assert "create the repository first" in lab.run("doctor", code=3).stdout
    assert "create the repository first" in lab.run("build", code=3).stderr
    assert steps.ran == []


@pytest.mark.parametrize("kind", [hosted.Ecr, hosted.Ghcr])
def test_a_login_that_expires_or_a_throttle_that_starts_during_the_compile(lab, service, steps, kind):
    proxy = service(kind)
    gate = steps.held["1"] = threading.Event()
    night = lab.start("build", "--date", lab.next_date())
    wait_until(lambda: steps.ran)
    if kind is hosted.Ecr:
        proxy.expire_login()
        log_in(lab, proxy)
    else:
        proxy.throttle(4)
    gate.set()
    _, errors = night.communicate()
    assert (night.returncode, steps.ran) == (0, ["1"]), errors
    assert lab.public_tags("app") == ["v-1", "v-1-26010105"]
    assert list(lab.json("status")["cells"][0]["nights"].values()) == ["built"]


def test_an_expired_login_is_read_again_and_is_never_absence(lab, service):
    proxy = service(hosted.Ecr)
    records(lab).put("a", b"1")
    assert records(lab).repository.digest("a")
    proxy.expire_login()
    with pytest.raises(LoginRefused, match="credential helper"):
        records(lab).repository.digest("a")
    log_in(lab, proxy)
    assert records(lab).repository.digest("a") == lab.digest("nightly-records", "a")


@pytest.mark.parametrize("earlier", ["push access", "a 404"])
def test_a_denial_is_not_absence_once_the_login_has_worked(lab, proxy, earlier):
    app = Repository(f"{lab.registry}/app")
    app.check_push_access() if earlier == "push access" else app.digest("v-1")
    proxy.fail(".", 403)
    with pytest.raises(LoginRefused):
        app.digest("v-1")


def test_a_throttle_is_waited_out_and_is_never_absence(lab, service, monkeypatch):
    proxy = service(hosted.Ghcr)
    records(lab).put("a", b"1")
    waited = []

    def sleep(seconds):
        waited.append(seconds)
        proxy.throttle(600 if sum(waited) < 90 else 0)

    monkeypatch.setattr(stop, "sleep", sleep)
    assert records(lab).repository.digest("a")
    proxy.throttle(600)
    assert records(lab).repository.digest("a") == lab.digest("nightly-records", "a")
    assert sum(waited) >= 90


@pytest.mark.parametrize("document", [b"short", b"long" * 40_000], ids=["inline", "blob"])
def test_a_document_of_the_first_format_still_reads(lab, tmp_path, document):
    repository = records(lab).repository
    config = repository.put_blob(document, "application/vnd.nightly.document.v1+json")
    if document == b"short":
        config["data"] = base64.b64encode(document).decode()
    layer = repository.put_blob(b"attached", "application/vnd.nightly.attachment.v1+gzip")
    manifest = Manifest.of(OCI_MANIFEST, config=config, layers=[layer], annotations={"nightly.name": "old"})
    repository.put_manifest("old", manifest)
    records(lab).download("old", tmp_path / "attachment")
    assert (records(lab).get("old"), (tmp_path / "attachment").read_bytes()) == (document, b"attached")
    records(lab).put("new", document)
    assert records(lab).get("new") == document


def test_a_damaged_document_is_an_error_of_its_own(lab):
    documents = records(lab)
    fields = documents.upload("a", b"1").fields
    documents.repository.put_manifest("a", Manifest.of(OCI_MANIFEST, **fields | {"layers": []}))
    with pytest.raises(NightlyError, match="nightly-records:a is damaged"):
        documents.get("a")


def test_a_finished_night_of_forty_cells_costs_one_request(lab, proxy):
    records = Records(RegistryDocuments(Repository(f"{proxy.address}/{lab.name}/nightly-records")), "")
    lock = Lock.at(now())
    results = [Result(cell=f"v-{n}", image="app", tags=[f"{lab.registry}/app:v-{n}-{lock.date}"]) for n in range(40)]
    for result in results:
        result.key, result.digest, result.locked_bases = "0" * 32, "sha256:" + "0" * 64, {}
        records.add_run(Record(lock=lock, images=[result]))
    records.bundle(lock.date)

    proxy.seen.clear()
    assert records.night(lock.date).images == results
    assert len(proxy.seen) == 1


def test_on_docker_hub_an_image_goes_with_tags_that_were_never_looked_up(lab, service, monkeypatch):
    proxy = service(hosted.DockerHub)
    monkeypatch.setattr(session, "HUB_HOST", proxy.address)
    monkeypatch.setattr(session, "HUB_API", f"http://{proxy.address}/hub")
    monkeypatch.setattr(stop, "sleep", lambda _: None)
    for tag, marker in (("a", "1"), ("b", "1"), ("c", "2")):
        lab.box.busybox(f"{lab.name}/app:{tag}", marker)
    Repository(f"{lab.registry}/app").delete(lab.digest("app", "a"))
    assert lab.tags("app") == ["c"]


def test_a_registry_that_refuses_the_builders_media_types_is_found_before_compiling(lab, service, steps):
    service(hosted.Zot)
    assert "build.compression: zstd" in lab.run("doctor", code=3).stdout
    assert "build.compression: zstd" in lab.run("build", code=3).stderr
    assert steps.ran == []
    lab.config["build"]["compression"] = "zstd"
    assert statuses(lab.night()) == {"v-1/app": "built"}


def test_quay_takes_a_record(lab, service):
    service(hosted.Quay)
    records(lab).put("lock-26010105", b"{}", None)
    assert records(lab).get("lock-26010105") == b"{}"


def test_gitlab_takes_a_catalog_of_more_layers_than_a_manifest_may_list(lab, service, tmp_path):
    service(hosted.GitLab)
    blobs = RegistryBlobs(Repository(f"{lab.registry}/nightly-cache"))

    def blob(name):
        (tmp_path / f"{name}.tar").write_text(name)
        return blobs.put(tmp_path / f"{name}.tar")

    layers = [
        Layer(id=f"{n:016}", build=n, file_bytes=1, last_used="", content=blob(f"c{n}"), index=blob(f"i{n}"))
        for n in range(101)
    ]
    catalog = Catalog(layers=layers)
    blobs.write("catalog-x", catalog)
    assert blobs.read("catalog-x").catalog == catalog


def test_tidying_does_not_wait_for_a_throttle(lab, proxy):
    proxy.fail("DELETE ", 429, retry_after="60")
    repository, started = Repository(f"{proxy.address}/{lab.name}/nightly-cache"), time.monotonic()
    for digit in "123":
        repository.discard(f"sha256:{digit * 64}")
    assert proxy.count("DELETE ") == 1
    assert time.monotonic() - started < 30
