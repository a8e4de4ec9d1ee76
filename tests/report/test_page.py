"""The report page says what `status` says. test_page_in_browser.py has what needs a browser."""

import html
import re
from datetime import timedelta

import pytest

from nightly.operate.rollback import roll_back
from nightly.records.merging import merge
from nightly.records.record import CacheCounts, Culprit, Failure, Shard
from nightly.report import status
from nightly.report.page import render
from nightly.support import clock
from nightly.support.errors import NightlyError
from tests.helpers import records
from tests.helpers.nights import lock, night
from tests.helpers.records import START, benchmark, result, span


def words(page, part="body"):
    """The text of the header, or of the section with that id."""
    section = re.search(rf'<{part}>.*</{part}>|<section id="{part}">.*?</section>', page, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", section)).split())


@pytest.fixture
def morning(project, monkeypatch):
    """Gives the page and `status --json`, as of an hour after that day's night."""

    def look(day):
        with monkeypatch.context() as patch:
            patch.setattr(clock, "system_time", lambda: lock(project, day).time + timedelta(hours=1))
            shown = status.grid(project.registry.store(), project.planner.project, (), 90, None)
            return render(shown, "Nightly"), status.as_json(shown, [])

    monkeypatch.setattr(clock, "system_time", lambda: lock(project, 1).time)
    return look


def test_untested_images_are_not_called_passed(project, morning):
    project.config["images"]["app"]["checks"]["gpu"] = {"run": ["gpu"], "allow-skip": True}
    project.engine.can_run = lambda check: check.run != ("gpu",)
    night(project, 1)
    page, told = morning(1)
    assert told["cells"][0]["last_good"][0]["untested"] == ["gpu"]
    assert "? 2 of 4 images passed, 2 untested" in words(page, "header") and "v-1 ? v-2 ?" in words(page, "nights")
    assert "app in v-1 is untested" in words(page, "failures")


def test_a_paused_cell_is_called_so_and_offers_the_image_that_its_moving_tag_names(project, morning):
    night(project, 1), night(project, 2)
    roll_back(project.planner, project.registry.store(), ["v-1"], None)
    night(project, 3)
    page, told = morning(3)
    assert "paused: v-1" in words(page, "header") and "v-1 ‖ ↶ ✓" in words(page, "nights")
    assert f"pull {told['cells'][0]['last_good'][0]['tags'][0]}" in page and "app:v-1-26010305" not in page


def test_a_run_that_was_killed_a_week_ago_is_cancelled_and_old(project, morning):
    def network(*request):
        if project.engine.built:
            raise NightlyError("killed")

    night(project, 1, store=project.registry.store(network))
    [cell, _] = morning(1)[1]["cells"]
    assert cell["nights"] == {"26010105": "running"} and cell["images"][-1]["status"] == "running"
    page, told = morning(8)
    assert told["cells"][0]["nights"] == {"26010105": "cancelled"}
    assert told["cells"][0]["images"][-1]["status"] == "cancelled"
    assert "cancelled: v-1, v-2; no night for 7d" in words(page, "header") and "<td data-gap" in page


def test_cells_that_did_not_run_or_were_never_built_count(project, morning):
    night(project, 1), night(project, 2, cell="v-1")
    project.config["variants"]["v"]["matrix"]["n"] = [1, 2, 3]
    page, _ = morning(2)
    assert "4 of 6 images passed" in page and "never built: v-3; 1 of 3 cells ran" in page
    assert "v-3 never" in words(page, "nights")


def test_shards_count_in_time_and_in_misses():
    where = {"cell": "a", "image": "app", "key": "k", "platform": "linux/amd64", "count": 4, "started": START}
    shards = [Shard(**where, index=n, seconds=7200, cache=CacheCounts(hits=0, misses=200)) for n in range(4)]
    built = result(key="k", spans=[span(start=7200, seconds=480)], cache=CacheCounts(hits=999, misses=1))
    text = words(records.page([records.night(0, built, shards=shards)]))
    assert "took 2h08m" in text and "Cache hits in builds 19.9 %" in text


def test_a_repair_counts_the_time_of_work_and_the_failed_attempt():
    failed = result(status="failed", spans=[span(seconds=300)], finished=START)
    later = START + timedelta(hours=9)
    repaired = result(digest="d", spans=[span(start=9 * 3600, seconds=600)], finished=later)
    merged = merge(records.lock(), [records.night(0, failed), records.night(0, repaired, updated=later)])
    assert "took 15m00s" in words(records.page([merged]))


def test_the_commits_of_a_range_are_named():
    culprit = Culprit(kind="range", message="one of 2 commits", candidates=["a" * 40, "b" * 40])
    page = records.page([records.night(0, result(status="failed", culprit=culprit))])
    assert "a" * 40 in page and "b" * 40 in page


def test_an_old_excerpt_keeps_the_compilers_error():
    failure = Failure(cause="step", excerpt="a.cpp:1: error: no type\n  1 | the line\n" + "make: waiting\n" * 500)
    failed = result(status="failed", reason="a.cpp:1: error: no type", failure=failure)
    assert records.page([records.night(day, failed) for day in range(9)]).count("1 | the line") == 9


def test_a_benchmark_that_has_regressed_or_drifted_is_named_with_its_figures():
    slow = benchmark(6, regressed=True)
    slow.metrics[0].baseline = 5
    first = records.night(0, *(result(cell, benchmarks=[benchmark(4)]) for cell in "abc"))
    values = zip("abc", (slow, benchmark(5.08), benchmark(4.1)), strict=True)
    text = words(records.page([first, records.night(1, *(result(c, benchmarks=[one]) for c, one in values))]))
    assert "regressed in a: 6 ms against 5 (+20%)" in text and "drifted in b: 5.08 ms against 4 (+27%)" in text
    assert "drifted in c" not in text
