import pytest

from sandbox.memory.project import MemoryProject


@pytest.fixture
def project(tmp_path):
    """A project on a registry and an engine in memory."""
    return MemoryProject(tmp_path / "project")
