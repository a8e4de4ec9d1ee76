"""The main job: build, tag, fail and replay."""

import json
import os
import pty
import re
from pathlib import Path

import pytest

from tests.helpers.lab import DOCKERFILE, NO_ENGINE, places, statuses


@pytest.mark.smoke
def test_a_night_publishes_every_cell_and_can_be_replayed_elsewhere(lab):
    lab.cells(1, 2)
    lab.add_child()
    first = lab.up.git("rev-parse", "HEAD")
    done = lab.run("build", "--json", "--date", "2026-01-01T06:00+01:00", "--cell", "v-1")
    record = json.loads(done.stdout)
    assert statuses(record) == {"v-1/app": "built", "v-1/child": "built"}
    assert all(re.match(r"\d{4}-\d\d-\d\dT[\d:]{8}Z ", line) for line in done.stderr.splitlines())
    app = places(record)["v-1", "app"]
    assert app["tags"] == [f"{lab.registry}/app:v-1-26010105", f"{lab.registry}/app:v-1"]
    assert lab.digest("app", "v-1-26010105") == lab.digest("app", "v-1") == app["digest"]
    assert "compiling" in Path(app["log"]).read_text()
    (compiling,) = [step for step in app["steps"] if "RUN sh /src/build.sh" in step["name"]]
    assert not compiling["cached"] and 0 < compiling["seconds"] <= app["seconds"]
    assert any(tag.startswith("layers-app") for tag in lab.tags("nightly-cache"))

    child = f"{lab.registry}/child:v-1"
    assert lab.read(child, "/version.txt") == "1.0"
    labels = json.loads(lab.box.docker("inspect", "--format", "{{json .Config.Labels}}", child))
    assert labels["nightly.source.up.commit"] == labels["org.opencontainers.image.revision"] == first
    assert labels["nightly.base.base"] == f"{lab.base}@{record['lock']['bases'][lab.base]}"

    lab.up.commit({"version.txt": "2.0\n"})
    replayed = lab.json("build", "--night", "26010105", "--where", "n=2", "--image", "app", "--state", "elsewhere")
    assert statuses(replayed) == {"v-2/app": "built"}
    assert lab.read(f"{lab.registry}/app:v-2-26010105", "/version.txt") == "1.0"


@pytest.mark.smoke
def test_a_failed_cell_blocks_what_needs_it_and_shows_the_first_error(lab):
    lab.cells(1, 2)
    lab.add_child()
    noise = 'for i in $(seq 200); do echo "make: waiting $i"; done'
    lab.up.commit({"build.sh": f'[ $N = 1 ] || {{ echo "a.cpp:3:7: error: no member named x"; {noise}; exit 2; }}'})
    done = lab.run("build", "--json", code=1)
    record = json.loads(done.stdout)
    assert statuses(record) == {"v-1/app": "built", "v-1/child": "built", "v-2/app": "failed", "v-2/child": "blocked"}
    failed = places(record)["v-2", "app"]
    assert failed["reason"] == "a.cpp:3:7: error: no member named x"
    assert "RUN --mount=from=up" in failed["failure"]["step"]
    assert "RUN sh /src/build.sh" in failed["steps"][-1]["name"]
    assert "  | a.cpp:3:7: error" in done.stderr
    assert "make: waiting 200" in done.stderr
    assert not [tag for tag in lab.tags("app") + lab.tags("child") if tag.startswith("v-2")]


def test_a_missing_base_or_upstream_fails_only_what_uses_it(lab):
    lab.cells(1, 2)
    lab.app["bases"]["base"] = f"{lab.registry}/base:${{{{ matrix.n }}}}"
    lab.config["sources"]["gone"] = {"git": lab.up.url + "-gone"}
    lab.config["images"]["other"] = {**lab.app, "sources": ["up", "gone"], "bases": {"base": lab.base}}
    record = lab.night(code=1)
    assert statuses(record) == {"v-1/app": "built", "v-2/app": "failed", "v-1/other": "failed", "v-2/other": "failed"}
    assert f"cannot look up the base {lab.registry}/base:2" in places(record)["v-2", "app"]["reason"]
    assert "cannot resolve gone" in places(record)["v-1", "other"]["reason"]
    assert "cannot resolve gone" in lab.run("build", "--image", "other", code=3).stderr


