"""Every kind of document has a sample in tests/stored, and is read from a registry with nothing lost."""

import io
import json
import tarfile
from urllib.parse import urlsplit

import pytest
import zstandard

from nightly.cache.blobs import RegistryBlobs
from nightly.cache.catalog import read_index
from nightly.cache.mounts import layer_file
from nightly.cache.stored import CacheSpec, CacheTag
from nightly.records import kinds
from nightly.records.record import JobId
from nightly.records.store import Store
from nightly.registry.repository import OCI_MANIFEST, digest_of
from sandbox.fakes import httpd
from tests.helpers import ROOT

STORED = ROOT / "tests/stored"
MANIFESTS = {path.stem: path for path in sorted(STORED.glob("*/nightly-*/*.json"))}
BLOBS = {f"sha256:{path.name}": path for path in STORED.glob("*/blobs/*")}
RECORDS = [tag for tag, path in MANIFESTS.items() if path.parent.name == "nightly-records"]
CACHE = CacheSpec("objects", "app", "linux/amd64", "all", 10**9).name


@pytest.fixture(scope="module")
def store():
    def respond(request):
        _, _, _, repository, what, name = urlsplit(request.path).path.split("/")
        if what == "blobs":
            return httpd.Answer(200, BLOBS[name].read_bytes())
        manifests = {tag: path for tag, path in MANIFESTS.items() if path.parent.name == repository}
        if what == "tags":
            return httpd.Answer.json({"tags": list(manifests)})
        for tag, path in manifests.items():
            if name in (tag, digest_of(path)):
                return httpd.Answer(200, path.read_bytes(), {"Content-Type": OCI_MANIFEST})
        return httpd.Answer(404)

    with httpd.serve(respond) as host:
        yield Store.of_registry("nightly", f"{host}/ml")


def sample(prefix):
    return next(tag for tag in MANIFESTS if tag.startswith(f"{prefix}-"))


def assert_whole(written, read, where):
    """A model may have gained fields. Each one that was written must still be there, with its value."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert key in read, f"{where}.{key} is lost"
            assert_whole(value, read[key], f"{where}.{key}")
    elif where.endswith((".known_runs", ".keys")):  # sets
        assert sorted(read) == sorted(written), where
    elif isinstance(written, list):
        for number, pair in enumerate(zip(written, read, strict=True)):
            assert_whole(*pair, f"{where}[{number}]")
    else:
        assert read == written, where


def test_every_kind_has_a_sample_and_every_sample_a_kind():
    assert {kinds.parse(tag)[1] for tag in MANIFESTS} == set(kinds.KINDS.values())


@pytest.mark.parametrize("tag", RECORDS)
def test_a_record_is_read_whole(store, tag):
    scope, kind, document_id = kinds.parse(tag)
    last_layer = json.loads(MANIFESTS[tag].read_bytes())["layers"][-1]
    written = json.loads(BLOBS[last_layer["digest"]].read_bytes())
    read = store.records.scoped(scope).read(kind, document_id)
    assert_whole(written, read.model_dump(mode="json"), tag)


def test_records_are_found_under_the_names_that_they_were_given(store):
    records = store.records
    assert records.read(kinds.GOOD, kinds.job_id(JobId("v-1", "child"))).result.held["torch"].since == "26010305"
    assert records.read(kinds.FORCED, kinds.job_id(JobId("v-2", "app"))).date == "26010205"
    assert kinds.withdrawal("sha256:" + sample("withdrawn").removeprefix("withdrawn-") + "0" * 32) in records.names
    _, start_of_digest, definition = sample("pass").split("-")
    assert records.remembered(f"sha256:{start_of_digest}{'0' * 32}", definition).metrics[0].value == 3.5
    assert records.log(sample("log")) == b"#1 [1/1] RUN make\n"


def test_a_cache_is_read_whole(store, tmp_path):
    tag, blobs = sample("catalog"), RegistryBlobs(store.cache_documents.repository)
    assert CacheTag.parse(tag).cache == CacheTag.parse(sample("upload")).cache == CACHE
    written = json.loads(json.loads(MANIFESTS[tag].read_bytes())["annotations"]["nightly.catalog"])
    del written["traits"]  # a hint for choosing the cache that a new one starts from, which goes by age instead
    catalog = blobs.read(tag).catalog
    assert_whole(written, catalog.model_dump(mode="json"), tag)

    (layer,) = catalog.layers
    assert blobs.pushed_layers(sample("upload"), [layer.id])[1] == [layer.content]
    blobs.fetch(layer.index, tmp_path / "index")
    assert {file.path: file.size for file in read_index(tmp_path / "index")} == {b"a/1R": 6, b"ccache.conf": 14}
    blobs.fetch(layer.content, tmp_path / "content")
    with tarfile.open(fileobj=io.BytesIO(zstandard.decompress((tmp_path / "content").read_bytes()))) as files:
        assert files.getnames() == [layer_file(layer.id)]


def test_an_archive_is_read_whole(store, tmp_path):
    assert CacheTag.parse(sample("files")).cache.prefix == CACHE.prefix
    store.cache_documents.download(sample("files"), tmp_path / "archive")
    with tarfile.open(tmp_path / "archive") as files:
        assert files.extractfile("cache/version.txt").read() == b"1.0\n"


def test_buildkit_is_pointed_at_the_layer_cache_that_it_wrote(store, project):
    build = project.planner.offline().jobs["v-1", "app"].build
    assert store.layer_caches(build.cache_name("linux/amd64")) == [
        f"{store.cache_documents.repository.name}:{sample('layers')}"
    ]
