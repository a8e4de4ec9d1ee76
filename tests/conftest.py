import os
import uuid

import pytest

from nightly.registry.repository import forget_sessions
from nightly.support import stop
from sandbox import Sandbox
from sandbox import kubernetes as kubernetes_cluster
from sandbox import slurm as slurm_cluster
from sandbox.faults import FaultyRegistry
from sandbox.steps import counting
from tests.lab import Lab


@pytest.fixture(scope="session", autouse=True)
def _no_outer_settings():
    """The tests may themselves run under GitHub Actions, or beside a real installation."""
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GH_", "NIGHTLY_"))]:
        del os.environ[name]


@pytest.fixture(autouse=True)
def _new_registry_sessions():
    """A test's server may be given the port that an earlier test's had."""
    forget_sessions()


@pytest.fixture(scope="session")
def box(tmp_path_factory, _no_outer_settings):
    """One engine, registry and git server for each pytest process. With no engine to be had, this fails."""
    with Sandbox(tmp_path_factory.mktemp("box")) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def kubernetes(box, tmp_path_factory):
    with kubernetes_cluster.serve(tmp_path_factory.mktemp("kubernetes"), box) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def slurm(box, tmp_path_factory):
    with slurm_cluster.serve(tmp_path_factory.mktemp("slurm"), box) as cluster:
        yield cluster


@pytest.fixture
def lab(box, tmp_path):
    made = Lab(box, tmp_path, f"t{uuid.uuid4().hex[:8]}")
    yield made
    made.end_processes()


@pytest.fixture
def proxy(lab):
    """Puts the lab's own repositories behind a registry that can misbehave. Its base stays where it is."""
    with FaultyRegistry(lab.box.registry) as faulty:
        lab.config["registry"] = lab.registry = f"{faulty.address}/{lab.name}"
        yield faulty


@pytest.fixture
def pauses(monkeypatch):
    """Retries inside this process do not wait, and list what they would have waited."""
    asked = []
    monkeypatch.setattr(stop, "sleep", asked.append)
    return asked


@pytest.fixture
def steps(lab):
    """Each real run of the lab's compile step lists its cell's `n` in `ran`."""
    with counting() as counter:
        lab.config["build"]["network"] = "host"
        lab.up.commit({"build.sh": counter.call("$N")})
        yield counter
