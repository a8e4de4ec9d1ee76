"""The sandbox on a machine where it cannot run an engine directly, and beside a Docker that is in use."""

import subprocess
import sys

import pytest

from sandbox import Engine, Sandbox, SandboxError
from sandbox.host import containers
from sandbox.images import stand_ins
from sandbox.services import registry
from tests.helpers.lab import NO_ENGINE, Lab, statuses

BESIDE_DOCKER0 = """
import pathlib, subprocess, sys, sandbox
subprocess.run("ip link set lo up && ip link add docker0 type bridge", shell=True, check=True)
with sandbox.Engine(pathlib.Path(sys.argv[1])):
    pass
subprocess.run(["ip", "-brief", "link"])
"""


@pytest.fixture
def users_docker(tmp_path, monkeypatch):
    """Where the sandbox would run directly, an engine with local images stands for the user's Docker."""
    if containers.why_needed():
        yield
        return
    with Engine(tmp_path / "users", classic_store=True) as engine:
        stand_ins.install(engine)
        monkeypatch.setattr(containers, "why_needed", lambda: "that needs root")
        monkeypatch.setattr(containers, "ENV", engine.env)
        monkeypatch.setattr(containers.debian, "CACHE", tmp_path / "cache")
        monkeypatch.setenv("PATH", engine.env["PATH"])
        yield


@pytest.mark.slow
def test_as_containers_it_runs_a_night_and_leaves_nothing(users_docker, tmp_path):
    with Sandbox(tmp_path / "box") as box:
        lab = Lab(box, tmp_path / "project", "contained")
        lab.app["checks"] = {"runs": {"run": "test -s /token"}}
        assert statuses(lab.night()) == {"v-1/app": "built"}
        assert "contained" in box.docker("images") and "contained" not in containers.docker("images")
        box.engine.wipe()
        assert "contained" not in box.docker("images")
        registry.collect_garbage(box.folder / "registry")
        assert lab.read(f"{lab.registry}/app:v-1", "/version.txt") == "1.0"
        listed = containers.docker("ps", "--no-trunc", "--format={{.Names}} {{.Command}}").splitlines()
        [ours] = [line.split()[0] for line in listed if str(box.folder) in line]
    left = containers.docker("ps", "--all", "--format={{.Names}}").split()
    assert ours not in left and box.engine.name not in left


def test_with_no_engine_at_all_it_says_why(box, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "why_needed", lambda: "that needs root")
    monkeypatch.setattr(containers, "ENV", box.env | NO_ENGINE)
    with pytest.raises(SandboxError, match=r"that needs root.*no running Docker"), Engine(tmp_path):
        pass


@pytest.mark.skipif(bool(containers.why_needed()), reason="only root can make a network to try this in")
def test_an_engine_spares_the_bridge_of_the_machines_own_docker(tmp_path):
    with Engine(tmp_path):  # fetches Docker, which a namespace without a network cannot
        pass
    command = ["unshare", "--net", sys.executable, "-c", BESIDE_DOCKER0, tmp_path]
    interfaces = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "docker0" in interfaces and "ns-" not in interfaces
