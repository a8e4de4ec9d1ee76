"""Blobs that travel slowly or break off, and the time that a registry tells."""

import contextlib
import os
import socket
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from nightly.records.documents import RegistryDocuments
from nightly.registry.repository import OCI_MANIFEST, Manifest, Repository, digest_of
from nightly.support import stop, web
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.retry import ATTEMPTS
from sandbox.fakes import httpd
from sandbox.fakes.httpd import Answer

BLOB = os.urandom(3 * web.PIECE + 5)


@pytest.fixture
def documents(lab, proxy, configure):
    return RegistryDocuments(Repository(f"{lab.registry}/documents"))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_missing_repository_is_empty(proxy, documents, configure, status):
    proxy.auth, proxy.missing = "token", status
    configure(auths={proxy.address: {"auth": proxy.login}})
    assert (list(documents.names()), documents.get("a"), documents.repository.digest("a")) == ([], None, None)


def test_a_denial_in_a_repository_that_exists_is_not_absence(proxy, documents):
    documents.put("a", b"1")
    assert list(documents.names()) == ["a"]
    proxy.fail(".", 403)
    for read in (lambda: list(documents.names()), lambda: documents.get("a"), lambda: documents.repository.digest("a")):
        with pytest.raises(LoginRefused):
            read()


def test_pages_and_missing_digests(lab, proxy, documents):
    for name in "abcde":
        documents.put(name, b"1")
    proxy.page, proxy.tells_digests = 2, False
    assert list(documents.names()) == list("abcde")
    assert documents.repository.digest("c") == lab.digest("documents", "c")
    proxy.fail("last=b", 404)
    with pytest.raises(NightlyError, match="breaks off"):
        list(documents.names())


@pytest.mark.parametrize("fault", [429, 500, 502, 503, 504, 520, "reset", "lost"])
def test_every_request_survives_a_passing_fault(proxy, documents, pauses, tmp_path, fault):
    proxy.immutable = "."  # so that repeating a write whose answer was lost is refused
    kinds = ("POST", "PUT .*blobs", "PUT .*manifests", "GET .*manifests", "GET .*blobs", "GET .*tags", "DELETE")
    rules = [proxy.fail(kind, fault, times=1) for kind in kinds]
    (tmp_path / "in").write_bytes(os.urandom(200_000))
    documents.put("a", b"1", tmp_path / "in")
    documents.download("a", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    assert list(documents.names()) == ["a"]
    documents.delete("a")
    assert documents.get("a") is None
    assert not any(rule.times for rule in rules)


@pytest.mark.parametrize("status", [429, 403])
def test_retry_after_is_honoured_and_retries_end(proxy, documents, pauses, status):
    proxy.fail(".", status, retry_after="40")
    with pytest.raises(TransientError, match=str(status)):
        list(documents.names())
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


def test_an_upload_outlasts_the_timeouts_of_other_requests(monkeypatch):
    """The server first reads nothing, so that the socket's buffer fills, and then is slow to answer."""
    monkeypatch.setattr(web, "CONNECT_TIMEOUT", 0.1)
    monkeypatch.setattr(web, "SILENCE_TIMEOUT", 0.1)

    def serve():
        with server.accept()[0] as connection, connection.makefile("rb") as request:
            time.sleep(0.5)
            while request.readline().strip():
                pass
            request.read(10 * len(BLOB))
            time.sleep(0.5)
            connection.sendall(b"HTTP/1.0 201 Created\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        upload = web.Upload(10 * len(BLOB), lambda: [BLOB] * 10)
        assert web.send("PUT", f"http://127.0.0.1:{server.getsockname()[1]}/", data=upload).status == 201


def test_a_blob_whose_answer_was_lost_is_not_sent_again(pauses):
    received = []

    def respond(request):
        if request.method == "PUT":
            received.append(request.body)
            return Answer(504)
        return Answer(202, headers={"Location": "/upload"}) if request.method == "POST" else Answer(200)

    with httpd.serve(respond) as host:
        Repository(f"{host}/app").put_blob(BLOB, "")
    assert received == [BLOB]


@contextlib.contextmanager
def breaking_off(takes_ranges, asked):
    """A registry whose first answer ends after two and a half pieces."""

    def respond(request):
        asked.append(request.headers.get("Range"))
        if len(asked) == 1:
            return Answer(200, BLOB[: web.PIECE * 5 // 2], {"Content-Length": str(len(BLOB)), "Connection": "close"})
        return Answer(206, BLOB[int(asked[-1][6:-1]) :]) if takes_ranges else Answer(200, BLOB)

    with httpd.serve(respond) as host:
        yield Repository(f"{host}/app")


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_goes_on_where_it_broke_off(pauses, takes_ranges):
    asked = []
    with breaking_off(takes_ranges, asked) as repository:
        assert repository.blob(digest_of(BLOB)) == BLOB
    assert len(asked) == 2 and int(asked[1][6:-1]) >= 2 * web.PIECE


def test_a_damaged_blob_is_refused():
    with httpd.serve(lambda _: Answer(200, b"other")) as host, pytest.raises(NightlyError, match="is damaged"):
        Repository(f"{host}/app").blob(digest_of(BLOB))


@pytest.mark.parametrize("date", ["Tue, 01 Jan 2030 05:00:00 GMT", "nonsense"])
def test_the_registrys_clock(date):
    with httpd.serve(lambda _: httpd.Answer(404, headers={"Date": date})) as host:
        now = Repository(f"{host}/app").now()
    if date == "nonsense":
        assert now is None
    else:
        assert timedelta(0) <= now - datetime(2030, 1, 1, 5, tzinfo=UTC) < timedelta(seconds=30)
