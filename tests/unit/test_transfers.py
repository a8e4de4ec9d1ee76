"""Blobs that travel slowly or break off, and the time that a registry tells."""

import contextlib
import os
import socket
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from nightly.registry.repository import Repository, digest_of
from nightly.support import web
from nightly.support.errors import NightlyError
from sandbox import httpd
from sandbox.httpd import Answer

BLOB = os.urandom(3 * web.PIECE + 5)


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
