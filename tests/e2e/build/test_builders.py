import pytest
import requests

from sandbox.services.engine import Engine
from tests.helpers.lab import ACCEPT, places, statuses, wait_until

# The base has one platform, but its busybox runs under either name.
ANY_PLATFORM = """\
FROM --platform=linux/amd64 base AS files
FROM scratch
COPY --from=files / /
ARG TARGETARCH
RUN --mount=from=up,target=/src sh /src/build.sh
"""


@pytest.fixture
def second(lab, tmp_path):
    """Another engine, which buildx knows by the lab's name and reaches through the `remote` driver."""
    with Engine(tmp_path / "second") as engine:
        lab.box.remote_builder(lab.name, engine)
        yield engine


def builders(record):
    return {image["cell"]: [span["lane"] for span in image["spans"]] for image in record["images"]}


def manifests(lab, tag):
    url = f"http://{lab.box.registry}/v2/{lab.name}/app/manifests/{tag}"
    return requests.get(url, headers={"Accept": ACCEPT}, timeout=30).json().get("manifests", [])


def architectures(lab, tag):
    return sorted(child["platform"]["architecture"] for child in manifests(lab, tag))


def test_builds_go_to_their_warm_builder_and_survive_its_death(lab, second):
    local, remote = "build:default", f"build:{lab.name}"
    lab.cells(1, 2)
    lab.config["build"]["builders"] = ["default", lab.name]
    first = builders(lab.night())
    assert sorted(first.values()) == [[local], [remote]]
    far = next(cell for cell, lanes in first.items() if lanes == [remote])

    # Alone, and with both free, a cold build would take the first of the list.
    lab.up.commit({"version.txt": "1.1\n"})
    assert builders(lab.night("--cell", far)) == {far: [remote]}

    lab.up.commit({"build.sh": "echo started-$N; sleep 3\n"})
    night = lab.start("build", "--date", lab.next_date())
    logs = lab.folder / ".nightly/logs/26010305"
    on_remote = f"--builder={lab.name}"
    wait_until(lambda: any(on_remote in (t := p.read_text()) and "started-" in t for p in logs.glob("*/*.log")))
    second.kill()
    _, err = night.communicate()
    assert night.returncode == 0, err
    assert f"the builder {lab.name} died" in err
    assert {"v-1-26010305", "v-2-26010305"} <= set(lab.tags("app"))
    assert lab.digest("app", far) == lab.digest("app", f"{far}-26010305")


def test_a_builder_that_is_not_there_at_the_start_is_left_out(lab):
    lab.config["build"]["builders"] = ["absent"]
    assert "the builder absent cannot be reached" in lab.run("build", code=3).stderr
    lab.config["build"]["builders"].append("default")
    record = lab.night()
    assert builders(record) == {"v-1": ["build:default"]}
    assert "the builder absent cannot be reached" in record["warnings"][0]


def test_platforms_are_merged_and_never_tagged_incomplete(lab, second):
    lab.write("app/Dockerfile", ANY_PLATFORM)
    lab.app["platforms"] = ["linux/amd64", "linux/386"]
    lab.config["build"]["builders"] = ["default", {"name": lab.name, "platforms": ["linux/386"]}]
    assert sorted(builders(lab.night())["v-1"]) == ["build:default", f"build:{lab.name}"]
    assert architectures(lab, "v-1") == ["386", "amd64"]
    whole = lab.digest("app", "v-1")

    lab.up.commit({"build.sh": "test $TARGETARCH != 386\n"})
    assert statuses(lab.night(code=1)) == {"v-1/app": "failed"}
    assert lab.public_tags("app") == ["v-1", "v-1-26010105"]
    assert lab.digest("app", "v-1") == whole
    step = lab.run("logs", "v-1", "--failed-step").stdout
    assert "linux/386 #" in step and "linux/amd64 #" not in step


def test_provenance_is_a_switch(lab):
    plain = places(lab.night())["v-1", "app"]
    assert "unknown" not in architectures(lab, "v-1")
    lab.config["build"]["provenance"] = True
    assert places(lab.night())["v-1", "app"]["key"] != plain["key"]
    attached = [child.get("annotations", {}).get("vnd.docker.reference.type") for child in manifests(lab, "v-1")]
    assert "attestation-manifest" in attached
