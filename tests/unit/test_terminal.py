"""What a run prints while it goes, and when it has ended."""

import re

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from nightly.records.record import CheckResult, Failure, JobId, Step
from nightly.records.records import latest_results
from nightly.report import github, progress, terminal
from nightly.report.difference import Side, difference
from nightly.report.plots import benchmark_plots
from nightly.report.problems import find_problems, next_steps
from tests import records
from tests.nights import lock
from tests.records import CULPRIT, HOLD, night, result

ERROR = "op.cu(12): error: no such type"


def failed(cell, reason=ERROR, excerpt=ERROR, cause="step"):
    failure = Failure(cause=cause, step="[2/3] RUN make", excerpt=excerpt)
    return result(cell, status="failed", key=cell, reason=reason, failure=failure)


def rejected(cell, excerpt):
    check = CheckResult(name="tests", status="failed", rejects=True, reason="exit code 1", excerpt=excerpt)
    return result(cell, status="rejected", digest=cell, checks=[check])


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([failed("a", excerpt=f"{ERROR}\nBuilding x.o"), failed("b", excerpt=f"{ERROR}\nBuilding y.o")], ["ab"]),
        ([failed("a"), failed("b", "other.cu(1): error", "other.cu(1): error")], ["a", "b"]),
        ([failed("a", "stop (exit code: 2)", "no zlib\nstop"), failed("b", "stop (exit code: 2)", "stop")], ["a", "b"]),
        ([failed("a", "killed", "at x.o", "memory"), failed("b", "killed", "at y.o", "memory")], ["ab"]),
        ([rejected("x", "test_3 failed in 1.25s"), rejected("y", "test_3 failed in 11.02s")], ["xy"]),
        ([rejected("x", "test_3 failed"), rejected("y", "test_4 failed")], ["x", "y"]),
    ],
)
def test_only_equal_failures_are_joined(results, expected):
    assert ["".join(problem.cells) for problem in find_problems(results)] == expected


def test_a_shared_failure_is_printed_as_often_for_forty_cells_as_for_one(capsys):
    def times_printed(cells):
        record, view = night(0, *(failed(f"cell-{n}") for n in range(cells))), progress.PlainView()
        for ended in record.images:
            view.finished(ended)
        terminal.print_record(record)
        return "".join([*capsys.readouterr(), *github.record_markdown(record)]).count(ERROR)

    assert times_printed(40) == times_printed(1) > 0


def test_the_summary_shows_holds_patches_flaky_checks_and_what_to_pull(capsys):
    checks = [
        CheckResult(name="gpu", status="passed", flaky=True, reason="flaky: passed on try 2"),
        CheckResult(name="cpu", status="unchecked", platform="linux/arm64", reason="no engine runs it"),
    ]
    held = result(held={"up": HOLD}, culprit=CULPRIT, checks=checks, size=4_200_000_000, pull=310_000_000)
    record = night(0, held, sources={"up": records.patched_source()})
    terminal.print_record(record)
    page = MarkdownIt().enable("table").render("".join(github.record_markdown(record)))
    for text in (capsys.readouterr().out, page.replace("&quot;", '"')):
        for expected in (
            "built, held",
            "up in a is held at 1111111 since night 26010205 (the head is 2222222)",
            CULPRIT.revert,
            "gpu passed (flaky)",
            "cpu on linux/arm64: unchecked, no engine runs it",
            "310 MB of 4.2 GB",
        ):
            assert expected in text
    assert f'<a href="{CULPRIT.link}">' in page and "<a>" not in page and "with nvtx.patch" in page


def test_each_platform_of_a_benchmark_is_a_series_of_its_own():
    measured = [records.benchmark(value, platform=f"linux/{name}") for name, value in (("amd64", 1), ("arm64", 2))]
    record = night(0, result(benchmarks=measured))
    side = Side(record.lock, latest_results([record]))
    found = difference(side, side, {}, lambda _: False)["benchmarks"]
    assert {one["platform"]: one["value"]["old"] for one in found} == {"linux/amd64": 1, "linux/arm64": 2}
    assert len(benchmark_plots([record])) == 2


