"""Where the sandbox cannot start an engine of its own. The tests' engine stands for the user's."""

import pytest

from sandbox import engine
from sandbox.process import SandboxError
from tests.lab import NO_ENGINE


@pytest.fixture(autouse=True)
def _no_private_engine(box, monkeypatch):
    monkeypatch.setattr(engine, "_obstacle", lambda: "that needs root")
    for name, value in box.env.items():
        monkeypatch.setenv(name, value)


def test_it_uses_the_running_engine_and_will_not_wipe_it(lab):
    with engine.Engine(lab.folder / "engine") as borrowed:
        lab.env = borrowed.env
        assert lab.night()["images"][0]["status"] == "built"
        with pytest.raises(SandboxError, match="neither stop nor wipe"):
            borrowed.wipe()
    assert lab.name in lab.box.docker("images")


def test_with_no_engine_at_all_it_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", NO_ENGINE["DOCKER_HOST"])
    with pytest.raises(SandboxError, match=r"that needs root.*no running Docker"), engine.Engine(tmp_path):
        pass
