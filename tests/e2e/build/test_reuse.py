"""Nothing is compiled twice, and nothing stale is reused."""

import json
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from nightly.plan.tree import Tree
from tests.helpers.lab import DOCKERFILE, NO_ENGINE, places, statuses


def test_each_kind_of_input_changes_the_key_and_is_the_reason(lab):
    helper = lab.box.busybox(f"{lab.name}/helper:1", marker="one")
    dockerfile = f"FROM base AS other\n{DOCKERFILE}COPY --from={helper} /etc/passwd /helper\nCOPY . /context\n"
    lab.write("app/Dockerfile", dockerfile)
    lab.write("app/.dockerignore", "*.tmp\n")
    lab.write("app/script", "1")
    lab.config["build"]["refresh"] = "never"
    first = lab.night()["images"][0]
    keys = {first["key"]}

    def expect(reason):
        (image,) = lab.night()["images"]
        assert (image["status"], image["reason"]) == ("built", reason)
        assert image["key"] not in keys
        keys.add(image["key"])

    # Neither the date, nor the checkout's path, nor ignored files, nor the job count; and no engine is needed.
    moved = lab.folder / "moved"
    shutil.copytree(lab.folder / "app", moved / "app")
    shutil.copy(lab.folder / "nightly.yml", moved)
    (moved / "app/notes.tmp").write_text("ignored")
    (again,) = lab.night("--jobs", 7, cwd=moved, env=NO_ENGINE)["images"]
    assert (again["status"], again["key"], again["digest"]) == ("reused", first["key"], first["digest"])
    assert lab.digest("app", "v-1-26010205") == first["digest"]

    old, new = lab.up.git("rev-parse", "HEAD"), lab.up.commit({"new": "file"})
    tags = lab.tags("nightly-records")
    (planned,) = lab.json("plan", env=NO_ENGINE)["images"]
    assert (planned["status"], planned["reason"]) == ("build", f"up {old[:7]} → {new[:7]}")
    assert lab.tags("nightly-records") == tags
    expect(planned["reason"])
    lab.box.busybox(f"{lab.name}/base:1", marker="patched")
    expect("base moved (base)")
    lab.box.busybox(f"{lab.name}/helper:1", marker="two")
    expect(f"base moved ({helper})")
    lab.write("app/Dockerfile", dockerfile + "ENV A=1\n")
    expect("Dockerfile changed")
    lab.write("app/script", "2")
    expect("context files changed (script)")
    lab.app["args"]["N"] = "9"
    expect("arg N changed")
    lab.app["platforms"] = ["linux/386"]
    lab.app["target"] = "other"
    expect("target changed; platforms changed")


def test_a_base_named_only_in_the_dockerfile_is_built_from_the_lock(lab):
    lab.write("app/Dockerfile", f"FROM {lab.base}\n")
    lab.run("resolve", "-o", "lock.json")
    locked = lab.digest("base", "1")
    lab.box.docker("pull", lab.base)
    layers = lab.box.docker("inspect", "--format", "{{.RootFS.Layers}}", lab.base)
    lab.box.busybox(f"{lab.name}/base:1", marker="moved")
    assert lab.digest("base", "1") != locked
    image = lab.json("build", "--lock", "lock.json")["images"][0]["reference"]
    lab.box.docker("pull", image)
    assert lab.box.docker("inspect", "--format", "{{.RootFS.Layers}}", image) == layers


@pytest.mark.smoke
def test_equal_keys_share_a_build_and_a_child_follows_its_parents_digest(lab):
    lab.cells(1, 2)
    del lab.app["args"]
    lab.add_child()["args"] = {"N": "${{ matrix.n }}"}
    first = lab.night()
    assert sorted(statuses(first).values()) == ["built", "built", "built", "reused"]
    assert lab.digest("app", "v-1") == lab.digest("app", "v-2")

    forced = lab.night("--force", "--image", "app", "--cell", "v-1")["images"][0]
    assert (forced["status"], forced["key"]) == ("built", first["images"][0]["key"])
    assert forced["digest"] != first["images"][0]["digest"]

    third = places(lab.night())
    assert (third["v-2", "child"]["status"], third["v-2", "child"]["reason"]) == ("built", "app was built anew")
    assert lab.read(third["v-2", "child"]["reference"], "/token") == lab.read(forced["reference"], "/token")

    # The first night keeps the pair that it published, and takes no moving tag back.
    replayed = places(lab.json("build", "--night", "26010105", env=NO_ENGINE))
    assert {place: image["digest"] for place, image in replayed.items()} == {
        place: image["digest"] for place, image in places(first).items()
    }
    assert lab.digest("child", "v-2") == third["v-2", "child"]["digest"]


