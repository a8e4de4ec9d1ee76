import threading

from tests.helpers.nights import night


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
