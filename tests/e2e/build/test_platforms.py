"""An image for several platforms is checked on each that has an engine."""

from sandbox import Engine

# The base has one platform, but its busybox runs under any name.
DOCKERFILE = """\
FROM --platform=$BUILDPLATFORM base AS files
ARG TARGETARCH
RUN echo $TARGETARCH > /architecture
FROM scratch
COPY --from=files / /
"""


def test_each_platform_runs_on_its_builders_engine_or_is_unchecked(lab):
    lab.write("app/Dockerfile", DOCKERFILE)
    del lab.app["sources"], lab.app["args"]
    lab.app["platforms"] = ["linux/amd64", "linux/386", "linux/s390x"]
    lab.app["checks"] = {"says": {"run": "cat /architecture"}, "picky": {"run": "grep -v 386 /architecture"}}
    lab.config["build"]["builders"] = [
        {"name": "default", "platforms": ["linux/amd64", "linux/s390x"]},
        {"name": lab.name, "platforms": ["linux/386"]},
    ]
    with Engine(lab.folder / "second") as second:
        lab.box.container_builder(lab.name, second)
        assert "no Docker engine runs linux/s390x" in lab.run("build", code=3).stderr
        assert lab.tags("app") == []
        for check in lab.app["checks"].values():
            check["allow-skip"] = True
        [app] = lab.night(code=1)["images"]
    assert (app["reason"], lab.public_tags("app")) == ("picky failed on linux/386: exit code 1", [])
    says = {check["platform"]: check for check in app["checks"] if check["name"] == "says"}
    assert [check["status"] for check in says.values()] == ["passed", "passed", "unchecked"]
    assert [(lab.folder / says[name]["log"]).read_text() for name in ("linux/amd64", "linux/386")] == [
        "amd64\n",
        "386\n",
    ]
