"""Repairs, rollbacks and promotions from the command line."""

from tests.lab import NO_ENGINE, statuses


def test_rollback_and_promote_need_no_engine(lab):
    first = lab.night()["images"][0]["digest"]
    lab.up.commit({"version.txt": "2.0\n"})
    second = lab.night()["images"][0]["digest"]

    (back,) = lab.json("rollback", "--cell", "v-1", env=NO_ENGINE)["images"]
    assert (back["night"], back["withdrawn"]["digest"], lab.digest("app", "v-1")) == ("26010105", second, first)
    assert "rollback withdrew" in lab.night(env=NO_ENGINE, code=1)["images"][0]["reason"]
    assert lab.digest("app", "v-1") == first

    lab.run("promote", "--night", "26010105", "--tag", "stable-${{ sources.up.version }}", env=NO_ENGINE)
    assert lab.digest("app", "stable-1.0") == first
    lab.run("promote", "--night", "26010105", "--to", f"{lab.registry}/release", env=NO_ENGINE)
    assert lab.tags("release/app") == ["v-1", "v-1-26010105"] and lab.digest("release/app", "v-1") == first
    assert "has withdrawn" in lab.run("promote", "--night", "26010205", "--tag", "stable", code=2).stderr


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


def test_force_ends_a_rollback_even_if_the_files_come_out_the_same(lab):
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\n")
    lab.night()
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night()
    lab.run("rollback", "--cell", "v-1")
    assert lab.night("--force")["images"][0]["digest"] == lab.digest("app", "v-1")
