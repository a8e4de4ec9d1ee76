import re

from rich.console import Console

from nightly.records.record import JobId
from nightly.report import progress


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
