from markdown_it import MarkdownIt

from nightly.records.record import Record
from nightly.report import github
from tests.helpers.views import MARKUP


def test_summaries_and_annotations(morning):
    summary = (morning.folder / "step.md").read_text()
    assert summary == (morning.folder / "comment.md").read_text()
    page = MarkdownIt().enable("table").render(summary)
    assert "<h2>Night 26010205: 1 built, 1 failed</h2>" in page
    assert "<img" not in page and "<a " not in page
    assert f"<td>op.cpp:3:1: error: {MARKUP.replace('<', '&lt;').replace('>', '&gt;')}</td>" in page

    (command,) = (line for line in morning.second.stderr.splitlines() if line.lstrip().startswith("::"))
    assert command.startswith("::error title=nightly::app in v-2 failed") and "100%25" in command
    assert morning.second.stderr.endswith("\n  nightly bisect --cell v-2 --image app --state gone\n")


def test_a_long_summary_is_cut_to_what_the_step_has_left(morning, tmp_path, monkeypatch):
    record = Record.model_validate_json(morning.second.stdout)
    failed = record.images[1]
    failed.failure.excerpt = "é" * 5000
    record.images = [failed.model_copy(update={"cell": f"c{n}", "reason": f"error {n}"}) for n in range(200)]
    file = tmp_path / "step.md"
    file.write_text("earlier\n" * 10_000)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(file))
    github.publish_record(record)
    assert 1_000_000 < file.stat().st_size <= 1 << 20
    assert MarkdownIt().render(file.read_text()).endswith("have the rest.</em></p>\n")
