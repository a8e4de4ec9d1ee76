import json

import pytest
from typer.testing import CliRunner

from nightly.cli import app
from nightly.records.store import Store
from sandbox.fakes.memory.registry import ADDRESS
from tests.helpers.lab import NO_ENGINE
from tests.helpers.nights import lock
from tests.helpers.views import broken_night, hours_later


@pytest.fixture
def nightly(project, monkeypatch):
    """Runs a command on the project's registry, and keeps that command's requests in `requests`."""

    def run(*arguments, configured=True):
        run.requests = []
        store = project.registry.store(lambda *request: run.requests.append(request))
        monkeypatch.setattr(Store, "of_registry", lambda *_: store)
        assert project.planner  # which writes the configuration
        monkeypatch.chdir(project.folder if configured else project.folder / "context")
        done = CliRunner().invoke(app, [*arguments, "--registry", ADDRESS], env=NO_ENGINE, catch_exceptions=False)
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return run


@pytest.fixture
def half_mended(project):
    """Both cells fail at 05:00 of the second day, and only v-1 is built again at 09:00."""
    project.run(lock(project, 1))
    broken_night(project, 2)
    project.run(hours_later(project, 2, 4), cell="v-1")
