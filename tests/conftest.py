import os
import uuid

import pytest

from sandbox import Sandbox
from tests.lab import Lab


@pytest.fixture(scope="session", autouse=True)
def _no_outer_settings():
    """The tests may themselves run under GitHub Actions, or beside a real installation."""
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GH_", "NIGHTLY_"))]:
        del os.environ[name]


@pytest.fixture(scope="session")
def box(tmp_path_factory, _no_outer_settings):
    """One engine, registry and git server for each pytest process. With no engine to be had, this fails."""
    with Sandbox(tmp_path_factory.mktemp("box")) as sandbox:
        yield sandbox


@pytest.fixture
def lab(box, tmp_path):
    made = Lab(box, tmp_path, f"t{uuid.uuid4().hex[:8]}")
    yield made
    made.end_processes()
