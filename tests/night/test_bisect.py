import pytest

from nightly.build.model import BuildOutcome
from nightly.check.model import CommandFailed
from nightly.night.symptoms import Question
from nightly.operate.bisect import run_bisect
from nightly.records.record import Failure
from sandbox.fakes.memory import engine as memory_engine
from sandbox.fakes.memory.project import Silent
from tests.helpers.recovering import by_name, one_cell


@pytest.fixture
def lab(recovering):
    return recovering


def bisect(lab, **question):
    answer = run_bisect(lab.space(), Question("v-1", **question), Silent(), lab.outside)
    return answer.blame, [answer.good_night, answer.bad_night]


def test_a_bisection_by_hand_goes_back_over_several_bad_nights(lab):
    one_cell(lab)
    del lab.config["recover"]
    lab.night(), lab.night()
    lab.commit("torch")
    culprit = lab.commit("torch", add="app.bug")
    lab.night()
    lab.commit("torch"), lab.commit("vision")
    lab.night()
    blame, dates = bisect(lab)
    assert (blame.kind, blame.commit.id, dates) == ("commit", culprit, ["26010205", "26010405"])


def test_a_changed_recipe_is_blamed_if_the_good_commits_fail_with_it(lab):
    one_cell(lab)
    del lab.config["recover"]
    lab.night()
    lab.commit("torch")
    lab.write_dockerfile("app", "RUN false\n")
    lab.engine.compiles = lambda order: False
    lab.night()
    blame, _ = bisect(lab)
    assert (blame.kind, blame.inputs) == ("recipe", ["Dockerfile changed"])


@pytest.mark.parametrize(("fault", "cause"), [("breaks", "memory"), ("breaks", "timeout"), ("bug", "timeout")])
def test_a_trial_that_runs_out_of_memory_or_time_is_stepped_round(lab, monkeypatch, fault, cause):
    one_cell(lab)
    lab.config["recover"] = {"bisect": True}
    lab.night()
    starved = [lab.commit("torch") for _ in range(5)][1:4]
    culprit = lab.commit("torch", add=f"app.{fault}")
    build, passes = memory_engine._Builds.build, lab.engine.passes

    def building(self, order):
        if fault == "breaks" and order.build.inputs.sources["torch"].commit in starved:
            return BuildOutcome(error="killed", failure=Failure(cause=cause, step="[1/1] RUN"))
        return build(self, order)

    def checking(order, check):
        if order.job.build.inputs.sources["torch"].commit in starved:
            raise CommandFailed("stopped", None, cause)
        return passes(order, check)

    monkeypatch.setattr(memory_engine._Builds, "build", building)
    lab.engine.passes = checking
    assert by_name(lab.night())["v-1/app"].culprit.commit == culprit


def test_a_prune_during_a_hold_leaves_the_ends_to_bisect_between(lab):
    one_cell(lab)
    lab.night()
    culprit = lab.commit("torch", add="app.bug")
    for _ in range(3):
        lab.commit("vision"), lab.night(), lab.project.prune(keep_last=1)
    space = lab.space()
    assert space.store.records.dates() == ["26010105", "26010205", "26010405"]
    assert bisect(lab, bad_night="26010205")[0].commit.id == culprit
