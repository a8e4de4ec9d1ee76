"""`nightly shell`, in a failed step and in a check. lanes/test_every_lane.py has it on the clusters."""

import os
import pty
import re
import shlex

import requests

from sandbox.services.engine import Engine

DOCKERFILE = """\
FROM base AS tools
RUN mkdir /tools && echo tool > /tools/one

FROM base AS build
ARG N
ARG UNSET
ENV PLACE=/src
WORKDIR /work
RUN mkdir /src && touch /src/hidden && chown 1234 /work
USER 1234
RUN --mount=from=up,target=$PLACE,rw \\
    --mount=from=tools,source=/tools/one,target=one \\
    --mount=type=cache,id=objects,target=/cache,uid=1234 \\
    --mount=type=secret,id=hub,uid=1234 --mount=type=tmpfs,target=/scratch \\
    echo "cell $N" && cp /src/version.txt /cache/object && sh /src/build.sh
COPY --from=tools /tools /later

FROM base
COPY --from=build /later /
"""
PATCH = "--- a/version.txt\n+++ b/version.txt\n@@ -1,2 +1,2 @@\n-1.0\n+1.0-patched\n end\n"


def stored(lab):
    """Every tag of the project's repositories, with its digest."""
    names = requests.get(f"http://{lab.box.registry}/v2/_catalog?n=1000", timeout=30).json()["repositories"]
    images = [name.partition("/")[2] for name in names if name.startswith(f"{lab.name}/")]
    return {(image, tag): lab.digest(image, tag) for image in images for tag in lab.tags(image)}


def test_a_failed_step_is_entered_on_a_wiped_builder_with_all_that_it_had(lab):
    lab.write("app/Dockerfile", DOCKERFILE)
    lab.write("fix.patch", PATCH)
    lab.up.commit({"version.txt": "1.0\nend\n", "build.sh": "echo 'a.cpp:1:1: error: no'; exit 3"})
    lab.config["sources"]["up"] = {"git": lab.up.url, "patches": ["fix.patch"]}
    lab.config["build"]["secrets"], lab.env["HUB"] = {"hub": {"env": "HUB"}}, "hunter2"
    lab.app["caches"] = ["objects"]
    said = lab.run("build", "--date", lab.next_date(), code=1).stdout
    assert "app in v-1 failed at [build 3/5] RUN echo " in said
    printed = shlex.split(re.search("shell: nightly (.*)", said)[1])

    # A later night has other commits and no patch, and the shell is opened on another machine.
    lab.up.commit({"version.txt": "2.0\n", "build.sh": "true"})
    del lab.config["sources"]["up"]["patches"]
    (lab.folder / "fix.patch").unlink()
    lab.night()
    lab.box.docker("buildx", "prune", "--all", "--force")
    before, images = stored(lab), lab.box.docker("images", "--quiet", "nightly-shell")
    script = """
        echo $(id -u) $PWD $N ${UNSET-unset} $(ls /src)
        echo $(head -1 /src/version.txt) $(cat one /cache/object /run/secrets/hub)
        touch /cache/mine /scratch/mine && test ! -e /later && eval "$NIGHTLY_RUN"
    """
    done = lab.run(*printed, "--state", "elsewhere", "--", "sh", "-c", script, code=3)
    assert done.stdout.splitlines() == [
        "1234 /work 1 unset build.sh version.txt",
        "1.0-patched tool 2.0 hunter2",
        "cell 1",
        "a.cpp:1:1: error: no",
    ]
    assert done.stderr.count("copying what the step mounts") == 1 and "nightly-" not in done.stderr
    assert lab.run(*printed, "--", "ls", "/cache").stdout == "object\n"
    assert (stored(lab), lab.box.docker("images", "--quiet", "nightly-shell")) == (before, images)


def test_a_step_is_found_on_a_parent_and_after_an_edit(lab):
    lab.add_child("<<END\necho from $(cat /version.txt)\nexit 4\nEND")
    lab.night(code=1)
    steps = "RUN echo edited > /version.txt\nRUN <<END\necho from $(cat /version.txt)\nEND\nRUN ls"
    lab.write("child/Dockerfile", f"FROM app\n{steps}")
    done = lab.run("shell", "v-1", "--", "sh", "-c", 'eval "$NIGHTLY_RUN"')
    assert done.stdout == "from edited\n" and "recipe has changed" in done.stderr


def test_a_person_gets_a_terminal(lab):
    lab.app["checks"] = {"works": {"run": "echo checking; exit 5"}}
    lab.night(code=1)
    ours, theirs = pty.openpty()
    shell = lab.start("shell", "v-1", stdin=theirs, stdout=theirs)
    os.close(theirs)
    seen = b""
    while b"# " not in seen:
        seen += os.read(ours, 1000)
    os.write(ours, b'test -t 0 && eval "$NIGHTLY_RUN"; exit\n')
    assert shell.wait(60) == 5 and b"checking" in os.read(ours, 10000)
    assert 'to run the check there: eval "$NIGHTLY_RUN"' in shell.stderr.read()


def test_with_no_failure_it_is_the_image_and_what_is_not_there_is_named(lab):
    lab.app["checks"] = {"works": {"run": "true"}}
    lab.night()
    assert lab.run("shell", "--", "cat", "/version.txt").stdout == "1.0\n"
    assert "did you mean 'works'" in lab.run("shell", "v-1", "--check", "work", code=2).stderr
    lab.add_child()
    lab.up.commit({"build.sh": "false"})
    lab.night(code=1)
    assert "was blocked, and has no image" in lab.run("shell", "v-1", "--image", "child", code=2).stderr


def test_under_a_hold_it_is_the_head_that_failed(lab):
    lab.config["recover"] = {"hold": "7d"}
    lab.night()
    lab.up.commit({"version.txt": "2.0\n", "build.sh": "false"})
    printed = shlex.split(re.search("shell: nightly (.*)", lab.run("build", "--date", lab.next_date()).stdout)[1])
    assert lab.run(*printed, "--", "cat", "/src/version.txt").stdout == "2.0\n"


def test_the_stage_of_one_source_among_several_is_entered(lab):
    step = "RUN --mount=from=each-source,target=/src/each-source,rw sh /src/each-source/build.sh"
    stage = f"FROM base AS each-source-wheel\nARG EACH_SOURCE_COMMIT\n{step}\n"
    lab.write("app/Dockerfile", f"{stage}FROM base\nCOPY --from=each-source-wheel /bin/sh /each-source\n")
    broken = lab.repo("fast-ops")
    commit = broken.commit({"build.sh": "exit 3"})
    lab.config["sources"]["fast-ops"] = {"git": broken.url}
    lab.app["sources"].append("fast-ops")
    lab.night(code=1)
    said = lab.run("shell", "v-1", "--", "sh", "-c", "echo $FAST_OPS_COMMIT $(ls /src)").stdout
    assert said.split()[-2:] == [commit, "fast-ops"]


def test_the_step_of_a_builder_elsewhere_is_entered_on_this_engine(lab, tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("far")) as engine:
        lab.box.remote_builder(lab.name, engine)
        lab.config["build"]["builders"] = [lab.name]
        lab.up.commit({"build.sh": "false"})
        lab.night(code=1)
        assert lab.run("shell", "--", "cat", "/src/version.txt").stdout == "1.0\n"
