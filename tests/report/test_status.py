import html
import re
from datetime import UTC, datetime
from unittest import mock

import pytest
from markdown_it import MarkdownIt

from nightly.config.lock import Lock
from nightly.notify import webhooks
from nightly.records.kinds import LOCK
from nightly.records.record import LastGood, Record
from nightly.report import github, status, terminal
from nightly.support import clock
from nightly.support.errors import NightlyError
from sandbox.fakes.memory.registry import ADDRESS
from tests.helpers import records as made_up
from tests.helpers.nights import lock, night
from tests.helpers.operating import grid
from tests.helpers.records import CULPRIT, HOLD
from tests.helpers.views import amended


def report_text(nightly, tmp_path, **options):
    nightly("report", "-o", str(tmp_path / "page.html"), **options)
    return (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.usefixtures("half_mended")
class TestACellThatWasNotRebuiltStillFails:
    def test_in_the_report(self, nightly, tmp_path, configured):
        page = report_text(nightly, tmp_path, configured=configured)
        assert "2 of 4 images passed" in page
        current = page.partition('id="failures"')[2].partition("<details>")[0]
        assert "a.cpp:1:1: error" in current and "v-2" in current and "v-1" not in current

    def test_in_diff(self, nightly, configured):
        found = nightly("diff", "--json", configured=configured)
        assert (found["old"], found["new"]) == ("26010105", "26010209")
        statuses = {(image["cell"], image["image"]): image["status"]["new"] for image in found["images"]}
        assert (statuses["v-1", "app"], statuses["v-2", "app"]) == ("built", "failed")

    def test_in_status(self, nightly, configured):
        text = nightly("status", configured=configured)
        assert "\napp in v-2 failed at [1/1] RUN: a.cpp:1:1: error\n" in text
        assert text.endswith(f"  nightly bisect --cell v-2 --image app --registry {ADDRESS}\n")
        last_good = re.findall(r"(app|child) +(\d{8}) ", text)
        assert last_good == [("app", "26010209"), ("child", "26010209"), ("app", "26010105"), ("child", "26010105")]


def test_status_looks_behind_the_nights_that_it_shows(half_mended, nightly):
    image = nightly("status", "--nights", "1", "--json")["cells"][1]["images"][0]
    assert image.items() >= {"status": "failed", "cause": "step", "night": "26010205", "last_good": "26010105"}.items()


def test_a_cell_that_left_the_matrix_no_longer_fails(half_mended, project, nightly, tmp_path):
    project.config["variants"]["v"]["matrix"]["n"] = [1]
    assert "2 of 2 images passed" in report_text(nightly, tmp_path)


def test_status_and_diff_show_a_hold(project, nightly):
    project.run(lock(project, 1))
    amended(project, project.run(lock(project, 2)), held={"up": HOLD}, culprit=CULPRIT)
    text = nightly("status")
    assert text.splitlines()[1].split()[:3] == ["v-1", "built", "held"]
    for expected in (
        "up in v-1 is held at 1111111 since night 26010205",
        "(the same in v-2)",
        HOLD.reason,
        CULPRIT.link,
        CULPRIT.revert,
    ):
        assert text.count(expected) == 1
    cell = nightly("status", "--json")["cells"][0]
    assert cell["nights"]["26010205"] == "built" and cell["images"][0]["held"]["up"]["since"] == "26010205"
    assert "- → up" in nightly("diff")


def test_a_withdrawn_image_is_not_offered(project, nightly, tmp_path):
    project.run(lock(project, 1))
    bad = project.run(lock(project, 2)).find(("v-1", "child"))
    project.registry.store().records.withdraw(bad.digest)
    page = report_text(nightly, tmp_path)
    assert f"pull {ADDRESS}/child:v-1-26010105" in page and "child:v-1-26010205" not in page
    text = nightly("status")
    assert text.splitlines()[1].split()[:3] == ["v-1", "built", "withdrawn"]
    assert "child in v-1 was withdrawn" in text and "child:v-1-26010205" not in text
    assert "built → withdrawn" in nightly("diff")
    project.run(lock(project, 3))
    assert nightly("diff", "--json")["old"] == "26010105"


def damage(project, pattern):
    documents = project.registry.documents["nightly-records"]
    for name in filter(re.compile(pattern).match, list(documents)):
        documents[name] = b"{"


@pytest.mark.parametrize("pattern", ["run-26010305", "(run|lock)-26010305"])
def test_views_go_on_without_a_night_that_cannot_be_read(project, nightly, tmp_path, pattern):
    for day in (1, 2, 3):
        project.run(lock(project, day))
    damage(project, pattern)
    assert "run-26010305" in nightly("status", "--json")["warnings"][0]
    assert nightly("diff").startswith("night 26010105 → 26010205\n")
    assert "==> app: built <==" in nightly("logs", "v-1")
    page = report_text(nightly, tmp_path)
    assert "4 of 4 images passed" in page and "going on without run-26010305" in page


@pytest.mark.parametrize("command", ["status --max-age 1d", "diff", "logs v-1", "report"])
def test_with_no_night_to_read_views_say_so(project, nightly, command):
    project.run(lock(project, 1))
    damage(project, "")
    with pytest.raises(NightlyError, match="none of the records of 26010105 can be read"):
        nightly(*command.split(), configured=False)


def test_requests_do_not_grow_with_the_nights(project, nightly, tmp_path):
    """Forty cells, each with a record of its own. One has failed ever since the second night."""
    project.config["variants"]["v"]["matrix"]["n"] = list(range(40))
    del project.config["images"]["child"]
    records, counts = project.registry.store().records, {}
    for day in range(100):
        locked = Lock.at(lock(project, day + 1).time)
        records.write(LOCK, locked.date, locked)
        for n in range(40):
            result = made_up.result(f"v-{n}", status="failed" if day and not n else "built")
            records.add_run(Record(lock=locked, images=[result], updated=locked.time))
            if result.good:
                records.save_last_good(LastGood(date=locked.date, time=locked.time, result=result))
        if day:
            records.bundle(records.dates()[-2])  # as the next night does
        if day + 1 in (3, 100):
            for command in (["status"], ["diff"], ["report", "-o", str(tmp_path / "page.html")]):
                nightly(*command)
                pages = [request for request in nightly.requests if request[0] == "PAGE"]
                assert len(pages) <= (day + 1) * 45 // 1000  # the one cost that grows: a thousand tags to a page
                counts[command[0], day + 1] = len(nightly.requests) - len(pages)
    assert counts["status", 100] <= counts["status", 3] + 4
    assert counts["diff", 100] <= counts["diff", 3]
    assert counts["report", 100] < 150 + 40  # and a note for each job


def test_only_a_projects_only_cell_can_go_unnamed(project, nightly):
    project.run(lock(project, 1))
    with pytest.raises(NightlyError, match="name a CELL; the project has v-1, v-2"):
        nightly("logs")
    project.config["variants"]["v"]["matrix"]["n"] = [1]
    project.run(lock(project, 2))
    assert "==> app: built <==" in nightly("logs")
    assert nightly("rollback", "--json")["images"][0]["night"] == "26010105"


def test_every_view_names_the_new_and_the_fixed_tests_as_text(project, nightly, tell, tmp_path):
    odd = "<b>[x](y)"
    project.config["images"]["app"]["checks"] = {"suite": {"run": "suite", "fail-on": "new-failures"}}
    project.config["variants"]["v"]["matrix"]["n"] = [1]
    failing_by_night = {1: {"known", "mended"}, 2: {"known", odd}, 3: {"known"}}
    commits = {lock(project, day).sources["up"].commit: day for day in failing_by_night}

    def run_tests(digest, tests):
        failing = failing_by_night[commits[project.engine.built[digest].build.inputs.sources["up"].commit]]
        return {html.escape(test): test not in failing for test in tests or ("known", "mended", odd)}

    project.engine.run_tests = run_tests
    assert tell(project.run(lock(project, 1), rebaseline=True)) == []
    record = project.run(lock(project, 2))
    words = f"suite of app: newly failed: {odd}; fixed: mended; 1 known failure"
    assert f"v-1 {words}" in terminal.notes(record)
    assert words in nightly("status") and words in nightly("diff")
    nightly("report", "-o", str(tmp_path / "page.html"))
    assert html.escape(words) in (tmp_path / "page.html").read_text()
    assert "<b>" not in MarkdownIt().render("".join(github.record_markdown(record)))
    facts = {"check": "suite", "platform": None, "newly_failed": [odd], "fixed": ["mended"], "known_failures": 1}
    assert nightly("diff", "--json")["images"][0]["tests"] == [facts]
    assert nightly("status", "--json")["cells"][0]["images"][0]["tests"] == [facts | {"missing": 0}]
    failing, tests = tell(record)
    assert (failing["event"], tests["tests"]) == ("failing", [facts | {"image": "app", "missing": 0}])
    assert html.escape(words) in tell.chat

    assert [event["event"] for event in tell(project.run(lock(project, 3)))] == ["recovered", "tests"]
    assert tell(project.run(lock(project, 4, version=3))) == []


@pytest.mark.parametrize("tag", ["${{ cell }}-v1", "${{ cell }}-${{ date }}"])
def test_status_says_that_an_image_whose_tag_has_no_date_is_never_refreshed(project, tag):
    project.config["images"] = {"app": project.config["images"]["app"] | {"tags": [tag]}}
    for day in (1, 90):
        night(project, day, version=1)
    said = "app in v-1 has not been refreshed since night 26010105; a refresh needs a new tag, so put ${{ date }} in"
    assert [caution.startswith(said) for caution in status.cautions(grid(project))][:1] == [True] * ("v1" in tag)


def test_what_a_machine_with_the_last_good_image_must_pull(project):
    assert [night(project, day, version)["v-1/app"].pull for day, version in ((1, 1), (2, 2), (3, 2))] == [1001, 1, 0]


def test_an_allowed_skip_is_called_untested_everywhere(project, skippable, monkeypatch):
    posted = []
    monkeypatch.setattr(webhooks, "_post", lambda hook, date, events: posted.extend(events) or True)
    project.config["notify"] = [{"url": "http://hook.invalid"}]
    for day in (1, 2):
        record = project.run(lock(project, day), cell="v-1")
        webhooks.notify(project.planner.project, project.registry.store(), record)
    assert [(event.kind, event.details) for event in posted] == [("untested", {"untested": ["gpu of app"]})]
    assert "⚠️ built, untested" in "".join(github.record_markdown(record))
    grid = status.grid(project.registry.store(), project.planner.project, ["v-1"], 1, None)
    assert grid.rows[0].shown == {"26010205": "untested"}
    assert status.as_json(grid, [])["cells"][0]["last_good"][0]["untested"] == ["gpu"]


def test_show_says_that_an_image_has_failed_a_new_check_since_it_passed(project, nightly, monkeypatch):
    monkeypatch.setattr("nightly.report.contents.layers_of", lambda *_: ([], None))  # an image in memory has none
    night(project, 1)
    project.config["images"]["app"]["checks"]["new"] = {"run": ["new"]}
    project.engine.passes = lambda order, check: check.name != "new"
    night(project, 2, version=1)
    assert "app, night 26010105: built, but has failed new since" in nightly("show", "v-1", "--image", "app")


def test_downloads_are_as_old_as_the_image_that_took_them(project, nightly):
    def ages_after(day):
        project.run(project.lock(datetime(2026, 1, day, 5, 45, tzinfo=UTC), {"up": day}))
        text = nightly("status")
        assert "  AGE OF DOWNLOADS  " in text
        return re.search(r" (\S+) +app +\d{8} +(\S+)", text).groups()

    with mock.patch.object(clock, "system_time", lambda: datetime(2026, 1, 2, 5, 50, tzinfo=UTC)):
        assert ages_after(1) == ("24h05m", "24h05m")
        assert ages_after(2) == ("5m00s", "24h05m")
