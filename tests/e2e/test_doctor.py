"""`nightly doctor` fails wherever a night would."""

import pytest

from sandbox.fakes.faults import FaultyRegistry
from sandbox.services.cosign import Cosign


def failures(lab, *arguments):
    found = lab.json("doctor", *arguments, code=3)["checks"]
    return [(finding["check"], finding["detail"]) for finding in found if finding["status"] != "ok"]


def test_doctor_and_the_night_warn_of_a_copied_recipe_that_is_known_to_be_wrong(lab):
    lab.write("app/common/compile.sh", "export CCACHE_DIR=/ccache CCACHE_MAXSIZE=20G CCACHE_COMPILERCHECK=content\n")
    found = {finding["check"]: finding["detail"] for finding in lab.json("doctor")["checks"]}
    (warning,) = lab.night()["warnings"]
    assert "stale CUDA code" in warning and warning in found["configuration"]


def test_a_registry_that_takes_uploads_but_no_manifest(lab, proxy):
    proxy.fail("PUT .*/nightly-records/manifests/", 400)
    [(check, detail)] = failures(lab)
    assert check == "push" and "nightly-records" in detail


def test_immutable_tags_fail_only_a_project_with_moving_tags(lab, proxy):
    proxy.immutable = "."
    assert ["The tag is immutable" in detail for _, detail in failures(lab)] == [True, True]
    del lab.app["moving-tags"]
    lab.run("doctor")
    assert lab.tags("app") == lab.tags("nightly-records") == []


def test_where_nothing_can_be_deleted_no_tag_is_left_among_the_images(lab, proxy):
    proxy.refuses_deletion = True
    assert "refuses deletion" in lab.run("doctor").stdout
    assert lab.tags("app") == []


def test_what_the_machine_lacks_is_named(lab):
    lab.app["platforms"] = ["linux/riscv64"]
    lab.config["build"]["builders"] = ["default"]
    lab.config["sign"] = {"key": "env://NO_SUCH_KEY"}
    lab.env = Cosign(lab.folder / "cosign", lab.env).env
    with FaultyRegistry(lab.box.registry) as mirror:
        mirror.fail(".", 403)
        lab.config["mirrors"] = [f"{mirror.address}/{lab.name}"]
        found = dict(failures(lab))
    assert found.keys() == {"platforms", "sign", "mirror"}
    assert "linux/riscv64" in found["platforms"] and "NO_SUCH_KEY" in found["sign"]


@pytest.mark.parametrize("allow_skip", [False, True])
def test_a_check_that_needs_a_gpu(lab, allow_skip):
    lab.config["lanes"] = {"gpu": {"gpus": "all"}}
    lab.app["checks"] = {"cuda": {"run": "true", "lane": "gpu", "allow-skip": allow_skip}}
    fails = not allow_skip
    assert ("the check cuda needs a GPU" in lab.run("doctor", code=3 * fails).stdout) == fails
    assert "nightly-doctor" not in lab.box.docker("images")
    assert f"{lab.name}/nightly-cache" not in lab.box.docker("images")
