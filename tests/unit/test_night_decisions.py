"""The decisions of the scheduler, the job, reuse and publishing, with no engine and no registry."""

import threading

import pytest

from nightly.support.errors import NightlyError, TransientError, UsageError
from nightly.support.stop import Once
from tests.nights import night, public_tags, statuses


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


def test_a_child_is_built_on_its_own_cells_parent(project):
    results = night(project, 1)
    for cell in ("v-1", "v-2"):
        order = project.engine.built[results[f"{cell}/child"].digest]
        assert order.parents["app"].digest == results[f"{cell}/app"].digest


@pytest.mark.parametrize("status", ["failed", "rejected"])
def test_a_broken_image_gets_no_tag_and_blocks_only_what_needs_it(project, status):
    project.engine.compiles = lambda order: status != "failed" or order.build.first_cell == "v-1"
    project.engine.passes = lambda order, check: order.job.cell.name == "v-1"
    found = statuses(night(project, 1))
    assert found == {"v-1/app": "built", "v-1/child": "built", "v-2/app": status, "v-2/child": "blocked"}
    assert set(public_tags(project, "app")) == {"v-1", "v-1-26010105"}


@pytest.mark.parametrize("compiles", [True, False])
def test_cells_with_one_key_share_one_build_and_its_failure(project, compiles):
    del project.config["images"]["app"]["args"]
    asked = []
    project.engine.compiles = lambda order: asked.append(order) or compiles
    found = sorted(statuses(night(project, 1, image="app")).values())
    assert (found, len(asked)) == (["built", "reused"] if compiles else ["failed", "failed"], 1)


def test_a_child_starts_while_its_parents_optional_check_still_runs(project):
    project.config["images"]["app"]["checks"]["slow"] = {"run": ["true"], "required": False}
    child_started = threading.Event()
    project.engine.compiles = lambda order: order.build.name == "app" or child_started.set() or True
    project.engine.passes = lambda order, check: check.name != "slow" or not child_started.wait(30)
    app = night(project, 1, cell="v-1")["v-1/app"]
    assert (app.status, [(check.name, check.status) for check in app.checks]) == (
        "built",
        [("works", "passed"), ("slow", "failed")],
    )


def test_a_variant_starts_only_after_the_one_before_it_has_passed(project):
    project.config["variants"]["big"] = {"matrix": {"n": [3]}, "after": "v"}
    night(project, 1)
    assert [order.build.first_cell for order in project.engine.built.values()][4:] == ["big-3", "big-3"]
    project.engine.passes = lambda order, check: order.job.id != ("v-2", "child")
    assert night(project, 2)["big-3/app"].reason == "comes after the variant v, which did not pass"


def test_the_job_with_the_longest_chain_behind_it_has_the_highest_priority(project):
    night(project, 1)
    priorities = {order.build.name: order.priority for order in project.engine.built.values()}
    assert priorities == {"app": 2, "child": 1}


def test_an_older_night_gets_its_dated_tags_but_no_moving_tag(project):
    newer, older = night(project, 2)["v-1/app"], night(project, 1)["v-1/app"]
    tags = public_tags(project, "app")
    assert (tags["v-1"], tags["v-1-26010105"], older.moving_tags) == (newer.digest, older.digest, [])


def test_a_dated_tag_that_is_taken_stops_the_run_before_it_builds(project):
    night(project, 1)
    with pytest.raises(UsageError, match="already names another image"):
        night(project, 1, version=2)
    assert len(project.engine.built) == 4


def test_a_tag_that_cannot_be_written_fails_the_job_and_keeps_the_build(project):
    def network(method, repository, tag):
        if (method, repository, tag) == ("PUT", "app", "v-1"):
            raise NightlyError("refused")

    failed = night(project, 1, store=project.registry.store(network))["v-1/app"]
    assert (failed.status, failed.reason, failed.tags) == (
        "failed",
        "refused",
        ["registry.invalid/ml/app:v-1-26010105"],
    )
    finished = night(project, 1)["v-1/app"]
    assert (finished.status, finished.digest) == ("reused", failed.digest)


def test_a_scope_reuses_the_real_builds_and_touches_no_real_tag(project):
    night(project, 1)
    before = public_tags(project, "app")
    assert set(statuses(night(project, 2, version=1, store=project.registry.store(scope="pr-1"))).values()) == {
        "reused"
    }
    night(project, 3, store=project.registry.store(scope="pr-1"))
    assert {tag: digest for tag, digest in public_tags(project, "app").items() if not tag.startswith("pr-1-")} == before


def test_once_shares_an_error_and_a_memo_does_not():
    def outcomes(remember):
        answers = iter([TransientError("busy"), "value", "unused"])

        def work():
            if isinstance(answer := next(answers), Exception):
                raise answer
            return answer

        for _ in range(3):
            try:
                yield remember("key", work)
            except TransientError:
                yield "error"

    assert list(outcomes(Once(keep_errors=True))) == ["error"] * 3
    assert list(outcomes(Once())) == ["error", "value", "value"]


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
