from tests.helpers.nights import night, public_tags


def test_a_pass_in_one_lane_does_not_count_in_another(project):
    project.config["lanes"] = {"a100": {}, "h100": {}}
    project.config["images"]["app"]["checks"] = {lane: {"run": ["gpu"], "lane": lane} for lane in ("a100", "h100")}
    project.engine.passes = lambda order, check: check.spec.lane != "h100"
    assert [night(project, day, version=1)["v-1/app"].status for day in (1, 2)] == ["rejected"] * 2
    assert public_tags(project, "app") == {}


def test_a_shared_image_is_checked_in_the_lane_of_each_cell(project):
    project.config["lanes"] = {"gpu1": {}, "gpu2": {}}
    project.config["images"]["app"] |= {"args": {}, "checks": {"gpu": {"run": ["gpu"], "lane": "gpu${{ matrix.n }}"}}}
    project.engine.passes = lambda order, check: check.spec.lane != "gpu2"
    for day in (1, 2):
        assert night(project, day, version=1)["v-2/app"].status == "rejected"
    assert set(public_tags(project, "app")) == {"v-1", "v-1-26010105", "v-1-26010205"}
