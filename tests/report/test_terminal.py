from markdown_it import MarkdownIt

from nightly.records.record import CheckResult, Step
from nightly.report import github, progress, terminal
from nightly.report.problems import next_steps
from tests.helpers import records
from tests.helpers.nights import lock
from tests.helpers.records import CULPRIT, ERROR, HOLD, failed, night, result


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
    withdrawn = result()
    withdrawn.end_withdrawn()
    assert commands(night(0, withdrawn)) == ["nightly build --force --cell a --night 26090105"]


def test_the_summary_names_the_slowest_steps():
    steps = [Step(name=f"[{n}/5] RUN step", seconds=seconds) for n, seconds in enumerate((1, 20, 4000, 30, 600))]
    notes = list(terminal.notes(night(0, result(steps=steps))))
    assert notes == [f"a app: {time} in [{n}/5] RUN step" for time, n in (("1h06m", 2), ("10m00s", 4), ("30s", 3))]


def test_one_test_is_counted_in_the_singular(capsys):
    checks = [CheckResult(name=f"c{count}", status="passed", junit={"tests": count}) for count in (1, 2)]
    terminal.print_record(night(0, result(checks=checks)))
    assert "c1 passed (1 test), c2 passed (2 tests)" in capsys.readouterr().out


def test_failed_tests_are_told_from_all_and_a_regression_is_in_the_last_line(capsys):
    checks = [CheckResult(name="suite", status="failed", junit={"tests": 3, "failures": 1})]
    record = night(0, result(checks=checks, benchmarks=[CheckResult(name="speed", status="regressed")]))
    terminal.print_record(record)
    assert "suite failed (1 of 3 tests failed)" in capsys.readouterr().out
    assert terminal.headline(record).endswith("1 built; 1 benchmark regressed")
