"""Nothing of a build reaches caches or records that anyone can read."""

import pytest

from sandbox.fakes.faults import docker_config
from sandbox.host import programs
from sandbox.host.process import run


def log_in(lab, proxy, public, auth="basic"):
    proxy.auth, proxy.public = auth, public
    lab.env |= docker_config(lab.folder / "docker", lab.env, {"auths": {proxy.address: {"auth": proxy.login}}})


def tags_written(proxy):
    return [tag for _, tag, _ in proxy.tagged if ":" not in tag]


@pytest.mark.parametrize("auth", ["basic", "token"])
@pytest.mark.parametrize("public", ["nightly-cache", "nightly-records", "elsewhere/nightly-cache"])
def test_a_first_night_is_refused_where_a_push_makes_a_public_repository(lab, proxy, public, auth):
    log_in(lab, proxy, f"^{lab.name}/{public}$", auth)
    proxy.missing = 401
    if "/" in public:
        lab.config["storage"] = f"{lab.registry}/elsewhere"
    assert f"anyone can read {lab.registry}/{public}" in lab.run("build", code=2).stderr
    assert tags_written(proxy) == []


def test_neither_a_verdict_nor_the_doctor_passes_public_storage(lab, proxy):
    log_in(lab, proxy, "records")
    lab.run("resolve", "-o", "lock.json")
    assert "anyone can read" in lab.run("verdict", "--lock", "lock.json", code=2).stderr
    assert tags_written(proxy) == []
    assert "anyone can read" in lab.run("doctor", code=2).stdout


def test_public_images_go_with_private_storage_or_with_leave(lab, proxy):
    log_in(lab, proxy, f"^{lab.name}/(?!inside/)")
    lab.config["storage"] = f"{lab.registry}/inside"
    lab.night()
    assert lab.public_tags("app") == ["v-1", "v-1-26010105"]
    assert lab.tags("nightly-cache") == []
    assert lab.tags("nightly-records") == ["home-registry"]  # it says only where the records are
    assert [tag.partition("-")[0] for tag in lab.tags("inside/nightly-cache")] == ["layers"]

    proxy.public = "."  # a night that builds nothing still stores a lock
    assert "anyone can read" in lab.run("build", code=2).stderr
    lab.config["allow-public-storage"] = True
    lab.night()
    assert lab.json("status")["nights"] == ["26010105", "26010205"]


@pytest.mark.parametrize(("name", "storage"), [("wheels", ""), ("wheels", "/private"), ("nightly", "/private")])
def test_a_colleague_with_only_the_registry_finds_the_records(lab, tmp_path_factory, name, storage):
    def status(**options):
        return lab.json("status", "--registry", lab.registry, cwd=tmp_path_factory.mktemp("colleague"), **options)

    lab.config |= {"name": name, "storage": lab.registry + storage}
    lab.night()
    assert status()["cells"][0]["nights"] == {"26010105": "built"}
    if not storage:
        lab.config["name"] = "another"
        lab.night()
        assert "has the projects another, wheels" in status(code=2)["error"]


def test_a_new_storage_needs_the_records_copied(lab):
    lab.night()
    lab.config["storage"] = f"{lab.registry}/new"
    assert "Copy them first" in lab.run("build", code=2).stderr


def test_a_change_of_storage_is_refused_until_the_records_are_copied_and_so_is_going_back(lab):
    lab.config["storage"] = old = f"{lab.registry}/old"
    lab.night()
    lab.config["storage"] = new = f"{lab.registry}/new"
    for command in (["build"], ["rollback", "--cell", "v-1"], ["prune", "--keep-last", 1, "--yes"]):
        assert "Copy them first" in lab.run(*command, code=2).stderr
    run(programs.find("crane"), "copy", "--all-tags", f"{old}/nightly-records", f"{new}/nightly-records")
    assert lab.night()["images"][0]["status"] == "reused"
    lab.config["storage"] = old
    assert f"are in {new}/nightly-records" in lab.run("build", code=2).stderr
    lab.config |= {"storage": new, "registry": f"{lab.registry}/other"}
    assert f"are those of {lab.registry}," in lab.run("build", code=2).stderr


def test_another_registry_touches_neither_the_records_nor_the_mirrors(lab):
    lab.config |= {"storage": f"{lab.registry}/inside", "mirrors": [f"{lab.registry}/mirror"]}
    real = lab.night()["images"][0]["digest"]
    records = lab.tags("inside/nightly-records")
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night("--registry", f"{lab.registry}/scratch")
    assert (lab.tags("inside/nightly-records"), lab.digest("mirror/app", "v-1")) == (records, real)
    lab.run("prune", "--keep-last", 1, "--yes")
    assert lab.digest("app", "v-1-26010105") == real
