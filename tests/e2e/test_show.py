import subprocess

import requests

from nightly.contents.packages import changed_packages, unread_bytes
from nightly.records.store import Store
from nightly.registry.repository import Repository
from nightly.support.state import State
from tests.helpers.lab import NO_ENGINE, wheels

# Each RUN is a layer, so BuildKit writes the whiteouts.
DOCKERFILE = """\
FROM base
RUN mkdir -p /wheels /py/site-packages/old-1.dist-info && echo 1 > /wheels/old.whl && \\
    printf 'Name: old\\nVersion: 1\\n' > /py/site-packages/old-1.dist-info/METADATA
RUN --mount=from=up,target=/src v=$(cat /src/version.txt) && rm -r /wheels/old.whl /py/site-packages/* && \\
    mkdir /py/site-packages/up-$v.dist-info && echo $v > /up.whl && ln /up.whl /wheels/up.whl && \\
    printf "Name: up\\nVersion: $v\\n" > /py/site-packages/up-$v.dist-info/METADATA
"""


def test_show_and_export_from_the_registry_alone(lab):
    lab.write("app/Dockerfile", DOCKERFILE)
    lab.app["checks"] = {"version": {"run": "grep 1.0 /up.whl"}}
    good = lab.night()
    lab.up.commit({"version.txt": "2.0\n"})
    lab.config["build"]["compression"] = "zstd"
    rejected = lab.night(code=1)
    dates = [night["lock"]["date"] for night in (good, rejected)]
    digests = [night["images"][0]["digest"] for night in (good, rejected)]
    lab.env |= NO_ENGINE

    [shown] = lab.json("show", "v-1")["images"]
    assert (shown["night"], shown["digest"], shown["sources"]) == (dates[0], digests[0], good["lock"]["sources"])
    assert shown["packages"]["python"] == [{"name": "up", "version": "1.0", "location": "/py/site-packages"}]
    text = lab.run("show", "v-1", "--night", dates[1]).stdout
    assert "rejected" in text and "version  failed" in text and "up              2.0" in text

    assert wheels(lab) == {"up.whl": "1.0\n"}
    assert wheels(lab, "--night", dates[1]) == {"up.whl": "2.0\n"}
    store, state = Store.of_registry("nightly", lab.registry), State(lab.folder / ".nightly")
    assert unread_bytes(store, [("app", digest) for digest in digests], state) == 0
    assert list(map(str, changed_packages(store, "app", *digests, state))) == ["up 1.0 → 2.0"]

    requests.delete(f"http://{lab.box.registry}/v2/{lab.name}/app/manifests/{digests[1]}", timeout=30)
    for arguments, said in (
        (["show", "v-2"], "unknown cell 'v-2'"),
        (["show", "v-1", "--night", "26010905"], "unknown night"),
        (["show", "v-1", "--image", "ap"], "did you mean 'app'"),
        (["show", "v-1", "--platform", "linux/s390x"], "unknown platform"),
        (["show", "v-1", "--night", dates[1]], "is gone, most likely pruned"),
        (["export", "v-1", "--path", "/whels", "-o", "none"], "the image has no /whels"),
    ):
        assert said in lab.run(*arguments, code=2).stderr
    assert not (lab.folder / "none").exists()


def test_show_and_export_from_the_engine(lab):
    lab.write("app/Dockerfile", DOCKERFILE)
    lab.add_child("echo child > /wheels/child.whl")
    del lab.config["registry"]
    lab.night()
    shown = lab.json("show", "v-1")["images"]
    assert [(image["image"], image["packages"]["python"][0]["name"]) for image in shown] == [
        ("app", "up"),
        ("child", "up"),
    ]
    assert wheels(lab) == {"child.whl": "child\n", "up.whl": "1.0\n"}
    assert wheels(lab, "--image", "app") == {"up.whl": "1.0\n"}
    assert lab.box.docker("ps", "--all", "--quiet", f"--filter=ancestor={shown[0]['digest']}") == ""


def test_show_takes_an_image_as_a_pod_names_it_and_tells_the_projects_commit(lab):
    lab.config["build"]["provenance"] = True  # so that the image is an index
    lab.save()
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.invalid", "commit", "-m."]):
        subprocess.run(["git", *words], cwd=lab.folder, check=True, capture_output=True)
    first = lab.night()
    digest = first["images"][0]["digest"]
    lab.night()
    part = Repository(f"{lab.registry}/app").existing(digest).images[0]["digest"]
    for reference, night in [
        ("mirror.example/ml/app:v-1-26010105", "26010105"),
        ("v-1-26010105", "26010105"),
        (f"docker-pullable://{lab.registry}/app@{digest}", "26010205"),
        (part, "26010205"),
    ]:
        (shown,) = lab.json("show", reference)["images"]
        assert (shown["digest"], shown["night"], shown["project"]) == (digest, night, first["lock"]["project"])
    assert lab.json("show", "v-1")["images"][0]["tags"][-1] == f"{lab.registry}/app:v-1"
    text = lab.run("show").stdout
    assert text.index(first["lock"]["project"]) < text.index("packages in app")
    assert "may have been pruned" in lab.run("show", "app:v-1-25010105", code=2).stderr
