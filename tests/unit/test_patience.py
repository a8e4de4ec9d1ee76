"""How long transient faults are retried after a build, and the registry's clock."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from nightly.registry.repository import Repository
from nightly.support import retry, stop
from nightly.support.errors import TransientError
from sandbox import httpd


def down_for(seconds, pauses):
    def work():
        if sum(pauses) < seconds:
            raise TransientError("HTTP 503")
        return "done"

    return work


def test_patience_outlasts_an_outage_and_ends_with_its_block(pauses):
    with retry.budget(300):
        assert retry.retrying(down_for(280, pauses)) == "done"
    assert max(pauses) <= retry.LONGEST_BACKOFF
    pauses.clear()
    with pytest.raises(TransientError):
        retry.retrying(down_for(280, pauses))
    assert len(pauses) == retry.ATTEMPTS - 1


def test_a_dead_registry_is_waited_for_once(pauses):
    with retry.budget(300):
        for _ in range(3):
            with pytest.raises(TransientError):
                retry.retrying(down_for(10**6, pauses))
    assert 300 < sum(pauses) < 340


def test_a_signal_ends_all_patience(pauses, monkeypatch):
    monkeypatch.setattr(stop, "_received", [signal.SIGTERM])
    with retry.budget(300), stop.shielded(), pytest.raises(TransientError):
        retry.retrying(down_for(100, pauses))


def test_a_longer_build_is_waited_for_longer():
    assert [retry.worth_waiting(seconds) for seconds in (1, 7200, 86400)] == [300, 1800, 3600]


@pytest.mark.parametrize("date", ["Tue, 01 Jan 2030 05:00:00 GMT", "nonsense"])
def test_the_registrys_clock(date):
    with httpd.serve(lambda _: httpd.Answer(404, headers={"Date": date})) as host:
        now = Repository(f"{host}/app").now()
    if date == "nonsense":
        assert now is None
    else:
        assert timedelta(0) <= now - datetime(2030, 1, 1, 5, tzinfo=UTC) < timedelta(seconds=30)
