import re

from markdown_it import MarkdownIt

from nightly.report import github
from tests.helpers import records
from tests.helpers.nights import lock


def test_plan_writes_its_summary(project, nightly, tmp_path):
    project.run(lock(project, 1), cell="v-1")
    (tmp_path / "lock.json").write_text(lock(project, 1).model_dump_json())
    nightly("plan", "--lock", str(tmp_path / "lock.json"), "--summary", str(tmp_path / "plan.md"))
    page = MarkdownIt().enable("table").render((tmp_path / "plan.md").read_text())
    text = " ".join(re.sub("<.*?>", " ", page).split())
    assert text.startswith("Plan for night 26010105: 2 reuse, 2 build ")
    assert "v-1 app reuse already built" in text and "v-2 app build no earlier good image" in text
    assert lock(project, 1).sources["up"].short in text


def test_a_ref_in_a_sources_key_makes_no_other_github_output(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
    github.publish_lock(records.lock(sources={"up@>=1,<<2": records.source(0)}))
    names = [line.partition("=")[0] for line in (tmp_path / "outputs").read_text().splitlines()]
    assert names == ["up___1___2-commit", "up___1___2-version", "date"]
