"""What `nightly prune` deletes, and above all what it leaves."""

import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from nightly.registry.images import RegistryImages
from nightly.registry.repository import EMPTY_CONFIG, OCI_INDEX, DeletionRefused, Manifest, Repository, placeholder
from nightly.registry.session import GhcrPackage
from sandbox import httpd
from sandbox.httpd import Answer
from tests.lab import statuses, wait_until


def new_night(lab, version, **options):
    lab.up.commit({"version.txt": f"{version}\n"})
    return lab.night(**options)["images"][0]["digest"]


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


class Packages:
    """GitHub's Packages API, for one package of a user."""

    PATH = "/users/acme/packages/container/ml%2Fapp/versions"

    def __init__(self):
        self.versions = {number: f"sha256:{number:064x}" for number in range(250)}
        self.answers_to_delete = []

    def respond(self, request):
        url = urlsplit(request.path)
        if request.headers["Authorization"] != "Bearer token-of-the-test":
            return Answer.json({"message": "Bad credentials"}, 401)
        if not url.path.startswith(self.PATH):
            return Answer.json({"message": "Not Found"}, 404)
        if request.method == "DELETE":
            if self.answers_to_delete:
                return self.answers_to_delete.pop()
            del self.versions[int(url.path.rpartition("/")[2])]
            return Answer(204)
        page = int(parse_qs(url.query).get("page", [1])[0])
        rest = [{"id": number, "name": name} for number, name in reversed(self.versions.items())][(page - 1) * 100 :]
        answer = Answer.json(rest[:100])
        if rest[100:]:
            answer.headers["Link"] = f'<http://{request.headers["Host"]}{self.PATH}?page={page + 1}>; rel="next"'
        return answer


@pytest.fixture
def packages(monkeypatch):
    api = Packages()
    with httpd.serve(api.respond) as address:
        monkeypatch.setenv("GITHUB_API_URL", f"http://{address}")
        monkeypatch.setenv("GH_TOKEN", "token-of-the-test")
        yield api


def test_ghcr_deletes_through_the_packages_api(packages, pauses):
    package = GhcrPackage("acme/ml/app")
    packages.answers_to_delete = [Answer(403, headers={"Retry-After": "60"}), Answer(502)]
    for number in (249, 3, 120, 3):
        assert package.delete(f"sha256:{number:064x}") is None
    assert set(range(250)) - set(packages.versions) == {3, 120, 249}
    assert pauses[1] > 60


def test_ghcr_refusals_are_explained(packages, monkeypatch):
    digest = packages.versions[7]
    packages.answers_to_delete = [Answer.json({"message": "more than 5000 downloads"}, 400)]
    assert "5000 downloads" in GhcrPackage("acme/ml/app").delete(digest)
    monkeypatch.setenv("GH_TOKEN", "another-token")
    assert "read:packages" in GhcrPackage("acme/ml/app").delete(digest)
    assert len(packages.versions) == 250


def test_a_tag_comes_back_if_its_placeholder_cannot_be_deleted(lab, proxy):
    lab.box.busybox(f"{lab.name}/app:old")
    digest = lab.digest("app", "old")
    proxy.at_random = lambda: 403 if proxy.seen[-1].startswith("DELETE") and proxy.count("^DELETE") == 2 else None
    with pytest.raises(DeletionRefused):
        Repository(f"{lab.registry}/app").untag("old")
    assert lab.digest("app", "old") == digest
