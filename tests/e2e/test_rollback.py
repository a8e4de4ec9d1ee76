import pytest

from tests.helpers.lab import NO_ENGINE


@pytest.mark.smoke
def test_rollback_needs_no_engine(lab):
    first = lab.night()["images"][0]["digest"]
    lab.up.commit({"version.txt": "2.0\n"})
    second = lab.night()["images"][0]["digest"]

    (back,) = lab.json("rollback", "--cell", "v-1", env=NO_ENGINE)["images"]
    assert (back["night"], back["withdrawn"]["digest"], lab.digest("app", "v-1")) == ("26010105", second, first)
    (quiet,) = lab.night(env=NO_ENGINE)["images"]
    assert (quiet["status"], quiet["paused"]) == ("paused", "26010105")
    assert "v-1 is paused at night 26010105" in lab.run("status").stdout
    assert lab.digest("app", "v-1") == first


def test_after_a_rollback_a_wiped_builder_starts_from_the_layers_before_the_forced_build(lab):
    download = "RUN cat /proc/sys/kernel/random/uuid > /package"
    lab.write("app/Dockerfile", f"FROM base\n{download}\nCOPY --from=up version.txt /\n")
    good, bad = (lab.read(lab.night(*more)["images"][0]["reference"], "/package") for more in ([], ["--force"]))
    lab.run("rollback", "--cell", "v-1")
    lab.box.docker("builder", "prune", "--all", "--force")
    lab.up.commit({"version.txt": "2.0\n"})
    assert lab.read(lab.night()["images"][0]["reference"], "/package") == good != bad
