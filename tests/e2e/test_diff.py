import json

from typer.testing import CliRunner

from nightly.cli import app
from nightly.report import difference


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
