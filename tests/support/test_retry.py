"""How long a run waits for a registry that is down, and that it goes on when the registry is back."""

import contextlib
import signal

import pytest

from nightly.registry.repository import Repository
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError
from sandbox.fakes import httpd

MINUTE, HOUR = 60, 3600
FOREVER = float("inf")


@contextlib.contextmanager
def registry_down_for(seconds, pauses):
    """Time passes only in the pauses between tries."""

    def respond(_):
        return httpd.Answer(503) if sum(pauses) < seconds else httpd.Answer.json({"tags": ["back"]})

    with httpd.serve(respond) as host:
        yield Repository(f"{host}/app")


def after_a_build_of(seconds):
    return retry.budget(retry.worth_waiting(seconds))


def test_with_no_build_to_lose_a_dead_registry_is_reported_within_seconds(pauses):
    with after_a_build_of(HOUR):
        pass  # its budget ends with its block
    with registry_down_for(FOREVER, pauses) as registry, pytest.raises(TransientError, match="HTTP 503"):
        registry.tags()
    assert len(pauses) == 4 and 3 < sum(pauses) < 8


@pytest.mark.parametrize(("build", "outage"), [(10, 4 * MINUTE), (2 * HOUR, 25 * MINUTE)])
def test_a_finished_build_outlasts_an_outage_and_goes_on_soon_after(pauses, build, outage):
    with registry_down_for(outage, pauses) as registry, after_a_build_of(build):
        assert registry.tags() == ["back"]
    assert outage <= sum(pauses) <= outage + 20


@pytest.mark.parametrize(("build", "wait"), [(10, 5 * MINUTE), (2 * HOUR, 30 * MINUTE), (24 * HOUR, HOUR)])
def test_a_dead_registry_is_waited_for_once_and_longer_after_a_longer_build(pauses, build, wait):
    with registry_down_for(FOREVER, pauses) as registry, after_a_build_of(build):
        for _ in ("the image", "the caches", "the record"):
            with pytest.raises(TransientError, match="HTTP 503"):
                registry.tags()
    assert wait < sum(pauses) < wait + 40


def test_after_a_signal_nothing_is_waited_for_long(pauses, monkeypatch):
    monkeypatch.setattr(stop, "_received", [signal.SIGTERM])
    with (
        registry_down_for(MINUTE, pauses) as registry,
        after_a_build_of(HOUR),
        stop.shielded(),
        pytest.raises(TransientError),
    ):
        registry.tags()
    assert sum(pauses) < 8


@pytest.mark.parametrize(("error", "attempts"), [(TransientError("busy", 20), retry.ATTEMPTS), (NightlyError("no"), 1)])
def test_only_transient_faults_are_retried_and_retry_after_is_honoured(monkeypatch, error, attempts):
    pauses = []
    monkeypatch.setattr(stop, "sleep", pauses.append)

    def work():
        raise error

    with pytest.raises(type(error)):
        retry.retrying(work)
    assert [pause > 20 for pause in pauses] == [True] * (attempts - 1)
