import threading

import pytest

from nightly.support.errors import NightlyError
from sandbox.fakes.memory.upstreams import commit_id
from tests.helpers.nights import lock, night, public_tags, statuses
from tests.helpers.operating import grid


def test_a_night_builds_checks_and_tags_and_the_next_reuses(project):
    first = night(project, 1)
    assert set(statuses(first).values()) == {"built"}
    again = night(project, 2, version=1)
    assert {(result.status, result.reason) for result in again.values()} == {("reused", "already built")}
    assert len(project.engine.built) == 4
    assert public_tags(project, "app") == {
        f"{cell}{date}": first[f"{cell}/app"].digest
        for cell in ("v-1", "v-2")
        for date in ("", "-26010105", "-26010205")
    }


@pytest.mark.parametrize("status", ["failed", "rejected"])
def test_a_broken_image_gets_no_tag_and_blocks_only_what_needs_it(project, status):
    project.engine.compiles = lambda order: status != "failed" or order.build.first_cell == "v-1"
    project.engine.passes = lambda order, check: order.job.cell.name == "v-1"
    found = statuses(night(project, 1))
    assert found == {"v-1/app": "built", "v-1/child": "built", "v-2/app": status, "v-2/child": "blocked"}
    assert set(public_tags(project, "app")) == {"v-1", "v-1-26010105"}


def test_a_variant_starts_only_after_the_one_before_it_has_passed(project):
    project.config["variants"]["big"] = {"matrix": {"n": [3]}, "after": "v"}
    night(project, 1)
    assert [order.build.first_cell for order in project.engine.built.values()][4:] == ["big-3", "big-3"]
    project.engine.passes = lambda order, check: order.job.id != ("v-2", "child")
    assert night(project, 2)["big-3/app"].reason == "comes after the variant v, which did not pass"


def test_a_scope_reuses_the_real_builds_and_touches_no_real_tag(project):
    night(project, 1)
    before = public_tags(project, "app")
    assert set(statuses(night(project, 2, version=1, store=project.registry.store(scope="pr-1"))).values()) == {
        "reused"
    }
    night(project, 3, store=project.registry.store(scope="pr-1"))
    assert {tag: digest for tag, digest in public_tags(project, "app").items() if not tag.startswith("pr-1-")} == before


def test_a_night_with_a_hold_and_a_bisection_has_one_pool_and_counts_all_its_builds(project):
    project.config["recover"] = {"hold": "7d", "bisect": True}
    night(project, 1)
    project.engine.pools, asked = 0, []
    good = {commit_id("up", number) for number in range(5)}
    project.engine.compiles = lambda order: not asked.append(order) and order.build.inputs.sources["up"].commit in good
    record = project.run(lock(project, 2, version=9))
    assert project.engine.pools == 1 and record.images[0].culprit.commit == commit_id("up", 5)
    for told in (record, project.history().nights[-1]):
        assert len({span.started for result in told.results for span in result.spans}) == len(asked)
        assert "build:memory" in told.lanes


def test_a_held_cell_is_tagged_while_a_healthy_one_still_builds(project):
    project.config["recover"] = {"hold": "7d"}
    night(project, 1)
    tagged = threading.Event()
    project.registry.on_tag = lambda image, tag, digest: (image, tag) == ("child", "v-1-26010205") and tagged.set()
    project.engine.compiles = lambda order: order.build.first_cell == "v-2" and tagged.wait(30)
    results = night(project, 2)
    assert results["v-1/child"].held and results["v-2/child"].status == "built" and not results["v-2/child"].held


def test_a_night_that_cannot_start_is_recorded_and_finished_by_the_next_run(project):
    project.engine.is_down = True
    with pytest.raises(NightlyError, match="cannot be reached"):
        night(project, 1)
    assert grid(project).rows[0].nights == {"26010105": "failed"}
    assert "the night could not start: the engine" in grid(project).ended[0].reason
    project.engine.is_down = False
    night(project, 1)
    assert grid(project).rows[0].nights == {"26010105": "built"}