def test_changed_since_chooses_the_cells_that_a_change_touches(lab):
    def git(*arguments):
        identity = ("-c", "user.name=t", "-c", "user.email=t@example.invalid")
        return subprocess.check_output(["git", *identity, *arguments], cwd=lab.folder, text=True)

    def changed():
        return [cell["cell"] for cell in lab.json("matrix", "--changed-since", "HEAD")]

    lab.write("m.yml", "n: [1, 2]\n")
    lab.write("checks/a.sh", "true")
    lab.config["variants"] = {"v": {"matrix": "m.yml"}, "w": {"matrix": {"n": [1]}}}
    lab.add_child().update({"variants": ["w"], "checks": {"a": {"run": "sh /checks/a.sh", "files": "checks"}}})
    lab.save()
    git("init")
    git("add", ".")
    git("commit", "-m", "start")
    lab.up.commit({"upstream": "moved"})
    assert lab.json("build", "--changed-since", "HEAD", env=NO_ENGINE)["images"] == []
    lab.write("m.yml", "n: [1, 2, 3]\n")
    assert statuses(lab.night("--changed-since", "HEAD")) == {"v-3/app": "built"}
    lab.write("checks/a.sh", "false")
    git("add", "checks")
    assert changed() == ["v-3", "w-1"]
    assert git("diff", "--cached", "--name-only") == "checks/a.sh\n"
    lab.write("app/Dockerfile", DOCKERFILE + "ENV A=1\n")
    assert changed() == ["v-1", "v-2", "v-3", "w-1"]
    assert "fetch it first" in lab.run("plan", "--changed-since", "nope", code=2).stderr


def test_the_files_in_a_key_are_those_that_buildkit_lets_through(lab):
    names = "a.md b.txt docs/keep.md docs/x.md docs/deep/y.md src/a.o src/a.c src/b1 src/bb build/x/z .hidden X.MD a+b"
    for name in names.split():
        lab.write(f"tree/{name}", name)
    lab.write(
        "tree/.dockerignore",
        "# note\n**/*.md\n!docs/keep.md\n/build/\n!build/x/z\n*/*.o\nsrc/b[0-9]\n.h?dden\n ./a+b \n",
    )
    lab.write("Dockerfile", "FROM scratch\nCOPY . /\n")
    out = lab.folder / "out"
    lab.box.docker("buildx", "build", "-f", f"{lab.folder}/Dockerfile", "-o", str(out), f"{lab.folder}/tree")
    sent = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    tree = Tree.scan(lab.folder / "tree", lab.folder / "tree/.dockerignore", lab.folder / "state")
    assert {entry.path for entry in tree.entries if entry.content} == sent - {".dockerignore"}
    assert "docs/keep.md" in sent and "docs/x.md" not in sent


def test_a_night_dated_in_the_future_does_not_hold_the_moving_tag(lab):
    assert "in the future" in lab.run("build", "--date", "2099-01-01").stderr
    assert "stay with the newer night 99010100" in lab.night()["warnings"][0]
    lab.run("status", "--max-age", "0.001s", code=1)
    lab.up.commit({"version.txt": "2.0"})
    assert lab.json("build")["images"][0]["digest"] == lab.digest("app", "v-1")


def test_a_clock_that_is_ahead_gives_way_to_the_registrys(lab, proxy):
    proxy.clock_ahead = -30 * 86400
    done = lab.run("build", "--json")
    assert "ahead of the registry's" in done.stderr
    night = datetime.fromisoformat(json.loads(done.stdout)["lock"]["time"])
    assert abs(datetime.now(UTC) - timedelta(days=30) - night) < timedelta(minutes=10)
    lab.run("status", "--max-age", "0.001s", code=1)
