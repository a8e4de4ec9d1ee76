"""What a project with many images needs: one repository, secrets and networks by image, and a mirror for bases."""

from tests.lab import statuses


def test_two_images_share_a_repository_and_differ_in_their_secrets_and_network(lab):
    lab.write("token", "a-long-enough-secret")
    lab.config["build"] = {"network": "host", "secrets": {"token": {"file": "token"}}}
    host = lab.box.registry
    reaches = f"wget -q -O /dev/null http://{host}/v2/"
    lab.write("app/Dockerfile", f"FROM docker.io/acme/base:1\nRUN --mount=type=secret,id=token,required {reaches}\n")
    lab.box.busybox(f"{lab.name}/hub/acme/base:1", marker=lab.name)
    lab.config["build"]["pull-through"] = {"docker.io": f"{host}/{lab.name}/hub"}
    del lab.app["bases"], lab.app["sources"], lab.app["args"]
    lab.app |= {"repository": "ml", "tags": ["app-${{ strftime('%Y-%m-%d') }}"], "moving-tags": ["app"]}
    child = lab.add_child(f"--mount=type=secret,id=token test ! -e /run/secrets/token && ! {reaches}")
    child |= {
        "repository": "ml",
        "secrets": [],
        "network": "none",
        "tags": ["child-${{ date }}"],
        "moving-tags": ["app"],
    }
    assert "both have the tag app" in lab.run("build", code=2).stderr

    child["moving-tags"] = ["child"]
    assert set(statuses(lab.night()).values()) == {"built"}
    assert set(statuses(lab.night()).values()) == {"reused"}
    lab.run("prune", "--keep-last", 1, "--yes")
    assert lab.public_tags("ml") == ["app", "app-2026-01-02", "child", "child-26010205"]


def test_a_recipe_is_told_the_size_that_its_cache_may_have(lab):
    mounts = "--mount=type=cache,id=ccache,target=/ccache --mount=type=secret,id=nightly-max-size-ccache"
    lab.write("app/Dockerfile", f"FROM base\nRUN {mounts} cp /run/secrets/nightly-max-size-ccache /size\n")
    del lab.app["sources"], lab.app["args"]
    lab.app["caches"], lab.config["caches"] = ["ccache"], {"ccache": {"max-size": "50GB"}}
    assert lab.read(lab.night()["images"][0]["reference"], "/size") == "50000000000"
