"""nightly's image is the one that `docker buildx build` makes of the same files."""

import json
import subprocess
import tarfile

import pytest

from tests.helpers.lab import statuses

STEPS = """\
ARG BASE
FROM $BASE AS early
RUN echo early > /early
FROM $BASE AS final
LABEL org.opencontainers.image.title=own \\
      "org.opencontainers.image.revision"="r 1"
COPY . /context
COPY --from=common . /common
RUN cat > /module.py << 'PY' && cat <<-"TWO" > /two
from x import y
PY
\tFROM nowhere
\tTWO
COPY --from=early /early /early
FROM final AS last
RUN echo not built > /last
"""
MODES = {"setuid": 0o4755, "sticky/": 0o1777, "setgid/": 0o2775, "open/": 0o777, "shared": 0o666, "private": 0o600}


def files_of(lab, *arguments):
    """Each path's mode and content, without what BuildKit mounts during a step."""
    lab.box.docker("buildx", "build", "--network=none", f"--output=type=tar,dest={lab.folder}/out.tar", *arguments)
    with tarfile.open(lab.folder / "out.tar") as archive:
        return {
            member.name: (oct(member.mode), archive.extractfile(member).read() if member.isfile() else member.linkname)
            for member in archive
            if not member.name.endswith(".dockerignore") and not member.name.startswith("bin/")
        }


def files_in(lab, reference):
    lab.write("export/Dockerfile", f"FROM {reference}\n")
    return files_of(lab, f"{lab.folder}/export")


@pytest.fixture
def plain(lab):
    """An image with no source and no named base."""
    lab.app = lab.config["images"]["app"] = {"context": "app", "tags": "${{ date }}"}
    return lab


def test_files_modes_heredocs_folder_contexts_and_labels(plain):
    lab = plain
    lab.write("app/Dockerfile", STEPS)
    lab.write("app/.dockerignore", "usual\n!usual/deep/kept\nclosed\n!closed/kept\n")
    for path in ("usual/deep/kept", "usual/left", "closed/kept"):
        lab.write(f"app/{path}", path)
    for name, mode in {**MODES, "closed/": 0o700}.items():
        path = lab.folder / "app" / name
        path.mkdir(exist_ok=True) if name.endswith("/") else path.touch()
        path.chmod(mode)
    for path, text in {"tool.sh": "shared", "notes.md": "hidden", ".dockerignore": "*.md"}.items():
        lab.write(f"common/{path}", text)
    lab.app |= {"args": {"BASE": lab.base}, "target": "final", "contexts": {"common": "common"}}
    lab.app["sources"] = ["up"]  # so that nightly has a revision of its own to offer

    [image] = lab.night(umask=0o077)["images"]

    options = [f"--build-arg=BASE={lab.base}", "--target=final", f"--build-context=common={lab.folder}/common"]
    expected = files_of(lab, *options, f"{lab.folder}/app")
    assert files_in(lab, image["reference"]) == expected
    assert (expected["context/setuid"][0], expected["context/usual/deep"][0]) == ("0o4755", "0o755")
    assert expected["module.py"][1] == b"from x import y\n" and "common/notes.md" not in expected
    config = lab.box.docker("buildx", "imagetools", "inspect", "--format={{json .Image.Config}}", image["reference"])
    labels = json.loads(config)["Labels"]
    assert [labels[f"org.opencontainers.image.{name}"] for name in ("title", "revision")] == ["own", "r 1"]

    lab.write("common/notes.md", "ignored")
    assert lab.json("plan")["images"][0]["status"] == "reuse"
    lab.write("common/tool.sh", "changed")
    assert lab.json("plan")["images"][0]["reason"] == "context common changed (tool.sh)"