def test_what_can_be_known_is_refused_before_anything_is_built(lab):
    lab.cells(1, 2)
    assert "cannot be reached" in lab.run("build", env=NO_ENGINE, code=3).stderr
    assert "failed" in lab.run("doctor", env=NO_ENGINE, code=3).stdout
    lab.config["build"]["secrets"] = {"token": {"env": "UNSET_TOKEN"}}
    assert "set the environment variable UNSET_TOKEN" in lab.run("build", code=2).stderr
    lab.app["tags"] = ["${{ date }}"]
    assert re.search(r"nightly.yml:\d+: cells v-1 and v-2 .* collide", lab.json("build", code=2)["error"])
    assert lab.tags("app") == [] and [name[:4] for name in lab.tags("nightly-records")] == ["run-"]


def test_an_old_buildx_is_named(lab):
    lab.write("bin/docker", "#!/bin/sh\necho github.com/docker/buildx v0.9.1 abc\n")
    (lab.folder / "bin/docker").chmod(0o755)
    done = lab.run("build", env={"PATH": f"{lab.folder}/bin:{lab.env['PATH']}"}, code=3)
    assert "buildx is too old" in done.stderr


def test_without_a_registry_images_land_in_the_engine(lab):
    del lab.config["registry"]
    lab.box.docker("pull", lab.base)
    lab.app["bases"]["base"] = f"{lab.registry}/never-pushed:1"
    lab.box.docker("tag", lab.base, lab.app["bases"]["base"])
    lab.app["tags"] = [f"{lab.name}-${{{{ cell }}}}"]
    lab.add_child()["checks"] = {"version": {"run": "grep 1.0 /version.txt"}}
    assert {finding["status"] for finding in lab.json("doctor")["checks"]} == {"ok"}
    assert set(statuses(lab.night()).values()) == {"built"}
    assert lab.read(f"child:{lab.name}-v-1", "/token") == lab.read(f"app:{lab.name}-v-1", "/token")
    assert set(statuses(lab.night()).values()) == {"reused"}
    assert lab.tags("app") == []
    assert lab.json("status")["nights"] == ["26010105", "26010205"]


def test_an_existing_dockerfile_takes_its_base_and_commit_through_args(lab):
    lab.write("app/Dockerfile", "ARG BASE\nFROM ${BASE}\nARG COMMIT\nRUN echo $COMMIT > /commit\n")
    lab.app |= {"bases": {}, "args": {"BASE": lab.base, "COMMIT": "${{ sources.up.commit }}"}}
    record = lab.night()
    assert list(record["lock"]["bases"]) == [lab.base]
    assert lab.read(f"{lab.registry}/app:v-1", "/commit") == lab.up.git("rev-parse", "HEAD")


def test_a_source_arrives_whole_with_its_submodules_and_without_git(lab):
    part = lab.repo("part")
    part.commit({"inner.txt": "one"})
    lab.up.git("submodule", "add", part.url, "third_party/part")
    lab.up.commit({".dockerignore": "*.txt\n", "stale.c": "", "build.sh": "cp -r /src /seen"})
    lab.night()
    part.commit({"inner.txt": "two"})
    lab.up.git("-C", "third_party/part", "pull", "--quiet")
    lab.up.commit({"stale.c": None})
    image = lab.night()["images"][0]["reference"]
    listed = lab.box.docker("run", "--rm", "--network=none", image, "find", "/seen", "-type", "f").split()
    assert sorted(listed) == [
        f"/seen/{name}" for name in (".gitmodules", "build.sh", "third_party/part/inner.txt", "version.txt")
    ]
    assert lab.read(image, "/seen/third_party/part/inner.txt") == "two"


def test_a_terminal_gets_a_live_view_also_from_an_awkward_folder(lab):
    lab.write("dé jà, vu/Dockerfile", DOCKERFILE + "RUN sleep 1\n")
    lab.app["context"] = "dé jà, vu"
    reader, writer = pty.openpty()
    process = lab.start("build", "--state", "é t,at", stderr=writer, env={"TERM": "xterm", "COLUMNS": "150"})
    os.close(writer)
    shown = b""
    try:
        while chunk := os.read(reader, 4096):
            shown += chunk
    except OSError:
        os.close(reader)
    assert process.wait() == 0, shown
    plain = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())
    assert re.search(r"v-1 +app +\d+\.?\d*s +\[.*\] RUN sleep 1", plain)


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
