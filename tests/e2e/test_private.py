"""A private source stays out of a registry that anyone can read."""

from dataclasses import replace

from sandbox import githttp, httpd
from sandbox.faults import docker_config


def test_a_private_source_needs_a_private_place_for_its_layers(lab, proxy):
    def respond(request):
        if "/private/" in request.path and not request.headers.get("Authorization"):
            return httpd.Answer(401, b"", {"WWW-Authenticate": 'Basic realm="git"'})
        return githttp.respond(lab.up.path.parent, replace(request, path=request.path.replace("/private/", "/")))

    proxy.auth, proxy.public = "basic", f"^{lab.name}/(?!inside/)"
    lab.env |= docker_config(lab.folder / "docker", lab.env, {"auths": {proxy.address: {"auth": proxy.login}}})
    with httpd.serve(respond) as host:
        lab.config["sources"]["up"]["git"] = f"http://me:hunter2-of-git@{host}/private/{lab.up.path.name}"
        assert "set `storage`" in lab.run("build", code=2).stderr
        assert proxy.tagged == []

        lab.config["storage"] = f"{lab.registry}/inside"
        lab.night()
        assert lab.public_tags("app") == ["v-1", "v-1-26010105"]
        assert lab.tags("nightly-cache") == lab.tags("nightly-records") == []
        assert [tag.partition("-")[0] for tag in lab.tags("inside/nightly-cache")] == ["layers"]
        assert lab.json("status")["nights"] == ["26010105"]

        del lab.config["storage"]
        lab.config["sources"]["up"]["git"] = f"http://{host}/{lab.up.path.name}"
        lab.up.commit({"version.txt": "2.0"})
        lab.night()
        lab.config["storage"] = f"{lab.registry}/inside/new"
        assert "Copy them first" in lab.run("build", code=2).stderr
