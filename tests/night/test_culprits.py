import pytest

from tests.helpers.recovering import by_name, one_cell, said


@pytest.fixture
def lab(recovering):
    return recovering


def test_the_bisection_goes_on_next_night_and_the_hold_then_moves_up(lab):
    one_cell(lab)
    lab.config["recover"] |= {"bisect": True, "builds": 2}
    lab.night()
    last_good = [lab.commit("torch") for _ in range(9)][-1]
    culprit = lab.commit("torch", add="app.breaks", message="Rename a type")
    [lab.commit("torch") for _ in range(6)]
    assert said(lab.night(), "the next night goes on with it")

    lab.commit("torch")
    lab.project.prune(keep_last=1)
    app = by_name(lab.night())["v-1/app"]
    assert len(lab.builds) == 1 + 2
    assert (app.held["torch"].culprit, app.culprit.subject) == (culprit, "Rename a type")
    assert app.culprit.revert == f'- revert: "{culprit}"'

    for builds in (3, 1):
        hold = by_name(lab.night())["v-1/app"].held["torch"]
        assert (hold.commit, hold.since, hold.culprit, len(lab.builds)) == (last_good, "26010205", culprit, builds)


def test_without_holds_a_failure_is_bisected_once_for_all_cells_and_nights(lab):
    lab.config["recover"] = {"bisect": True}
    lab.night()
    lab.commit("torch"), lab.commit("vision")
    culprit = lab.commit("torch", add="app.breaks")
    lab.commit("torch")
    for _ in range(2):
        record = lab.night()
        for night in (record, lab.stored()):
            assert [r.culprit.commit for r in night.images if r.status == "failed"] == [culprit, culprit]
        assert sum(order.build.first_cell == "v-2" for order in lab.builds) == 1
        lab.commit("vision")
    assert len(lab.builds) == 2
