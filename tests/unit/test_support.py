import io
import os
import signal
import sys
import tarfile
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightly.support import files, process, retry, secrets, stop, text
from nightly.support.errors import NightlyError, TransientError, unknown
from nightly.support.reference import TAG, Reference, is_loopback
from nightly.support.stop import Once

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
DIGEST = "sha256:" + "a" * 64


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    monkeypatch.setattr(secrets, "_known", [])
    monkeypatch.setattr(stop, "_received", [])


def test_a_wrong_name_gets_the_nearest_or_a_list():
    assert unknown("key", "TAGZ", ["tags", "args"]) == "unknown key 'TAGZ'; did you mean 'tags'?"
    assert unknown("key", "x", ["tags", "args"]) == "unknown key 'x'; choose from args, tags"
    assert unknown("key", "x", []) == "unknown key 'x'; none is defined"


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("ubuntu", ("docker.io", "library/ubuntu", "latest", "")),
        ("nvidia/cuda:12.4", ("docker.io", "nvidia/cuda", "12.4", "")),
        ("localhost/a__b", ("localhost", "a__b", "latest", "")),
        (f"[::1]:5000/a/b:T@{DIGEST}", ("[::1]:5000", "a/b", "T", DIGEST)),
    ],
)
def test_references(written, parts):
    assert Reference.parse(written) == parts


@pytest.mark.parametrize("written", ["", "Ubuntu", "a:", "a:-b", "a:b\n", "a..b", "a@sha256:1", "a:" + "b" * 129])
def test_wrong_references(written):
    with pytest.raises(ValueError, match="not an image reference"):
        Reference.parse(written)


def test_loopback():
    assert all(map(is_loopback, ["localhost:5000", "127.0.0.2", "[::1]:5000"]))
    assert not any(map(is_loopback, ["localhost.example", "127.0.0.1.example", "192.0.2.1:5000"]))


def test_credentials_leave_a_url_and_stay_masked():
    assert secrets.without_credentials("https://me:p%40ss@host.example/a@b") == "https://host.example/a@b"
    assert secrets.without_credentials("ssh://git@host.example/a") == "ssh://git@host.example/a"
    assert secrets.redact("p@ss p%40ss https://other:word@host.example") == "*** *** https://***@host.example"


def test_a_secret_is_masked_line_by_line():
    secrets.register("first line\nsecond line\n}")
    assert secrets.redact("#1 first line\n#1 second line }") == "#1 ***\n#1 *** }"


@seeded
@given(st.text(), st.text())
def test_slugs_are_tags_and_keep_their_parts_apart(first, second):
    assert TAG.fullmatch("x" + text.slug(first, second))
    assert text.slug(first, second) != text.slug(f"{first}-{second}")


@seeded
@given(st.text("a[3m\x1b\x9b\r\x00\n\t"))
def test_printable_text_cannot_drive_a_terminal(raw):
    assert set(text.printable(raw)) <= set("a[3m\n\t" + r"\x1b\x9b\x00")


def test_units():
    assert [text.duration(s) for s in (1.23, 42, 61, 3720, 180_000)] == ["1.2s", "42s", "1m01s", "1h02m", "2d02h"]
    assert [text.size(count) for count in (12, 1500, -2.5e6, 4.2e9)] == ["12 B", "1.5 kB", "-2.5 MB", "4.2 GB"]
    assert text.fingerprint({"a": 1, "b": 2}) == text.fingerprint({"b": 2, "a": 1}) != text.fingerprint({"a": 1})


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    path = tmp_path / "folder" / "file"
    files.write_atomic(path, "old")
    with pytest.raises(KeyError), files.replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyError
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("file", "old")]


def test_an_archive_cannot_reach_outside(tmp_path):
    buffer = io.BytesIO()
    links = {"top/out": "../secret", "top/in": "file", "top/door": ".."}
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in [*links, "top/file", "top/door/planted", "top/../../escaped", f"{tmp_path}/absolute"]:
            member = tarfile.TarInfo(name)
            if name in links:
                member.type, member.linkname = tarfile.SYMTYPE, links[name]
            archive.addfile(member)
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue())) as archive:
        files.unpack(archive, tmp_path / "a" / "b")
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert found == {"a", "a/b", "a/b/file", "a/b/in", "a/b/door", "a/b/door/planted"}


@pytest.mark.parametrize(("error", "attempts"), [(TransientError("busy", 20), retry.ATTEMPTS), (NightlyError("no"), 1)])
def test_only_transient_faults_are_retried_and_retry_after_is_honoured(monkeypatch, error, attempts):
    pauses = []
    monkeypatch.setattr(stop, "sleep", pauses.append)

    def work():
        raise error

    with pytest.raises(type(error)):
        retry.retrying(work)
    assert [pause > 20 for pause in pauses] == [True] * (attempts - 1)


def test_threads_share_one_piece_of_work():
    once, calls = Once(keep_errors=True), []

    def work():
        calls.append(threading.get_ident())
        time.sleep(0.05)
        return "done"

    assert stop.in_parallel(lambda n: (n, once("key", work)), range(20)) == [(n, "done") for n in range(20)]
    assert len(calls) == 1


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        stop.in_parallel(lambda n: 1 / n, [2, 1, 0])


def test_capture():
    assert process.capture(["sh", "-c", r"printf 'a\377'; echo b >&2; exit 3"]) == (3, "a\ufffdb")
    assert process.capture(["sleep", "30"], timeout=0.1)[0] == 124
    with pytest.raises(NightlyError, match="not on PATH"):
        process.capture(["no-such-program"])


def test_a_signal_ends_a_running_process():
    pids = []

    def interrupt(chunk):
        pids.append(int(chunk))
        stop._received.append(signal.SIGTERM)

    with pytest.raises(stop.Interrupted):
        process.stream(["sh", "-c", "echo $$; exec sleep 30"], interrupt, timeout=20)
    assert stop.exit_code() == 143
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)


def test_secrets_that_threads_register_together_are_all_masked():
    values = [f"{number}-of-many-secrets-{number}" for number in range(600)]
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        masked = stop.in_parallel(lambda value: secrets.register(value) or secrets.redact(value), values)
    finally:
        sys.setswitchinterval(usual)
    assert set(masked) == set(map(secrets.redact, values)) == {"***"}
