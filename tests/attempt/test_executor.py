import pytest

from nightly.support.errors import TransientError
from nightly.support.stop import Once
from tests.helpers.nights import night, statuses


def test_a_child_is_built_on_its_own_cells_parent(project):
    results = night(project, 1)
    for cell in ("v-1", "v-2"):
        order = project.engine.built[results[f"{cell}/child"].digest]
        assert order.parents["app"].digest == results[f"{cell}/app"].digest


@pytest.mark.parametrize("compiles", [True, False])
def test_cells_with_one_key_share_one_build_and_its_failure(project, compiles):
    del project.config["images"]["app"]["args"]
    asked = []
    project.engine.compiles = lambda order: asked.append(order) or compiles
    found = sorted(statuses(night(project, 1, image="app")).values())
    assert (found, len(asked)) == (["built", "reused"] if compiles else ["failed", "failed"], 1)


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


def test_a_bug_in_one_job_costs_only_that_job_and_waits_for_its_containers(project):
    project.config["images"]["app"]["checks"]["other"] = {"run": ["true"]}
    ended = []

    def passes(order, check):
        if (order.job.cell.name, check.name) == ("v-1", "works"):
            raise KeyError("oops")
        ended.append((order.job.cell.name, check.name))
        return True

    project.engine.passes = passes
    results = night(project, 1, image="app")
    assert statuses(results) == {"v-1/app": "failed", "v-2/app": "built"}
    assert "a bug in nightly (KeyError: 'oops')" in results["v-1/app"].reason and ("v-1", "other") in ended
    assert not project.registry.store().records.night("26010105").running
