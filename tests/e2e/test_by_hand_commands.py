"""Repairs, rollbacks and promotions from the command line."""

import pytest

from tests.lab import NO_ENGINE, statuses


def test_rollback_and_promote_need_no_engine(lab):
    first = lab.night()["images"][0]["digest"]
    lab.up.commit({"version.txt": "2.0\n"})
    second = lab.night()["images"][0]["digest"]

    (back,) = lab.json("rollback", "--cell", "v-1", env=NO_ENGINE)["images"]
    assert (back["night"], back["withdrawn"]["digest"], lab.digest("app", "v-1")) == ("26010105", second, first)
    (quiet,) = lab.night(env=NO_ENGINE)["images"]
    assert (quiet["status"], quiet["paused"]) == ("paused", "26010105")
    assert "v-1 is paused at night 26010105" in lab.run("status").stdout
    assert lab.digest("app", "v-1") == first

    lab.run("promote", "--night", "26010105", "--tag", "stable-${{ sources.up.version }}", env=NO_ENGINE)
    assert lab.digest("app", "stable-1.0") == first
    lab.run("promote", "--night", "26010105", "--to", f"{lab.registry}/release", env=NO_ENGINE)
    assert lab.tags("release/app") == ["v-1", "v-1-26010105"] and lab.digest("release/app", "v-1") == first
    assert "was withdrawn" in lab.run("promote", "--night", "26010205", "--tag", "stable", code=2).stderr


def test_ref_repairs_the_chosen_cells_of_a_night_and_replays_keep_the_repair(lab):
    lab.cells(1, 2)
    lab.up.commit({"build.sh": "[ $N = 1 ]"})
    first = lab.night(code=1)["images"][0]["digest"]
    mended = lab.up.commit({"build.sh": "true", "version.txt": "1.1\n"})
    assert "has published" in lab.run("build", "--night", "26010105", "--ref", f"up={mended}", code=2).stderr

    repaired = lab.json("build", "--failed", "--ref", f"up={mended}")
    assert (repaired["lock"]["date"], statuses(repaired)) == ("26010105", {"v-2/app": "built"})
    assert lab.read(f"{lab.registry}/app:v-2-26010105", "/version.txt") == "1.1"
    replayed = lab.json("build", "--night", "26010105", env=NO_ENGINE)
    assert [image["digest"] for image in replayed["images"]] == [first, repaired["images"][0]["digest"]]


def test_force_replaces_a_withdrawn_image_even_if_the_files_come_out_the_same(lab):
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\n")
    lab.night()
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night()
    lab.run("rollback", "--cell", "v-1")
    (forced,) = lab.night("--force")["images"]
    assert forced["digest"] != lab.digest("app", "v-1")
    (resumed,) = lab.json("resume", "--cell", "v-1", env=NO_ENGINE)["images"]
    assert forced["digest"] == resumed["digest"] == lab.digest("app", "v-1")


@pytest.mark.slow
def test_after_a_rollback_a_wiped_builder_starts_from_the_layers_before_the_forced_build(lab):
    download = "RUN cat /proc/sys/kernel/random/uuid > /package"
    lab.write("app/Dockerfile", f"FROM base\n{download}\nCOPY --from=up version.txt /\n")
    good, bad = (lab.read(lab.night(*more)["images"][0]["reference"], "/package") for more in ([], ["--force"]))
    lab.run("rollback", "--cell", "v-1")
    lab.box.docker("builder", "prune", "--all", "--force")
    lab.up.commit({"version.txt": "2.0\n"})
    assert lab.read(lab.night()["images"][0]["reference"], "/package") == good != bad


def test_nothing_of_a_trial_reaches_a_real_night(lab):
    step = "RUN --mount=type=cache,target=/c --mount=from=up,target=/src sh /src/build.sh; ls /c > /seen"
    lab.write("app/Dockerfile", f"FROM base\n{step}\n")
    lab.up.git("checkout", "-q", "-b", "evil")
    lab.up.commit({"build.sh": "touch /c/planted"})
    lab.up.git("checkout", "-q", "-")
    lab.run("resolve", "--ref", "up=evil", "-o", "lock.json")
    (trial,) = lab.json("build", "--lock", "lock.json")["images"]
    scope = trial["moving_tags"][0].rpartition(":")[2].removesuffix("-v-1")
    assert scope.startswith("ref-") and lab.json("verdict", "--lock", "lock.json")["images"][0]["status"] == "built"
    assert lab.read(lab.night("--scope", scope)["images"][0]["reference"], "/seen") == "planted"
    assert all(tag.startswith(scope) for tag in lab.public_tags("app"))

    assert lab.read(lab.night()["images"][0]["reference"], "/seen") == ""
    assert lab.night("--ref", "up=evil", "--publish")["images"][0]["digest"] == lab.digest("app", "v-1")
