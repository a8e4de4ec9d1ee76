"""`nightly init`, and copies of the recipes."""

import json
import logging
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nightly.cli import app
from nightly.config.load import find, load
from nightly.plan.planner import Planner
from nightly.support.errors import UsageError
from tests.helpers import VERSION


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*arguments):
    return json.loads(CliRunner().invoke(app, ["init", *arguments, "--json"], catch_exceptions=False).stdout)["written"]


def plan(*files):
    return Planner(load(find(list(map(Path, files)))), Path(".nightly")).offline()


def keys(*files):
    return [(job.build.key, [check.definition for check in job.checks]) for job in plan(*files).jobs.values()]


@pytest.mark.parametrize(("options", "images"), [([], 2), (["--recipe=source"], 5), (["--recipe=empty"], 1)])
def test_one_short_file_is_a_project_also_with_its_examples_switched_on(options, images):
    assert init(*options) == ["nightly.yml"]
    text = Path("nightly.yml").read_text()
    for folder in ("docker", "tests"):
        Path(folder).mkdir()
    Path("docker/Dockerfile").write_text("FROM scratch")
    assert len(text.splitlines()) < 20 and len(plan().project.config.images) == images
    Path("nightly.yml").write_text(re.sub(r"(?m)^( *)# (?= *[a-z]+:)", r"\1", text))
    assert plan().project.config.registry == "ghcr.io/acme/ml"


@pytest.mark.parametrize("recipe", ["wheels", "source"])
def test_a_copy_uses_its_own_files_and_rebuilds_nothing(recipe, tmp_path):
    init("by-reference", f"--recipe={recipe}")
    init("--copy", f"--recipe={recipe}")
    assert keys() == keys("by-reference/nightly.yml")
    for file in ("nightly.yml", "configurations/nightly.yml"):
        assert {job.build.tree.root for job in plan(file).jobs.values()} == {tmp_path / "dockerfiles"}


def test_init_overwrites_nothing():
    init()
    Path("nightly.yml").write_text("mine")
    with pytest.raises(UsageError, match="--force replaces them"):
        init()
    assert init("--github", "--force") == [".github/workflows/nightly.yml"]
    assert "kubernetes/cronjob.yml" in init("--kubernetes")
    assert "configurations/wheels.yml" in init("--copy")
    assert Path("nightly.yml").read_text() == "mine"
    Path("nightly.yml").unlink()
    with pytest.raises(UsageError, match=r"would be read in place of configurations/nightly\.yml"):
        init()
    assert init("--force") == ["nightly.yml"]


def test_an_edited_copy_with_a_known_fault_gets_a_warning_until_it_is_replaced(caplog):
    init("--copy")
    script = Path("dockerfiles/common/compile.sh")
    script.write_text(script.read_text().replace("export CCACHE_NAMESPACE=", "export MINE="))
    with caplog.at_level(logging.WARNING):
        plan()
    (warning,) = caplog.messages
    assert str(script) in warning and "stale CUDA code" in warning
    assert init("--copy", "--force") == [str(script)]
    assert not plan().warnings


def test_the_workflow_and_the_cronjob_name_this_version():
    init("--github", "--kubernetes")
    assert f'NIGHTLY_VERSION: "{VERSION}"' in Path(".github/workflows/nightly.yml").read_text()
    assert f'ARG NIGHTLY_VERSION="{VERSION}"' in Path("kubernetes/Dockerfile").read_text()
    assert f"/nightly:{VERSION} " in Path("kubernetes/cronjob.yml").read_text()