def test_a_held_commit_is_not_a_source_that_moved():
    good, head = (records.lock(day, sources={"up": records.source(day)}) for day in (0, 1))
    held = head.with_cell("a", good.model_copy(update={"held": {"up": HOLD}}))
    assert len(held.sources) == 2
    found = difference(Side(good, {}), Side(held, {}), {}, lambda _: False)
    assert [moved["source"] for moved in found["sources"]] == ["up"]


def test_a_ref_in_a_sources_key_makes_no_other_github_output(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
    github.publish_lock(records.lock(sources={"up@>=1,<<2": records.source(0)}))
    names = [line.partition("=")[0] for line in (tmp_path / "outputs").read_text().splitlines()]
    assert names == ["up___1___2-commit", "up___1___2-version", "date"]


def test_the_next_command_fits_the_failure(project):
    def commands(record):
        text = next_steps(record.images, record.lock.date, project.registry.store(), ["-c", "my file.yml"])
        steps = [line.strip() for line in text.splitlines()[1::2]]
        assert all(step.endswith(" -c 'my file.yml'") for step in steps)
        return [step.partition(" -c ")[0] for step in steps]

    project.engine.compiles = lambda order: order.build.first_cell == "v-1"
    assert commands(project.run(lock(project, 1))) == ["nightly logs v-2 --failed-step", "nightly build --failed"]
    project.engine.compiles = lambda order: True
    assert commands(project.run(lock(project, 2))) == []
    project.engine.compiles = lambda order: False
    assert commands(project.run(lock(project, 4)))[-1] == "nightly bisect --cell v-1 --image app"
    assert commands(project.run(lock(project, 3)))[0] == "nightly logs v-1 --failed-step --night 26010305"
    assert commands(night(0, result(status="cancelled"))) == ["nightly build --failed --night 26090105"]


def test_the_live_view_shows_progress_the_last_time_and_what_waits():
    view, screen = progress.LiveView(), Console(width=120, color_system=None)
    for cell in "abc":
        view.planned(JobId(cell, "torch"), [], 4320)
        view.planned(JobId(cell, "extras"), [JobId(cell, "torch")], None)
        view.step(JobId(cell, "torch"), "waiting for a builder", waiting=True)
    view.step(JobId("a", "torch"), "[4127/7310] [builder 5/6] RUN make [red]")
    with screen.capture() as shown:
        screen.print(view)
    assert [" ".join(line.split()) for line in re.sub(r"\d\.\ds", "", shown.get()).splitlines()] == [
        "a torch last 1h12m [4127/7310] [builder 5/6] RUN make [red]",
        "waiting for torch: extras in 3 cells",
        "waiting for a builder: torch in 2 cells",
    ]


def test_plain_lines_tell_the_last_time_when_a_build_starts(capsys):
    view, job_id = progress.PlainView(), JobId("a", "torch")
    view.planned(job_id, [], 4320)
    view.step(job_id, "waiting for a builder", waiting=True)
    for step in ("building on one", "[1/2] FROM base", "[1/2] FROM base"):
        view.step(job_id, step)
    said = [line.partition("torch: ")[2] for line in capsys.readouterr().err.splitlines()]
    assert said == ["waiting for a builder", "building on one (took 1h12m last time)", "[1/2] FROM base"]


def test_the_summary_names_the_slowest_steps():
    steps = [Step(name=f"[{n}/5] RUN step", seconds=seconds) for n, seconds in enumerate((1, 20, 4000, 30, 600))]
    notes = list(terminal.notes(night(0, result(steps=steps))))
    assert notes == [f"a app: {time} in [{n}/5] RUN step" for time, n in (("1h06m", 2), ("10m00s", 4), ("30s", 3))]
