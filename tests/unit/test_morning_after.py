"""`plan`, `status`, `diff`, `logs`, `report` and the webhooks, on nights that really ran on an engine in memory."""

import html
import json
import re
from datetime import timedelta

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from nightly.cli import app
from nightly.config.lock import Hold, Lock
from nightly.notify.webhooks import notify
from nightly.records.kinds import LOCK, RUN
from nightly.records.record import Culprit, LastGood, Record
from nightly.records.store import Store
from nightly.report import github, terminal
from nightly.report.logs import CellLogs
from nightly.support import stop
from nightly.support.errors import NightlyError
from sandbox.httpd import Answer, serve
from sandbox.memory.registry import ADDRESS
from tests import records as made_up
from tests.lab import NO_ENGINE
from tests.nights import lock
from tests.records import CULPRIT, HOLD


@pytest.fixture
def nightly(project, monkeypatch):
    """Runs a command on the project's registry, and keeps that command's requests in `requests`."""

    def run(*arguments, configured=True):
        run.requests = []
        store = project.registry.store(lambda *request: run.requests.append(request))
        monkeypatch.setattr(Store, "of_registry", lambda *_: store)
        assert project.planner  # which writes the configuration
        monkeypatch.chdir(project.folder if configured else project.folder / "context")
        done = CliRunner().invoke(app, [*arguments, "--registry", ADDRESS], env=NO_ENGINE, catch_exceptions=False)
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return run


@pytest.fixture
def tell(project):
    """Notifies a webhook of a run, and gives the events that it got. The last chat message is in `chat`."""
    posts = {}

    def webhook(request):
        posts[request.path] = json.loads(request.body)
        return Answer(200)

    def run(record):
        posts.clear()
        notify(project.planner.project, project.registry.store(), record)
        run.chat = posts.get("/chat", {}).get("text")
        return posts.get("/json", {}).get("events", [])

    with serve(webhook) as host:
        project.config["notify"] = [{"url": f"http://{host}/json"}, {"url": f"http://{host}/chat", "format": "slack"}]
        yield run


def kinds(events):
    return [(event["cell"], event["event"]) for event in events]


def hours_later(project, day, hours):
    return project.lock(lock(project, day).time + timedelta(hours=hours), {"up": 100 * day + hours})


def broken_night(project, day):
    project.engine.compiles = lambda order: False
    record = project.run(lock(project, day))
    project.engine.compiles = lambda order: True
    return record


def amended(project, record, **fields):
    """Stores the run again with these fields on each result, as recovery does."""
    later = record.updated + timedelta(seconds=1)
    again = Record(
        lock=record.lock, images=[result.model_copy(update={"finished": later, **fields}) for result in record.images]
    )
    project.registry.store().records.add_run(again)
    return again


def report_text(nightly, tmp_path, **options):
    nightly("report", "-o", str(tmp_path / "page.html"), **options)
    return (tmp_path / "page.html").read_text()


@pytest.fixture
def half_mended(project):
    """Both cells fail at 05:00 of the second day, and only v-1 is built again at 09:00."""
    project.run(lock(project, 1))
    broken_night(project, 2)
    project.run(hours_later(project, 2, 4), cell="v-1")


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


def test_a_night_of_one_cell_is_not_the_last_good_night(half_mended, project, nightly):
    project.run(lock(project, 3))
    assert nightly("diff", "--json")["old"] == "26010105"


def test_diff_of_one_cell_goes_back_to_that_cells_last_good_night(half_mended, project, nightly):
    project.run(lock(project, 3))
    found = nightly("diff", "--cell", "*1", "--json")
    assert (found["old"], {image["cell"] for image in found["images"]}) == ("26010209", {"v-1"})


def test_a_cell_that_left_the_matrix_no_longer_fails(half_mended, project, nightly, tmp_path):
    project.config["variants"]["v"]["matrix"]["n"] = [1]
    assert "2 of 2 images passed" in report_text(nightly, tmp_path)


def test_logs_of_an_image_that_the_newest_night_left_out(project, nightly):
    project.engine.passes = lambda order, check: order.job.name == "app"
    project.run(lock(project, 1))
    project.run(hours_later(project, 1, 4), image="app")
    assert "child works: failed" in nightly("logs", "v-1", "--image", "child", "--failed-step")


def test_a_cell_recovers_once_its_failing_image_alone_is_rebuilt(project, tell):
    project.config["images"]["child"] = project.config["images"]["app"] | {"args": {"OTHER": "1"}}
    project.engine.compiles = lambda order: order.build.name != "app"
    assert kinds(tell(project.run(lock(project, 1), cell="v-1"))) == [("v-1", "failing")]
    project.engine.compiles = lambda order: True
    assert kinds(tell(project.run(hours_later(project, 1, 4), cell="v-1", image="app"))) == [("v-1", "recovered")]


def test_each_cell_recovers_in_its_own_night(project, tell):
    failed = broken_night(project, 1)
    assert kinds(tell(failed)) == [("v-1", "failing"), ("v-2", "failing")]
    assert tell.chat.count("a.cpp:1:1: error") == 1
    newer, finished = project.run(lock(project, 2), cell="v-1"), project.run(failed.lock, cell="v-2")
    both = Record(lock=newer.lock, images=[*newer.images, *finished.images])
    assert kinds(tell(both)) == [("v-1", "recovered"), ("v-2", "recovered")]


