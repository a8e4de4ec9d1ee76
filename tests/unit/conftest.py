import pytest

from sandbox import gitserver
from sandbox.memory.project import MemoryProject
from tests.recovering import Recovering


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
