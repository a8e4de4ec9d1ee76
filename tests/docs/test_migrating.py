"""A repository shaped like ml-containers moves in with the YAML and the commands of docs/migrating.md."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nightly.config.load import load
from nightly.plan.planner import Planner
from sandbox.fakes.httpd import Answer, serve
from tests.helpers import ROOT
from tests.helpers.lab import places

PAGE = (ROOT / "docs/migrating.md").read_text()
# The base images have no git, so a loopback server stands for the forge that the Dockerfile clones from.
TORCH = """\
ARG BUILDER_BASE_IMAGE="nvidia/cuda:12.6.3-devel-ubuntu22.04"
ARG FINAL_BASE_IMAGE="nvidia/cuda:12.6.3-base-ubuntu22.04"
ARG BUILD_TORCH_VERSION="2.7.0"

FROM alpine/git:2.47.2 AS fetcher
COPY --chmod=755 <<-"END" /fetch
\t#!/bin/sh
\twget -qO "/$1" "http://FORGE/$1/v$2" || wget -qO "/$1" "http://FORGE/$1/$2"
END

FROM fetcher AS fetched
ARG BUILD_TORCH_VERSION BUILD_TORCH_VISION_VERSION BUILD_TORCH_AUDIO_VERSION
RUN /fetch pytorch "$BUILD_TORCH_VERSION" && /fetch vision "$BUILD_TORCH_VISION_VERSION" && \\
    /fetch audio "$BUILD_TORCH_AUDIO_VERSION"

FROM ${BUILDER_BASE_IMAGE} AS toolchain
COPY --link --from=common --chmod=755 compile.sh /
FROM toolchain AS toolchain-arm64
FROM toolchain AS toolchain-amd64
FROM toolchain-${TARGETARCH} AS builder
ARG BUILD_CXX11_ABI=""
RUN --mount=type=bind,from=fetched,target=/src,rw \\
    --mount=type=cache,target=/ccache \\
    /compile.sh /src/pytorch /src/vision /src/audio

FROM ${FINAL_BASE_IMAGE}
COPY --from=builder /built /built
COPY --from=torch-common --chmod=755 python3 /bin/
"""
FILES = {
    "common/compile.sh": '#!/bin/sh\necho $(cat "$@") abi$BUILD_CXX11_ABI | tee /ccache/object > /built\n',
    "torch-common/python3": "#!/bin/sh\ntest -s /built\n",
    "torch-extras/Dockerfile": "ARG BASE_IMAGE\nFROM ${BASE_IMAGE}\nCOPY --from=common compile.sh /extras\n",
    ".github/configurations/torch-base.yml": re.search(r"```yaml\n(cuda:.*?)```", PAGE, re.DOTALL)[1],
    ".github/configurations/torch-nccl.yml": re.search(r"```yaml\n(# torch-nccl.*?)```", PAGE, re.DOTALL)[1],
}
RELEASES = {"pytorch": ["2.8.0", "2.9.1"], "vision": ["0.24.1"], "audio": ["2.9.1"]}


def from_the_page(name):
    return re.search(rf"```yaml\n(# {name}\n.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def upstreams(lab):
    repos = {name: lab.repo(name) for name in RELEASES}
    for name, repo in repos.items():
        for version in RELEASES[name]:
            repo.commit({"version.txt": f"{version}a0\n", "code": f"{name}-{version}\n"})
            repo.git("tag", f"v{version}")
        repo.commit({"version.txt": "3.0a0+dev\n", "code": f"{name}-head\n"})

    def forge(request):
        _, name, ref = request.path.split("/")
        shown = subprocess.run(["git", "show", f"{ref}:code"], cwd=repos[name].path, capture_output=True)
        return Answer(404 if shown.returncode else 200, shown.stdout)

    with serve(forge) as host:
        lab.write("torch/Dockerfile", TORCH.replace("FORGE", host))
        yield repos


def move_in(lab):
    """Writes the repository and the page's two files, and stocks the mirror with the bases."""
    for path, text in FILES.items():
        lab.write(path, text)
    lab.write("page.yml", from_the_page("nightly.yml"))
    mirrors = from_the_page("mirrors.yml").replace("mirror.example.com", lab.registry)
    lab.write("mirrors.yml", mirrors.replace("https://git.example.com/", lab.up.url.removesuffix("up")))
    lab.config = {"registry": lab.registry, "build": {"network": "host"}}
    lab.save()
    lab.env["NIGHTLY_CONFIG"] = "page.yml:mirrors.yml:nightly.yml"
    project = load([lab.folder / name for name in lab.env["NIGHTLY_CONFIG"].split(":")])
    assert all(source.git.startswith("git://127.0.0.1") for source in project.config.sources.values())
    for base in Planner(project, lab.folder / ".nightly").offline().base_references:
        assert base.startswith(lab.registry)
        lab.box.busybox(base.partition("/")[2], marker=lab.name)


def shell(lab, script):
    env = lab.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{lab.env['PATH']}"}
    done = subprocess.run(["sh", "-ec", script], cwd=lab.folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_releases_and_nightlies_build_from_unchanged_dockerfiles(lab, upstreams):
    move_in(lab)
    commit = "git -c user.name=a -c user.email=a@example.invalid -c commit.gpgsign=false commit -q --allow-empty -m a"
    revision = shell(lab, f"git init -q && {commit} && git rev-parse --short HEAD")

    shell(lab, "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)))

    base, nccl = "base-cuda12.8.1-ubuntu2{}.04", "nccl-cuda12.8.1-ubuntu24.04-nccl2.27.3-1"
    release = f"{base.format(2)}-torch2.9.1-vision0.24.1-audio2.9.1"
    older = f"{nccl}-torch2.8.0-vision0.24.1-audio2.9.1"
    built = {
        f"torch-extras:{release}": "pytorch-2.9.1 vision-0.24.1 audio-2.9.1 abi1",
        f"torch:{older}": "pytorch-2.8.0 vision-0.24.1 audio-2.9.1 abi1",
        f"nightly-torch-extras:{nccl}": "pytorch-head vision-head audio-head abi1",
    }
    assert {name: lab.read(f"{lab.registry}/{name}", "/built") for name in built} == built
    assert lab.digest("nightly-torch", base.format(4)) and not lab.digest("nightly-torch", base.format(2))
    dated = rf"{revision}-(\d{{8}})-{nccl}-torch3.0a0_dev-vision3.0a0_dev-audio3.0a0_dev"
    date = max(found[1] for tag in lab.tags("nightly-torch") if (found := re.fullmatch(dated, tag)))

    # A replay takes the revision from the lock, and a new commit builds only the nightlies again.
    head = upstreams["pytorch"].commit({"code": "moved\n"})
    replay = lab.json("plan", "--night", date)
    assert {image["status"] for image in replay["images"]} == {"reuse"}
    assert all(f":{revision}-{date}-" in image["tags"][0] for image in replay["images"])
    planned = places(lab.json("plan", env={"REVISION": "next"}))
    assert {image for (_, image), result in planned.items() if result["status"] == "build"} == {
        "nightly-torch",
        "nightly-torch-extras",
    }
    assert head[:7] in json.dumps([result["reason"] for result in planned.values()])