def test_a_stage_named_like_its_base_keeps_its_steps(plain):
    lab, name = plain, f"{plain.name}-tools"
    lab.box.docker("pull", lab.base)
    lab.box.docker("tag", lab.base, name)
    stages = f"FROM {name} \\\n  AS {name}\nRUN echo ran > /ran\nFROM {name} AS final\n"
    lab.write("app/Dockerfile", f"{stages}RUN --mount=from={name},target=/m cp /m/ran /mounted\n")
    expected = files_of(lab, f"{lab.folder}/app")
    assert expected["ran"][1] == expected["mounted"][1] == b"ran\n"

    # The lock names the engine's image, or a registry would be asked for it first.
    local_id = lab.box.docker("image", "inspect", "--format={{.Id}}", name).strip()
    lab.write("lock.json", json.dumps({"date": "25010105", "time": "2025-01-01T05:00Z", "bases": {name: local_id}}))
    [local] = lab.json("build", "--no-push", "--lock", "lock.json")["images"]
    assert files_in(lab, local["tags"][0]) == expected

    lab.app |= {"bases": {name: lab.base}, "target": name}
    [pushed] = lab.night()["images"]
    assert lab.read(pushed["reference"], "/ran") == "ran"


def test_bake_and_build_both_pass_on_folders_ssh_and_a_renamed_stage(plain):
    lab = plain
    subprocess.run(["openssl", "genrsa", "-out", lab.folder / "key.pem", "2048"], check=True, capture_output=True)
    step = "RUN --network=none --mount=type=ssh,required --mount=from=common,target=/c cp /c/word /word"
    lab.write("app/Dockerfile", f"FROM base AS base\n{step}\nFROM base\n")
    lab.write("common/word", "shared")
    lab.app |= {"bases": {"base": lab.base}, "contexts": {"common": "common"}}
    lab.config["build"]["ssh"] = "default"
    assert "no ssh agent" in lab.run("build", code=2, env={"SSH_AUTH_SOCK": ""}).stderr
    lab.config["build"]["ssh"] = "default=key.pem"

    assert lab.read(lab.night()["images"][0]["reference"], "/word") == "shared"

    lab.write("docker-bake.json", lab.run("bake").stdout)
    command = ["docker", "buildx", "bake", "--set=*.output=type=local,dest=baked"]
    subprocess.run(command, cwd=lab.folder, env=lab.env, check=True)
    assert (lab.folder / "baked/word").read_text() == "shared"


def test_the_builders_platform_chooses_a_base_and_a_redirect_replaces_one(plain):
    lab, mirror, gone = plain, plain.base, f"{plain.registry}/gone"
    own = lab.box.docker("version", "--format={{.Server.Arch}}").strip()
    tools = lab.box.busybox(f"{lab.name}/tools:{own}", marker="tools")
    lab.write(
        "app/Dockerfile",
        f"FROM --platform=$BUILDPLATFORM {tools.rpartition(':')[0]}:$BUILDARCH AS tools\n"
        f"FROM --platform=$BUILDPLATFORM {gone}:1 AS upstream\n"
        "FROM scratch\nCOPY --from=tools /etc/marker /tools\nCOPY --from=upstream /etc/marker /upstream\n",
    )
    other = "linux/arm64" if own == "amd64" else "linux/amd64"
    lab.app |= {"platforms": other, "bases": {gone + ":${{ matrix.n }}": mirror}}

    record = lab.night()

    assert set(record["lock"]["bases"]) == {tools, mirror}
    lab.write("export/Dockerfile", f"FROM {record['images'][0]['reference']}\n")
    found = files_of(lab, f"--platform={other}", f"{lab.folder}/export")
    assert (found["tools"][1], found["upstream"][1]) == (b"tools", lab.name.encode())


def test_any_failing_line_of_a_check_rejects_the_image(lab):
    lab.cells("true", "no-such-program")
    lab.app["checks"] = {"lines": {"run": "${{ matrix.n }}\necho done\n", "timeout": "${{ matrix.n && '5m' }}"}}
    record = lab.night(code=1)
    assert statuses(record) == {"v-true/app": "built", "v-no-such-program/app": "rejected"}
    assert lab.public_tags("app") == ["v-true", "v-true-26010105"]
