"""`fail-on: new-failures` and `always`: the real check runner, on a lane whose images are tables of results."""

import contextlib
import json
import time
import tracemalloc
from types import SimpleNamespace
from xml.sax.saxutils import quoteattr

import pytest

from nightly.check import junit
from nightly.check.command import Commands
from nightly.check.local import PlatformEngines
from nightly.check.model import CheckOrder
from nightly.check.runner import CheckRunner
from nightly.config.load import load
from nightly.engine.containers import Exit
from nightly.engine.images import EngineImages
from nightly.plan.planner import Planner
from nightly.plan.tree import Snapshots
from nightly.records.store import Logs, Store
from nightly.support import secrets
from nightly.support.errors import CannotRun, NightlyError, UsageError
from nightly.support.state import State

INSIDE = {"pass": "", "fail": '<failure message="wrong&#10;more"/>', "skip": "<skipped/>"}
GREEN = {f"t{number}": "pass" for number in range(20)}


def xml(results):
    cases = (
        f'<testcase classname="m" name={quoteattr(name)}>{INSIDE[how]}</testcase>' for name, how in results.items()
    )
    return f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>"


class Bench:
    """`images` has each image's results by test. A list of results is a flaky test's, one for each run."""

    def __init__(self, folder):
        self.folder, self.images, self.runs = folder, {}, []
        self.check = {"run": "suite", "fail-on": "new-failures"}
        self.honours_ids, self.after_run = True, lambda out: None
        (folder / "app").mkdir()
        (folder / "app/Dockerfile").write_text("FROM scratch\n")

    def require(self, spec, platform):
        """It runs any check."""

    def allocate(self, task):
        task.on_start()
        return contextlib.nullcontext(lambda out: self._run(task, out))

    def _run(self, task, out):
        name = task.images[0].removeprefix("sha256:")
        if isinstance(self.images[name], Exception):
            raise self.images[name]
        wanted = {test.removeprefix("m::") for test in task.tests}
        self.runs.append((name, *sorted(wanted)))
        results = {
            test: how.pop(0) if isinstance(how, list) else how
            for test, how in self.images[name].items()
            if test in wanted or not (wanted and self.honours_ids)
        }
        out.mkdir()
        (out / "junit.xml").write_text(xml(results))
        return self.after_run(out) or Exit(int("fail" in results.values()))

    def judge(self, image, results=None, *, good=None, only=(), rebaseline=False):
        self.images[image], self.runs = self.images[image] if results is None else results, []
        config = {"images": {"app": {"context": "app", "checks": {"suite": self.check}}}}
        (self.folder / "nightly.yml").write_text(json.dumps(config))
        project, state = load([self.folder / "nightly.yml"]), State(self.folder / "state")
        state.work.mkdir(parents=True, exist_ok=True)
        (job,) = Planner(project, state.folder).offline().jobs.values()
        store = Store.of_machine("nightly", EngineImages(), state)
        commands = Commands(project.config, store, state, Snapshots(state.work))
        engines, logs = PlatformEngines(self, (), list), Logs(store, state, "26010105", str(time.monotonic_ns()))
        runner = CheckRunner(store, commands, engines, logs, chosen_baseline=False, rebaseline=rebaseline)
        job = SimpleNamespace(**vars(job) | {"checks": [job.checks[0].only(only)], "id": job.id})
        (verdict,) = runner.start(CheckOrder(job, f"sha256:{image}", str, len, good and f"sha256:{good}"))
        return verdict.result()[0]


@pytest.fixture
def bench(tmp_path):
    """Its last good image is `a`, in which t0 is known to fail."""
    made = Bench(tmp_path)
    assert made.judge("a", GREEN | {"t0": "fail"}, rebaseline=True).status == "passed"
    return made


def test_with_no_good_image_any_failure_rejects(tmp_path):
    bench = Bench(tmp_path)
    outcome = bench.judge("a", GREEN | {"t0": "fail"})
    assert outcome.rejects and "--rebaseline" in outcome.reason
    assert bench.judge("b", GREEN).status == "passed"


def test_a_known_failure_passes_and_runs_only_once(bench):
    outcome = bench.judge("b", GREEN | {"t0": "fail"}, good="a")
    assert (outcome.status, outcome.junit.failed_tests, outcome.junit.known_failures) == ("passed", ["m::t0"], 1)
    assert bench.runs == [("b",)]


