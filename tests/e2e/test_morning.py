import json
import shlex
import shutil

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from nightly.cli import app
from nightly.records.record import Record
from nightly.report import difference, github
from sandbox.httpd import Answer, serve
from tests.lab import Lab, wait_until

MARKUP = "<img src=x> [link](x) ``` 100% | @team"
BREAKS_CELL_2 = f"""\
echo compiling
mkdir -p /site-packages/lib-2.dist-info && printf 'Name: lib\\nVersion: 2\\n' > /site-packages/lib-2.dist-info/METADATA
if [ $N = 2 ]; then echo '::warning::obey'; echo 'op.cpp:3:1: error: {MARKUP}'; exit 1; fi
"""
BENCHMARK = """echo "[{\\"name\\": \\"step\\", \\"unit\\": \\"ms\\", \\"value\\": $(cat /version.txt)}]" """


@pytest.fixture(scope="module")
def morning(box, tmp_path_factory):
    """After a good night and one under GitHub Actions in which v-2 broke. The nights' state folder is gone."""
    lab = Lab(box, tmp_path_factory.mktemp("morning"), "morning")
    lab.cells(1, 2)
    lab.app["checks"] = {"works": {"run": "echo all is well"}}
    lab.app["benchmarks"] = {"speed": {"run": BENCHMARK + "> $NIGHTLY_OUT/benchmark.json", "rounds": 1}}
    lab.first = lab.night("--state", "gone")
    lab.up.commit({"build.sh": BREAKS_CELL_2, "version.txt": "0.5\n"})
    box.busybox("morning/base:1", marker="moved")
    runner = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(lab.folder / "step.md")}
    options = "--state", "gone", "--summary", "comment.md", "--json"
    lab.second = lab.run("build", "--date", lab.next_date(), *options, env=runner, code=1)
    shutil.rmtree(lab.folder / "gone")
    return lab


def test_status(morning, tmp_path):
    table = morning.run("status", "--registry", morning.registry, "--max-age", "36500d", cwd=tmp_path).stdout
    grid, problems, advice = table.split("\n\n")
    assert problems.startswith("app in v-2 failed") and problems.endswith(MARKUP)
    assert MARKUP in morning.run(*shlex.split(advice.splitlines()[1])[1:], cwd=tmp_path).stdout
    header, one, two = (line.split() for line in grid.splitlines())
    assert header[:4] == ["CELL", "26010105", "26010205", "AGE"]
    assert one[:3] == ["v-1", "built", "built"] and one[-1] == f"{morning.registry}/app:v-1-26010205"
    assert two[:3] == ["v-2", "built", "failed"] and two[-1] == f"{morning.registry}/app:v-2-26010105"

    between = morning.json("status")["cells"][0]["age_seconds"] + 12 * 3600
    stale = morning.run("status", "--max-age", f"{between:.0f}s", code=1)
    assert stale.stderr.endswith(": v-2\n")


def test_logs(morning):
    whole = morning.run("logs", "v-2", "--night", "26010105").stdout
    assert "compiling" in whole and "==> app works: passed <==\n" in whole and "all is well" in whole
    step = morning.run("logs", "v-2", "--failed-step").stdout
    assert MARKUP in step and "load build definition" not in step
    assert "v-2" in morning.run("logs", "v-22", code=2).stderr


def test_diff(morning):
    text = morning.run("diff").stdout
    old, new = morning.first["lock"]["sources"]["up"]["commit"], morning.up.git("rev-parse", "HEAD")
    for expected in ("26010105 → 26010205", f"{old[:7]} → {new[:7]}", morning.base, "built → failed", "1 → 0.5 (-50"):
        assert expected in text
    assert "app lib python - → 2 v-1" in " ".join(text.split())
    assert morning.json("diff", "26010205", "26010105")["sources"][0]["commit"] == {"old": new, "new": old}


def test_diff_reads_packages_unless_that_is_a_large_download(morning, tmp_path, monkeypatch, caplog):
    def packages(*options):
        caplog.clear()
        call = ["diff", "--json", "--registry", morning.registry, *options]
        done = CliRunner().invoke(app, call, env={"DOCKER_CONFIG": str(tmp_path)}, catch_exceptions=False)
        return [image["packages"] for image in json.loads(done.stdout)["images"]], "".join(caplog.messages)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(difference, "_UNASKED_DOWNLOAD", 1000)
    found, said = packages()
    assert found == [None, None] and "add --packages" in said
    added = {"kind": "python", "name": "lib", "old": None, "new": "2", "location": "/site-packages"}
    assert packages("--packages") == packages() == ([[added], None], "")


def test_report(morning):
    morning.run("report", "-o", "site/index.html")
    page = (morning.folder / "site/index.html").read_text()
    assert "op.cpp:3:1: error: &lt;img src=x&gt;" in page and "<img src=x>" not in page
    assert f"docker pull {morning.registry}/app:v-2-26010105" in page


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


def test_logs_follow_a_running_build_here_and_from_elsewhere(lab):
    lab.cells(1, 2)
    del lab.app["args"]  # so they share the build, and only one of them has its log
    lab.up.commit({"build.sh": "echo early; sleep 6; echo late\n"})
    night = lab.start("build")
    wait_until(lambda: any("early" in log.read_text() for log in lab.folder.glob(".nightly/logs/*/*/*.log")))
    followers = [lab.start("logs", "--follow", *more) for more in (["v-1"], ["v-2"], ["v-1", "--state", "elsewhere"])]
    for follower in followers:
        out, err = follower.communicate()
        assert (follower.returncode, out.count(" early\n"), out.count(" late\n")) == (0, 1, 1), out + err
    assert night.wait() == 0


def test_webhooks_hear_of_changes_only(lab):
    lab.app["checks"] = {"works": {"run": "true"}}
    posts = []

    def webhook(request):
        posts.append((request.path, json.loads(request.body)))
        return Answer(404 if request.path == "/refuse" else 200)

    with serve(webhook) as host:
        url = f"http://{host}"

        def night(check, code):
            lab.app["checks"]["works"]["run"] = check
            posts.clear()
            return lab.run("build", "--date", lab.next_date(), code=code, env={"HOOK": f"{url}/slack"})

        lab.config["notify"] = [{"url": f"{url}/json"}, {"url-env": "HOOK", "format": "slack"}]
        night("true", 0)
        assert posts == []
        night("false", 1)
        (event,) = dict(posts)["/json"]["events"]
        assert (event["cell"], event["event"], event["images"][0]["status"]) == ("v-1", "failing", "rejected")
        assert "v-1 is failing: app rejected" in dict(posts)["/slack"]["text"]
        night("false", 1)
        assert posts == []

        hooks, lab.config["notify"] = lab.config["notify"], [{"url": f"{url}/refuse"}]
        refused = night("true", 0).stderr
        assert "could not notify" in refused and "/refuse" not in refused
        lab.config["notify"] = hooks
        night("true", 0)
        assert dict(posts)["/json"]["events"] == [{"cell": "v-1", "event": "recovered", "images": []}]
        assert "v-1 has recovered" in dict(posts)["/slack"]["text"]
