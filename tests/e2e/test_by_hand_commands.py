"""`rollback` and `promote` from the command line, on a real registry and with no engine."""

from tests.lab import NO_ENGINE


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
