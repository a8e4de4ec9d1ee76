import json

from nightly.registry.repository import Repository
from tests.helpers.lab import statuses


def test_nights_on_a_registry_with_every_habit_at_once(lab, proxy, configure, helper):
    proxy.auth, proxy.token_uses, proxy.missing, proxy.page, proxy.tells_digests = "token", 6, 401, 2, False
    proxy.immutable = r"^v-1-\d+$|^nightly-key-"
    helper(f"echo '{json.dumps({'Username': proxy.user, 'Secret': proxy.password})}'")
    configure(credHelpers={proxy.address: "lab"})
    lab.config["registry"] = lab.registry.upper()
    lab.config["build"]["provenance"] = True
    lab.app["checks"] = {"runs": {"run": "test -s /token"}}
    lab.add_child()

    first = lab.night()
    assert statuses(first) == {"v-1/app": "built", "v-1/child": "built"}
    assert first["warnings"] == []
    app = first["images"][0]
    assert app["tags"] == [f"{lab.registry}/app:v-1-26010105", f"{lab.registry}/app:v-1"]
    index = Repository(f"{lab.box.registry}/{lab.name}/app").existing(app["digest"])
    assert "unknown" in [child["platform"]["os"] for child in index.children]
    assert [digest for _, tag, digest in proxy.tagged if tag == app["own_tag"]] == [app["digest"]]  # one push
    assert app["size"] > 100_000  # of the image, not of its attestation

    assert set(statuses(lab.json("build", "--night", "26010105")).values()) == {"reused"}
    assert lab.digest("app", "v-1") == lab.digest("app", "v-1-26010105") == app["digest"]
    assert proxy.count("tags/list.*last=")


def test_basic_auth_and_a_refused_login(lab, proxy, configure, steps):
    proxy.auth, proxy.missing = "basic", 403
    configure(auths={proxy.address: {"username": proxy.user, "password": "not-the-password"}})
    refused = lab.run("build", code=3)
    assert f"docker login {proxy.address}" in refused.stderr
    assert "not-the-password" not in refused.stderr
    assert steps.ran == []

    configure(auths={proxy.address: {"auth": proxy.login}})
    assert statuses(lab.night()) == {"v-1/app": "built"}


def test_a_dated_tag_of_another_image_is_refused_before_building(lab, steps):
    lab.box.busybox(f"{lab.name}/app:v-1-26010105", marker="foreign")
    foreign = lab.digest("app", "v-1-26010105")
    date = lab.next_date()
    [image] = lab.json("build", "--date", date, code=1)["images"]
    assert "already names another image" in image["reason"]
    assert (steps.ran, lab.digest("app", "v-1-26010105"), lab.digest("app", "v-1")) == ([], foreign, None)

    [image] = lab.json("build", "--date", date, "--force")["images"]
    assert lab.digest("app", "v-1-26010105") == image["digest"] != foreign


def test_where_no_tag_can_change_dated_images_still_come_out(lab, proxy):
    proxy.immutable = "."
    del lab.app["moving-tags"]
    lab.night()
    lab.up.commit({"version.txt": "2.0\n"})
    second = lab.night()
    assert lab.digest("app", "v-1-26010205") == second["images"][0]["digest"]
    assert any("layer cache" in warning for warning in second["warnings"])
    assert lab.json("build", "--failed")["images"] == []  # so the record is whole
