"""What a release stored in a real registry is read, reused and pruned, and nothing is built again."""

import io
import subprocess
import tarfile

import pytest

from tests.helpers import ROOT, cached
from tests.helpers.lab import NO_ENGINE, statuses


@pytest.fixture(params=["bfa5722", "e097bd0"])
def old(request, lab, tmp_path_factory):
    """The environment in which `nightly` is a released one."""
    commit = request.param
    release = tmp_path_factory.mktemp("release")
    packed = subprocess.run(["git", "archive", commit, "nightly"], cwd=ROOT, capture_output=True)
    assert packed.returncode == 0, f"this test needs the commit {commit}; run `git fetch --unshallow`"
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(release, filter="data")
    old = {"PYTHONPATH": str(release)}
    assert "--registry" in lab.run("matrix", "--help", env=old).stdout  # so it is the release that runs
    return old


def test_a_cache_comes_back_after_an_upgrade(lab, old):
    cached.add_cache(lab)
    lab.night(env=old)
    assert cached.night_without_the_mount(lab, lab.box)["warnings"] == []


def test_after_an_upgrade(lab, steps, old):
    lab.add_child()
    lab.app["checks"] = {"works": {"run": "echo all is well"}}
    first = lab.night(env=old)["images"][0]["digest"]
    lab.up.commit({"version.txt": "2.0\n"})
    second = lab.night(env=old)

    third = lab.night("--state", "elsewhere", env=NO_ENGINE)
    assert set(statuses(third).values()) == {"reused"} and third["images"][0]["checks"][0]["remembered"]
    assert [image["digest"] for image in third["images"]] == [image["digest"] for image in second["images"]]
    assert lab.json("build", "--night", "26010105", env=NO_ENGINE)["images"][0]["digest"] == first
    assert lab.json("status")["cells"][0]["nights"] == {"26010105": "built", "26010205": "built", "26010305": "reused"}
    assert "all is well" in lab.run("logs", "v-1", "--night", "26010205", "--state", "elsewhere").stdout

    lab.run("prune", "--keep-last", 2, "--yes")
    assert lab.public_tags("app") == ["v-1", "v-1-26010205", "v-1-26010305"] and not lab.digest("app", first)
    assert not [name for name in lab.tags("nightly-records") if "26010105" in name]
    assert steps.ran == ["1", "1"]
