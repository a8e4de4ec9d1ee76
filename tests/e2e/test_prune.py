import threading

import pytest

from nightly.registry.images import RegistryImages
from nightly.registry.repository import EMPTY_CONFIG, OCI_INDEX, Manifest, Repository, placeholder
from tests.helpers.lab import statuses, wait_until


def new_night(lab, version, **options):
    lab.up.commit({"version.txt": f"{version}\n"})
    return lab.night(**options)["images"][0]["digest"]


@pytest.mark.smoke
def test_prune_spares_all_that_is_kept_or_not_its_own(lab, proxy):
    assert "say what to keep" in lab.run("prune", code=2).stderr
    lab.config["build"]["provenance"] = True  # so that every image is an index
    lab.cells(1, 2)
    plain = new_night(lab, 1)
    lab.cells(1)
    released, wrapped, last_good = (new_night(lab, version) for version in (2, 3, 4))
    lab.night()  # shares the last good digest
    lab.up.commit({"build.sh": "false"})
    lab.night(code=1)

    images = RegistryImages(f"{lab.box.registry}/{lab.name}")
    app = images.repository("app")
    images.tag("app", released, "release")
    app.put_manifest("bundle", Manifest.of(OCI_INDEX, manifests=app.existing(wrapped).children[:1]))
    lab.box.busybox(f"{lab.name}/app:v-1-25010105", marker="only looks like ours")
    doomed = [plain, *images.children("app", plain), wrapped, images.children("app", wrapped)[1]]
    before = lab.tags("app")
    lab.config["retention"] = {"keep-last": 1}
    proxy.seen.clear()  # the nights have deleted the layer caches that they overwrote

    listed = lab.json("prune")["deletions"]
    assert {entry["kind"] for entry in listed} == {"tag", "image", "cache", "record", "logs"}
    assert all(entry["why"] and not entry["deleted"] for entry in listed)
    assert (lab.tags("app"), proxy.count("^DELETE")) == (before, 0)

    proxy.refuses_deletion = True
    assert lab.run("prune", "--yes", code=1).stderr.count("refuses deletion") == 1
    assert (lab.tags("app"), proxy.count("^DELETE")) == (before, 1)
    assert lab.digest("app", "v-1-26010205") == released

    proxy.refuses_deletion, proxy.page = False, 3
    lab.run("prune", "--yes")
    kept = ["bundle", "release", "v-1", "v-1-25010105", "v-1-26010505", "v-2", "v-2-26010105"]
    assert lab.public_tags("app") == kept
    assert len(lab.tags("app")) == len(kept) + 2  # the keys of the two last good images
    assert (lab.digest("app", "release"), lab.digest("app", "v-1")) == (released, last_good)
    for tag in kept:
        assert all(lab.digest("app", child) for child in images.children("app", lab.digest("app", tag)))
    assert [digest for digest in doomed if lab.digest("app", digest)] == []
    nights = ["26010105", "26010505", "26010605"]
    assert [tag[5:] for tag in lab.tags("nightly-records") if tag.startswith("lock-")] == nights
    assert {folder.name for folder in (lab.folder / ".nightly/logs").iterdir()} <= set(nights)
    assert lab.json("prune")["deletions"] == []


def test_prune_beside_a_running_night_and_after_a_broken_prune(lab, proxy, steps):
    lab.cells(1, 2)
    digest = new_night(lab, 1)
    lab.night()
    lab.night()
    # A replay of the first night is still at work on another machine.
    gate = steps.held["check"] = threading.Event()
    lab.app["checks"] = {"waits": {"run": steps.call("check")}}
    running = lab.start("build", "--night", "26010105", "--cell", "v-1", "--state", "another-machine")
    wait_until(lambda: "check" in steps.ran)
    assert "held by" in lab.run("prune", "--keep-last", 1, "--yes", "--state", "another-machine", code=3).stderr

    # One tag is as a prune leaves it when killed, and one cannot be moved, so cannot be dropped.
    app = Repository(f"{lab.box.registry}/{lab.name}/app")
    app.put_blob(EMPTY_CONFIG, "")
    app.put_manifest("v-2-26010205", placeholder("v-2-26010205"))
    proxy.immutable = "v-1-26010205"
    lab.cells(1)
    deletions = lab.json("prune", "--keep-last", 1, "--yes", code=1)["deletions"]
    assert {entry["kind"] for entry in deletions if not entry["deleted"]} == {"tag", "record"}
    assert lab.public_tags("app") == [
        *("v-1", "v-1-26010105", "v-1-26010205", "v-1-26010305"),
        *("v-2", "v-2-26010105", "v-2-26010305"),
    ]
    assert lab.digest("app", "v-1-26010205") == digest
    assert [entry["deleted"] for entry in deletions if entry["kind"] == "cache"] == [True]
    assert len(lab.tags("nightly-cache")) == 1  # that of the cell that is left
    gate.set()
    assert running.wait(60) == 0


def test_prune_with_no_push_leaves_the_registry_alone(lab):
    lab.config["images"] = {lab.name: lab.app}
    for version in (1, 2):
        lab.up.commit({"version.txt": str(version)})
        lab.night()
        lab.night("--no-push")
    pushed = lab.tags(lab.name)
    lab.run("prune", "--no-push", "--keep-last", 1, "--yes")
    local = lab.box.docker("image", "ls", "--format", "{{.Tag}}", lab.name).split()
    assert [tag for tag in local if tag.startswith("v-1-")] == ["v-1-26010405"]
    assert lab.tags(lab.name) == pushed


def test_prune_without_a_registry(lab):
    del lab.config["registry"]
    lab.config["images"] = {lab.name: lab.app}
    new_night(lab, 1)
    new_night(lab, 2)
    lab.run("prune", "--keep-days", 1, "--yes")
    tags = lab.box.docker("image", "ls", "--format", "{{.Tag}}", lab.name).split()
    assert sorted(tag[:12] for tag in tags) == ["nightly-key-", "v-1", "v-1-26010205"]
    assert statuses(lab.night()) == {f"v-1/{lab.name}": "reused"}


def test_a_night_that_reuses_an_image_while_its_deletion_is_under_way_keeps_it(lab, proxy):
    lab.config["build"]["provenance"] = True  # so that the image is an index
    first = lab.up.git("rev-parse", "HEAD")
    digest = lab.night()["images"][0]["digest"]
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night()
    deleting, go_on = threading.Event(), threading.Event()

    def hold_the_deletion():
        if proxy.seen[-1].startswith("DELETE") and not deleting.is_set():
            deleting.set()
            go_on.wait(50)

    proxy.at_random = hold_the_deletion
    pruning = lab.start("prune", "--keep-last", 1, "--yes", "--state", "elsewhere")
    assert deleting.wait(90)
    lab.config["registry"] = f"{lab.box.registry}/{lab.name}"
    assert statuses(lab.night("--ref", f"up={first}", "--publish")) == {"v-1/app": "reused"}
    go_on.set()
    assert pruning.wait(90) == 0, pruning.stderr.read()
    assert lab.digest("app", "v-1") == lab.digest("app", "v-1-26010305") == digest
    assert lab.read(f"{lab.box.registry}/{lab.name}/app:v-1", "/version.txt") == "1.0"
