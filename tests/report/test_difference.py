from nightly.report.difference import difference
from nightly.report.sides import Side
from tests.helpers import records
from tests.helpers.nights import lock
from tests.helpers.records import HOLD


def test_a_night_of_one_cell_is_not_the_last_good_night(half_mended, project, nightly):
    project.run(lock(project, 3))
    assert nightly("diff", "--json")["old"] == "26010105"


def test_diff_of_one_cell_goes_back_to_that_cells_last_good_night(half_mended, project, nightly):
    project.run(lock(project, 3))
    found = nightly("diff", "--cell", "*1", "--json")
    assert (found["old"], {image["cell"] for image in found["images"]}) == ("26010209", {"v-1"})


def test_diff_reads_no_night_before_the_last_good_one(project, nightly):
    for day in range(1, 6):
        project.run(lock(project, day))
    nightly("diff")
    assert {name.split("-")[1] for _, _, name in nightly.requests if name.startswith("run-")} == {
        "26010405",
        "26010505",
    }


def test_a_held_commit_is_not_a_source_that_moved():
    good, head = (records.lock(day, sources={"up": records.source(day)}) for day in (0, 1))
    held = head.with_cell("a", good.model_copy(update={"held": {"up": HOLD}}))
    assert len(held.sources) == 2
    found = difference(Side(good, {}), Side(held, {}), {}, lambda _: False)
    assert [moved["source"] for moved in found["sources"]] == ["up"]
