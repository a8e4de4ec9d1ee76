"""Nights with `sign` and `mirrors`, with the real cosign and a second registry."""

import pytest

from nightly.registry.repository import Repository
from sandbox.fakes.faults import FaultyRegistry
from sandbox.services import registry
from sandbox.services.cosign import Cosign
from tests.helpers.lab import statuses


def test_signed_nights_reach_a_mirror_and_are_pruned_with_their_signatures(lab, proxy):
    cosign = Cosign(lab.folder / "cosign", lab.env)
    lab.env = cosign.env
    lab.config["sign"] = {"key": "env://COSIGN_KEY"}
    lab.config["build"]["provenance"] = True  # so that each image is an index
    with registry.crane(lab.folder / "crane") as far, FaultyRegistry(far) as mirror:
        lab.config["mirrors"] = [f"{mirror.address}/copy"]
        outage = mirror.fail(".", 403)
        first = lab.night()
        assert statuses(first) == {"v-1/app": "built"} and "mirror" in first["warnings"][0]
        old = first["images"][0]["digest"]
        written = [tag for repository, tag, _ in proxy.tagged if repository.endswith("/app")]
        assert written.index(old.replace(":", "-")) < written.index("v-1-26010105") < written.index("v-1")

        outage.times = 0
        lab.up.commit({"version.txt": "2.0\n"})
        second = lab.night()
        new = second["images"][0]["digest"]
        assert (second["warnings"], lab.night()["warnings"]) == ([], [])
        copy = Repository(f"{far}/copy/app")
        wanted = {"v-1-26010105": old, "v-1-26010205": new, "v-1-26010305": new, "v-1": new}
        assert {tag: copy.digest(tag) for tag in copy.tags() if not tag.startswith("sha256-")} == wanted
        part = copy.existing(new).children[0]["digest"]  # what a node pulls
        assert [cosign.signatures(f"{copy.name}@{digest}") for digest in (old, new, part)] == [1, 1, 1]

        lab.up.commit({"version.txt": "3.0\n"})
        unreviewed = lab.night("--scope", "pr-7")["images"][0]
        assert cosign.signatures(unreviewed["reference"]) == 0 and not copy.digest(unreviewed["digest"])

        lab.run("prune", "--keep-last", 1, "--yes")
        assert {tag for tag in copy.tags() if not tag.startswith("sha256-")} == {"v-1-26010305", "v-1"}
        assert not copy.digest(old)
    assert {tag.replace("-", ":") for tag in lab.tags("app") if tag.startswith("sha256-")} == {new, part}
    assert (lab.digest("app", old), cosign.signatures(f"{lab.registry}/app:v-1")) == (None, 1)


def test_an_image_that_cannot_be_signed_gets_no_tag(lab, proxy, steps):
    lab.env = Cosign(lab.folder / "cosign", lab.env).env
    lab.config["sign"] = {"key": "env://COSIGN_KEY"}
    refused = lab.run("build", "--date", "2025-12-31T05:00Z", env={"COSIGN_PASSWORD": "a-wrong-one"}, code=3)
    assert "COSIGN_PASSWORD" in refused.stderr
    assert steps.ran == []

    refusal = proxy.fail("PUT .*/app/manifests/sha256-", 400)
    assert "could not sign" in lab.night(code=1)["images"][0]["reason"]
    assert lab.public_tags("app") == []

    refusal.times = 0
    lab.run("build", "--failed")
    assert (steps.ran, lab.public_tags("app")[1:]) == (["1"], ["v-1", "v-1-26010105"])


@pytest.mark.parametrize("log", ["", "false"])
def test_a_rollback_signs_what_it_goes_back_to_and_asks_no_public_log(lab, log):
    cosign = Cosign(lab.folder / "cosign", lab.env)
    lab.env = cosign.env
    unsigned = lab.night()["images"][0]["reference"]
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night()
    lab.config["sign"] = {"key": "env://COSIGN_KEY"}
    # If cosign did turn to the public log, it would fail on this proxy, which nobody listens on.
    closed = {"HTTPS_PROXY": "http://127.0.0.1:1", "COSIGN_TLOG_UPLOAD": log, "COSIGN_SIGNING_CONFIG": ""}
    lab.run("rollback", "--cell", "v-1", env=closed)
    assert cosign.signatures(unsigned) == 1
