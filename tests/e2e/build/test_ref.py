from tests.helpers.lab import NO_ENGINE, statuses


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
