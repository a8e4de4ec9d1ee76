import json
from types import SimpleNamespace

from nightly.config.lock import Hold
from nightly.config.model import Webhook
from nightly.notify import webhooks
from nightly.notify.webhooks import notify
from nightly.records.record import Culprit, Record
from sandbox.fakes import httpd
from sandbox.fakes.httpd import Answer, serve
from tests.helpers.nights import lock
from tests.helpers.records import CULPRIT, HOLD
from tests.helpers.views import amended, broken_night, hours_later


def kinds(events):
    return [(event["cell"], event["event"]) for event in events]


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


def test_a_message_for_discord_is_cut_to_its_limit():
    posts = []
    events = [SimpleNamespace(cell=f"v-{n}", text=f"{n} <\x07🔥" * 20, as_json=dict, details={}) for n in range(50)]
    with httpd.serve(lambda request: posts.append(json.loads(request.body)) or httpd.Answer()) as host:
        webhooks._post(Webhook(url=f"http://{host}/api/webhooks/1/token/slack", format="slack"), "26010105", events)
    assert 3900 < len(posts[0]["text"].encode("utf-16-le")) <= 4000
    assert "\x07" not in posts[0]["text"]