def test_webhooks_hear_of_a_hold_its_culprit_and_its_end_once_each(project, tell):
    def night(day, **fields):
        return tell(amended(project, project.run(lock(project, day), cell="v-1"), **fields))

    assert night(1) == []
    (held,) = night(2, held={"up": HOLD})
    assert held["event"] == "held" and Hold(**held["held"]["up"]) == HOLD
    assert "up is held at 1111111 since night 26010205" in tell.chat and HOLD.reason in tell.chat
    assert night(3, held={"up": HOLD}) == []
    (found,) = night(4, held={"up": HOLD}, culprit=CULPRIT)
    assert found["event"] == "culprit" and Culprit(**found["culprit"]) == CULPRIT
    assert CULPRIT.link in tell.chat and CULPRIT.revert in tell.chat and "Add &lt;a&gt; bug" in tell.chat
    assert night(5, held={"up": HOLD}, culprit=CULPRIT) == []
    assert night(6) == [{"cell": "v-1", "event": "released", "images": [], "released": ["up"]}]
    assert night(7) == []


def test_a_hold_that_runs_out_is_not_released_until_the_head_passes(project, tell):
    tell(amended(project, project.run(lock(project, 1)), held={"up": HOLD}))
    assert kinds(tell(broken_night(project, 2))) == [("v-1", "failing"), ("v-2", "failing")]
    assert kinds(tell(project.run(lock(project, 3), cell="v-1"))) == [("v-1", "recovered"), ("v-1", "released")]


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


def test_plan_writes_its_summary(project, nightly, tmp_path):
    project.run(lock(project, 1), cell="v-1")
    (tmp_path / "lock.json").write_text(lock(project, 1).model_dump_json())
    nightly("plan", "--lock", str(tmp_path / "lock.json"), "--summary", str(tmp_path / "plan.md"))
    page = MarkdownIt().enable("table").render((tmp_path / "plan.md").read_text())
    text = " ".join(re.sub("<.*?>", " ", page).split())
    assert text.startswith("Plan for night 26010105: 2 reuse, 2 build ")
    assert "v-1 app reuse already built" in text and "v-2 app build no earlier good image" in text
    assert lock(project, 1).sources["up"].short in text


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


def test_diff_reads_no_night_before_the_last_good_one(project, nightly):
    for day in range(1, 6):
        project.run(lock(project, day))
    nightly("diff")
    assert {name.split("-")[1] for _, _, name in nightly.requests if name.startswith("run-")} == {
        "26010405",
        "26010505",
    }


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
                counts[command[0], day + 1] = len(nightly.requests)
    assert counts["status", 100] <= counts["status", 3] + 4
    assert counts["diff", 100] <= counts["diff", 3]
    assert counts["report", 100] < 150 + 40  # and a note for each job


def test_a_webhook_that_was_down_hears_the_news_in_the_next_run(project):
    heard, down = [], ["/b"]

    def webhook(request):
        if request.path in down:
            return Answer(400)
        heard.append((request.path, *kinds(json.loads(request.body)["events"])))
        return Answer(200)

    with serve(webhook) as host:
        project.config["notify"] = [{"url": f"http://{host}/{name}"} for name in "ab"]
        project.config["variants"]["v"]["matrix"]["n"] = [1]
        for day in (1, 2, 3):
            notify(project.planner.project, project.registry.store(), broken_night(project, day))
            down.clear()
    assert heard == [("/a", ("v-1", "failing")), ("/b", ("v-1", "failing"))]


def test_only_a_webhook_that_asks_hears_what_was_published(project, tell):
    project.config["notify"][0]["events"] = ["published"]
    record = project.run(lock(project, 1), cell="v-1")
    (event,) = tell(record)
    assert [(one["digest"], one["tags"]) for one in event["published"]] == [(r.digest, r.tags) for r in record.images]
    assert tell.chat is None and tell(project.run(lock(project, 1), cell="v-1")) == []


def test_a_message_has_the_run_the_next_command_and_the_end_of_a_hold(project, tell, monkeypatch):
    monkeypatch.setenv("CI_JOB_URL", "https://ci.example/jobs/7")
    project.run(lock(project, 1))
    tell(broken_night(project, 2))
    assert "https://ci.example/jobs/7" in tell.chat and "next: nightly logs v-1 --failed-step" in tell.chat
    project.config["recover"] = {"hold": "7d"}
    assert kinds(tell(broken_night(project, 3))) == [("v-1", "held"), ("v-2", "held")]  # and not `recovered`
    assert "The hold ends on 2026-01-10" in tell.chat


def test_the_webhooks_hear_that_a_tag_names_a_failing_image(project, tell):
    project.run(lock(project, 1))
    project.config["images"]["app"]["checks"]["new"] = {"run": ["new"]}
    project.engine.passes = lambda order, check: check.name != "new"
    assert tell(project.run(lock(project, 2, version=1)))[0]["failing_tags"] == ["app", "child"]


def test_following_from_another_machine_shows_a_later_run_of_the_night(project, monkeypatch, capsys):
    failed, records = broken_night(project, 1), project.registry.store().records
    records.write(RUN, "26010105-00-0", Record(lock=failed.lock, running=True))

    def meanwhile(seconds):
        monkeypatch.undo()
        project.run(failed.lock)
        project.registry.store().records.write(RUN, "26010105-00-0", Record(lock=failed.lock))

    monkeypatch.setattr(stop, "sleep", meanwhile)
    CellLogs(records, records.night("26010105"), "v-1", "app").follow(project.state)
    assert re.findall(r"==> app: (\w+)", capsys.readouterr().out) == ["failed", "built"]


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