def test_a_new_failure_is_confirmed_in_both_images_and_named(bench):
    outcome = bench.judge("b", GREEN | {"t1": "fail", "added": "fail"}, good="a")
    assert (outcome.rejects, outcome.reason) == (True, "2 new failures: m::added, m::t1")
    assert (outcome.junit.newly_failed, outcome.junit.fixed) == (["m::added", "m::t1"], ["m::t0"])
    assert outcome.excerpt == "m::added: wrong\nm::t1: wrong"
    assert bench.runs == [("b",), ("b", "added", "t1"), ("a", "added", "t1")]
    assert bench.judge("b", good="a").rejects


def test_a_failure_that_the_good_image_has_by_now_blames_nothing(bench):
    bench.images["a"]["t1"] = "fail"
    outcome = bench.judge("b", GREEN | {"t1": "fail"}, good="a")
    assert (outcome.status, outcome.junit.known_failures) == ("passed", 1)


@pytest.mark.parametrize("honours_ids", [True, False])
def test_neither_a_flaky_nor_a_mended_test_is_excused_the_next_night(bench, honours_ids):
    bench.honours_ids = honours_ids
    outcome = bench.judge("b", GREEN | {"t1": ["fail", "pass", "pass"]}, good="a")
    assert (outcome.status, outcome.flaky, outcome.junit.failed_tests) == ("passed", True, [])
    assert bench.judge("c", GREEN | {"t0": "fail", "t1": "fail"}, good="b").junit.newly_failed == ["m::t0", "m::t1"]


def test_an_image_that_was_tagged_untested_makes_no_failure_known(bench):
    bench.check["allow-skip"] = True
    assert bench.judge("b", CannotRun("no GPU"), good="a").status == "skipped"
    broken = GREEN | {"t0": "fail", "t1": "fail"}
    for image in ("b", "c", "b"):
        assert bench.judge(image, broken, good="b").junit.newly_failed == ["m::t1"]


def test_an_edited_check_asks_the_good_image_again(bench):
    bench.check["run"], bench.images["a"] = "mended suite", GREEN
    assert bench.judge("b", GREEN | {"t0": "fail"}, good="a").junit.newly_failed == ["m::t0"]


@pytest.mark.parametrize("error", [NightlyError("cannot pull"), CannotRun("the queue is full")])
def test_a_good_image_that_cannot_run_excuses_only_what_is_on_record(bench, error):
    bench.check |= {"allow-skip": True, "run": "edited"}
    bench.images["a"] = error
    outcome = bench.judge("b", GREEN | {"t0": "fail", "t1": "fail"}, good="a")
    assert (outcome.rejects, outcome.junit.newly_failed) == (True, ["m::t1"])


def cut(out):
    (out / "more.xml").write_text(xml(GREEN)[:-40])


@pytest.mark.parametrize(
    ("after_run", "words"),
    [
        (lambda out: Exit(None), "stopped after"),
        (lambda out: Exit(139), "exit code 139"),
        (lambda out: Exit(1, out_of_memory=True), "lack of memory"),
        (lambda out: (out / "junit.xml").unlink(), "no JUnit file"),
        (cut, "more.xml is cut short"),
        (lambda out: (out / "junit.xml").write_text(xml(GREEN)) and Exit(2), "exit code 2, but no test"),
        (lambda out: Exit(1, other_codes=(1,)), "exit code 1 on node 1, but no test"),
        (lambda out: (out / "junit.xml").write_text(xml(dict.fromkeys(GREEN, "skip"))) and Exit(0), "every test"),
    ],
)
@pytest.mark.parametrize("rebaseline", [False, True])
def test_a_run_that_is_not_whole_never_passes(bench, after_run, words, rebaseline):
    bench.after_run = after_run
    outcome = bench.judge("b", GREEN | {"t0": "fail"}, good="a", rebaseline=rebaseline)
    assert outcome.rejects and words in outcome.reason


def test_a_tenth_of_the_tests_may_go_and_more_only_by_rebaseline(bench):
    assert bench.judge("b", GREEN | {"t1": "skip"}, good="a").junit.missing == 1
    shrunken = {test: how for test, how in GREEN.items() if test != "t2"} | {"t1": "skip"}
    outcome = bench.judge("c", shrunken, good="a")
    assert outcome.rejects and outcome.reason.startswith("2 of the 19 tests that passed")
    assert bench.judge("c", good="a", rebaseline=True).status == "passed"
    assert bench.judge("d", shrunken, good="c").junit.missing == 0


