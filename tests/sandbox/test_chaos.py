import pytest

from nightly.registry.images import RegistryImages
from sandbox.fakes.faults import FaultyRegistry
from sandbox.fakes.steps import counting
from sandbox.stress import chaos
from sandbox.stress.chaos_project import Broken, Project


def test_a_few_nights_of_faults_and_kills(box, tmp_path):
    tally = chaos.nights(box, tmp_path, 2, seed="1")
    assert tally["nights"] == 2
    assert tally["ended by SIGKILL"] + tally["ended by SIGTERM"] > 0
    assert tally["faults injected"] > 0


def test_the_audits_notice_each_broken_promise(box, tmp_path):
    with FaultyRegistry(box.registry) as proxy, counting() as steps:
        project = Project(box, tmp_path, proxy, steps)
        project.expect("26010105")
        arguments = ["--date", "2026-01-01T05:00Z", "--cell", "v-1"]
        with project.running(arguments) as process:
            assert process.wait() == 0
        with pytest.raises(Broken, match="lost image: app:v-2"):
            project.audit_night("26010105")
        with pytest.raises(Broken, match="repeated"), project.running([*arguments, "--force", "--image=app"]) as again:
            again.wait()
        with pytest.raises(Broken, match="was moved"):
            project.audit_tags()
        repository, _, digest = next(entry for entry in proxy.tagged if entry[0].endswith("/child"))
        RegistryImages(proxy.address).tag(repository, digest, "v-2")
        with pytest.raises(Broken, match="child:v-2 was put on app-1-v-1"):
            project.audit_tags()
