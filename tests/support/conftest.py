import pytest

from nightly.support import secrets, stop


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    monkeypatch.setattr(secrets, "_known", [])
    monkeypatch.setattr(stop, "_received", [])
