import re

from nightly.records.kinds import RUN
from nightly.records.record import Record
from nightly.report.logs import CellLogs
from nightly.support import stop
from tests.helpers.nights import lock
from tests.helpers.views import broken_night, hours_later


def test_logs_of_an_image_that_the_newest_night_left_out(project, nightly):
    project.engine.passes = lambda order, check: order.job.name == "app"
    project.run(lock(project, 1))
    project.run(hours_later(project, 1, 4), image="app")
    assert "child works: failed" in nightly("logs", "v-1", "--image", "child", "--failed-step")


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
