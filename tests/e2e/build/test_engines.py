"""Nights on the other engines, drivers and registries that people use."""

import shlex

import pytest

from nightly.registry.repository import Repository
from sandbox import Engine
from sandbox.services import registry
from tests.helpers.cached import add_cache, night_without_the_mount
from tests.helpers.lab import statuses


@pytest.fixture
def project(lab):
    """An image with a check and a cache."""
    lab.write("checks/copy.sh", "test -s /token && echo it has a token")
    lab.app["checks"] = {"runs": {"run": "sh /checks/copy.sh", "files": "checks"}}
    add_cache(lab)
    return lab


def assert_published(lab, record):
    assert set(statuses(record).values()) == {"built"}
    for image in record["images"]:
        repository = Repository(f"{lab.registry}/{image['image']}")
        assert repository.digest("v-1") == repository.digest(f"v-1-{record['lock']['date']}") == image["digest"]
    assert [check["status"] for check in record["images"][0]["checks"]] == ["passed"]


def test_the_docker_container_driver(project):
    lab = project
    lab.add_child("test -s /token")  # this driver sees a parent only through the registry
    lab.box.container_builder(lab.name, lab.box.engine, "memory=3g", "cpu-quota=150000")
    told = "RUN --mount=type=secret,id=nightly-limits,target=/told xargs </told | grep 'cores 2 memory 3221225472'"
    lab.write("app/Dockerfile", f"{(lab.folder / 'app/Dockerfile').read_text()}\n{told}\n")
    lab.env["BUILDX_BUILDER"] = lab.name
    assert "docker-container driver" in lab.run("doctor").stdout
    record = lab.night()
    assert_published(lab, record)
    assert record["warnings"] == []
    assert [tag for tag in lab.tags("nightly-cache") if tag.startswith("layers-")]
    assert night_without_the_mount(lab, lab.box.engine)["warnings"] == []


def test_the_classic_image_store(project):
    lab = project
    with Engine(lab.folder / "classic", classic_store=True) as engine:
        lab.env = engine.env
        record = lab.night()
        assert_published(lab, record)
        assert ["cannot export a layer cache" in warning for warning in record["warnings"]] == [True]
        night_without_the_mount(lab, engine)

        lab.config["build"]["provenance"] = True
        lab.up.commit({"version.txt": "3.0\n"})
        assert "provenance" in lab.run("doctor", code=3).stdout
        refused = lab.run("build", code=3).stderr
        assert "provenance" in refused and "building on" not in refused


def test_another_registry_program(project):
    lab = project
    with registry.crane(lab.folder / "crane") as address:
        lab.config["registry"] = lab.registry = f"{address}/{lab.name}"
        first = lab.night()
        assert_published(lab, first)
        assert_published(lab, night_without_the_mount(lab, lab.box.engine))
        assert set(statuses(lab.night("--state", "another-machine")).values()) == {"reused"}

        lab.run("prune", "--keep-last", 1, "--yes")
        app = Repository(f"{lab.registry}/app")
        assert [tag for tag in app.tags() if tag.startswith("v-")] == ["v-1", "v-1-26010305"]
        assert app.digest(first["images"][0]["digest"]) is None
        assert lab.json("prune", "--keep-last", 1)["deletions"] == []


@pytest.mark.parametrize("named_by", ["DOCKER_HOST", "context"])
def test_an_engine_behind_ssh(project, named_by):
    """This `ssh` runs its command here, on the sandbox's engine."""
    lab = project
    local = shlex.quote(lab.env.pop("DOCKER_HOST"))
    script = f'until [ "$1" = engine.invalid ]; do shift; done; shift; DOCKER_HOST={local} exec sh -c "$*"'
    lab.write("bin/ssh", f"#!/bin/sh\nunset DOCKER_CONTEXT; {script}\n")
    (lab.folder / "bin/ssh").chmod(0o755)
    lab.env["PATH"] = f"{lab.folder / 'bin'}:{lab.env['PATH']}"
    if named_by == "context":
        lab.box.docker("context", "create", lab.name, "--docker=host=ssh://builder@engine.invalid")
        lab.env["DOCKER_CONTEXT"] = lab.name
        assert {finding["status"] for finding in lab.json("doctor")["checks"]} == {"ok"}
    else:
        lab.env["DOCKER_HOST"] = "ssh://builder@engine.invalid"
        assert_published(lab, lab.night())
