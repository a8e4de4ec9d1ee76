import json
import os
import uuid

import hypothesis
import pytest
from xdist.scheduler import LoadFileScheduling

from nightly.notify.webhooks import notify
from nightly.registry.repository import forget_sessions
from nightly.support import stop
from sandbox.fakes.faults import FaultyRegistry, docker_config
from sandbox.fakes.httpd import Answer, serve
from sandbox.fakes.memory.project import MemoryProject
from sandbox.fakes.steps import counting
from sandbox.services import gitserver, registry
from sandbox.services import kubernetes as kubernetes_cluster
from sandbox.services import slurm as slurm_cluster
from tests.helpers.lab import Lab, temporary_box
from tests.helpers.recovering import Recovering

# The same examples in every run, however busy the machine is.
hypothesis.settings.register_profile(
    "tests", derandomize=True, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("tests")

# Outside these folders, a test that starts the sandbox is of one module, and is short.
WHOLE_NIGHTS = ("tests/e2e/", "tests/docs/", "tests/recipes/", "tests/sandbox/")
# These fixtures fetch crane or cosign, which root on Debian gets only with micromamba. `make test` must not need that.
FETCHING = {"far", "cosign"}
# A file runs in one process, so one that takes minutes must not be the last to start.
LONGEST = (
    "tests/recipes/",
    "tests/e2e/lanes/",
    "tests/sandbox/",
    "tests/e2e/build/test_caches.py",
    "tests/e2e/test_bisect.py",
)


def pytest_itemcollected(item):
    if item.nodeid.startswith(WHOLE_NIGHTS) and "box" in item.fixturenames and not item.get_closest_marker("smoke"):
        item.add_marker("slow")
    if FETCHING.intersection(item.fixturenames):
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    def turn(item):
        return next((n for n, path in enumerate(LONGEST) if item.nodeid.startswith(path)), len(LONGEST))

    items.sort(key=turn)


class ByFile(LoadFileScheduling):
    """The recipes' tests share one process, so that the base with nvcc is made once. The miniatures make their own."""

    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid)
        return "recipes" if file.startswith("tests/recipes/") and "miniatures" not in file else file


def pytest_xdist_make_scheduler(config, log):
    return ByFile(config, log)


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
    with temporary_box(tmp_path_factory) as sandbox:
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
    made.end()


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


@pytest.fixture
def project(tmp_path):
    """A project on a registry and an engine in memory."""
    return MemoryProject(tmp_path / "project")


@pytest.fixture(scope="module")
def git_server(tmp_path_factory):
    with gitserver.serve(folder := tmp_path_factory.mktemp("git")) as url:
        yield url, folder


@pytest.fixture
def recovering(project, git_server, tmp_path):
    """The project, with sources in real git repositories."""
    url, folder = git_server
    return Recovering(project, f"{url}/{tmp_path.name}", folder / tmp_path.name)


@pytest.fixture
def tell(project):
    """Notifies a webhook of a run, and gives the events that it got. The last chat message is in `chat`."""
    posts = {}

    def webhook(request):
        posts[request.path] = json.loads(request.body)
        return Answer(200)

    def run(record):
        posts.clear()
        notify(project.planner.project, project.registry.store(), record)
        run.chat = posts.get("/chat", {}).get("text")
        return posts.get("/json", {}).get("events", [])

    with serve(webhook) as host:
        project.config["notify"] = [{"url": f"http://{host}/json"}, {"url": f"http://{host}/chat", "format": "slack"}]
        yield run


@pytest.fixture
def skippable(project):
    """`app` has a check that may be skipped, and there is no GPU for it."""
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True}
    project.engine.can_run = lambda check: check.run != ("gpu",)


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    """A second registry, of another make."""
    with registry.crane(tmp_path_factory.mktemp("crane")) as address:
        yield address


@pytest.fixture
def configure(lab, monkeypatch):
    """Sets Docker's configuration, for the lab's commands and for this process."""
    original = dict(lab.env)

    def write(**settings):
        lab.env |= docker_config(lab.folder / "docker", original, settings)
        monkeypatch.setenv("DOCKER_CONFIG", lab.env["DOCKER_CONFIG"])

    monkeypatch.delenv("DOCKER_AUTH_CONFIG", raising=False)
    write()
    return write


@pytest.fixture
def helper(lab, monkeypatch):
    def install(script):
        lab.write("bin/docker-credential-lab", f"#!/bin/sh\n{script}\n")
        (lab.folder / "bin/docker-credential-lab").chmod(0o755)
        lab.env["PATH"] = f"{lab.folder / 'bin'}{os.pathsep}{lab.env['PATH']}"
        monkeypatch.setenv("PATH", lab.env["PATH"])

    return install