def test_a_trial_runs_only_its_tests_and_its_pass_is_none_of_the_whole(bench):
    assert bench.judge("b", GREEN | {"t2": "fail"}, good="a").rejects
    assert bench.judge("b", good="a", only=["m::t1"]).status == "passed" and bench.runs == [("b", "t1")]
    assert bench.judge("b", good="a", only=["m::t1", "m::t2"]).junit.newly_failed == ["m::t2"]
    bench.check["allow-skip"] = True
    assert bench.judge("b", CannotRun("no GPU"), good="a").rejects


def test_a_trial_that_does_not_report_its_tests_runs_the_whole_suite(bench):
    assert bench.judge("b", GREEN, good="a", only=["m::absent"]).status == "passed"
    assert bench.runs == [("b", "absent"), ("b",)]


def test_always_runs_again_and_a_new_advisory_blames_no_image(tmp_path):
    bench = Bench(tmp_path)
    bench.check["always"] = True
    assert bench.judge("a", {}).status == "passed"
    outcome = bench.judge("a", {"CVE-1": "fail"}, good="a")
    assert (outcome.status, outcome.remembered, outcome.junit.known_failures) == ("passed", False, 1)
    assert bench.judge("b", {"CVE-1": "fail", "CVE-2": "fail"}, good="a").junit.newly_failed == ["m::CVE-2"]
    assert bench.judge("c", {}, good="a").junit.fixed == ["m::CVE-1"]


def test_a_pass_with_known_failures_is_no_pass_of_an_ordinary_check_which_names_its_tests_too(bench):
    assert bench.judge("a", good="a").remembered
    bench.check = {"run": "suite"}
    outcome = bench.judge("a", GREEN | {"t0": "fail", "t1": "fail"}, good="a")
    assert (outcome.reason, outcome.junit.failed_tests) == ("exit code 1", ["m::t0", "m::t1"])
    assert outcome.junit.newly_failed == ["m::t1"]


def test_a_name_is_one_line_of_text_without_secrets(bench, monkeypatch):
    monkeypatch.setattr(secrets, "_known", ["hunter2"])
    outcome = bench.judge("b", GREEN | {"x[hunter2\n::error::\u202e]": "fail"}, good="a")
    assert outcome.junit.newly_failed == ["m::x[***\\n::error::\\u202e]"]


def test_past_the_limit_it_is_refused(bench, monkeypatch):
    monkeypatch.setattr(junit, "MOST_TESTS", 19)
    assert "over 19 tests, which is the limit" in bench.judge("b", GREEN, good="a").reason


def test_a_benchmark_has_no_tests(tmp_path):
    benchmarks = {"speed": {"run": "true", "fail-on": "new-failures"}}
    (tmp_path / "nightly.yml").write_text(json.dumps({"images": {"app": {"context": ".", "benchmarks": benchmarks}}}))
    with pytest.raises(UsageError, match="`fail-on` is for checks"):
        load([tmp_path / "nightly.yml"])


def test_a_hundred_thousand_tests_cost_little(tmp_path):
    bench = Bench(tmp_path)
    name = "test_forward_matches_the_reference_on_every_backend[cuda-bfloat16-{0}-contiguous-{0}]".format
    content = xml({name(number): "pass" if number % 20 else "fail" for number in range(100_000)}).encode()
    bench.after_run = lambda out: (out / "junit.xml").write_bytes(content) and Exit(1)
    bench.judge("a", {}, rebaseline=True)
    started = time.process_time()
    outcome = bench.judge("b", {}, good="a")
    seconds = time.process_time() - started
    tracemalloc.start()
    bench.judge("c", {}, good="b")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{seconds:.1f} s, {peak / 1e6:.0f} MB, {len(outcome.model_dump_json())} bytes in the record")
    assert (outcome.status, outcome.junit.known_failures) == ("passed", 5000)
    assert seconds < 5 and peak < 150e6
    assert len(outcome.model_dump_json()) < 120_000  # all that `status` reads of them


@pytest.mark.parametrize("recipe", ["wheels", "nightly"])
def test_the_recipe_downstream_goes_on_top_of_the_others(tmp_path, recipe):
    (tmp_path / "nightly.yml").write_text(f"extends: [{recipe}, downstream]\nvars: {{downstream-tests: test/few}}")
    jobs = Planner(load([tmp_path / "nightly.yml"]), tmp_path / "state").offline().jobs.values()
    checks = [check.spec for job in jobs for check in job.checks if check.name == "downstream"]
    assert checks and all(check.fails_on_new and check.run.endswith("downstream.py test/few") for check in checks)
