from tests.helpers.lab import NO_ENGINE


def test_promote_needs_no_engine_and_refuses_what_was_withdrawn(lab):
    first = lab.night()["images"][0]["digest"]
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night()
    lab.run("rollback", "--cell", "v-1")

    lab.run("promote", "--night", "26010105", "--tag", "stable-${{ sources.up.version }}", env=NO_ENGINE)
    assert lab.digest("app", "stable-1.0") == first
    lab.run("promote", "--night", "26010105", "--to", f"{lab.registry}/release", env=NO_ENGINE)
    assert lab.tags("release/app") == ["v-1", "v-1-26010105"] and lab.digest("release/app", "v-1") == first
    assert "was withdrawn" in lab.run("promote", "--night", "26010205", "--tag", "stable", code=2).stderr
