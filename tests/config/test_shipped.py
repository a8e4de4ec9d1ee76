import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nightly.config import shipped
from nightly.config.load import load
from nightly.plan.changes import differences
from nightly.plan.planner import Planner
from nightly.plan.select import changed_cells
from sandbox.services.gitserver import Repo
from tests.helpers.extending import TEN_LINES, signature


def test_ten_lines_are_a_whole_project(write, tmp_path):
    config = load([write(TEN_LINES)]).config
    extras = config.images["nightly-torch-extras"]
    assert (config.name, extras.context) == ("nightly", str(shipped.DOCKERFILES))
    assert extras.checks["mine"].files == str(tmp_path / "tests")
    assert extras.checks["load"].files == str(shipped.RECIPES / "checks")


@pytest.mark.parametrize("name", shipped.recipe_names())
def test_every_shipped_recipe_loads_as_its_comment_says_and_is_not_known_to_be_wrong(write, name):
    usage = re.search(r"(?m)^# +(extends: .*)", shipped.recipe(name).read_text())[1]
    project = load([write(usage)])
    assert name in usage and project.config.name == "nightly"
    assert not project.warnings and not Planner(project, Path("state")).offline().warnings


def test_wheels_takes_a_release_from_the_index_of_releases(write):
    def torch(text):
        project = load([write(text)])
        (source,) = project.cell_sources(project.stand_in_lock())["torch"].values()
        return source.version, "/nightly/" in source.index

    assert torch("extends: wheels") == ("", True)
    assert torch("extends: wheels\nvars: {torch: 2.10}") == ("2.10", False)


@pytest.mark.parametrize(("channel", "toolkit"), [("cu132", "13.2.1"), ("cu134", "13.4.2"), ("cu136", "13.6.0")])
def test_one_value_chooses_the_wheels_and_the_bases(write, channel, toolkit):
    project = load([write(f"extends: wheels\nvariants: {{wheels: {{matrix: {{cuda: [{channel}]}}}}}}\n")])
    names = project.names(project.stand_in_lock(), project.cells[0])
    assert project.source("torch", names).index.endswith(f"/nightly/{channel}")
    assert project.image("nightly-torch", names).bases == {"runtime": f"nvidia/cuda:{toolkit}-base-ubuntu24.04"}
    assert project.image("nightly-torch-extras", names).bases == {"devel": f"nvidia/cuda:{toolkit}-devel-ubuntu24.04"}


def test_an_nccl_cell_is_compiled_against_the_nccl_in_its_tag(write):
    matrix = "{cuda: [13.2.1], os: [ubuntu24.04], nccl: [2.40.1-1], nccl-tests-hash: [abc]}"
    project = load([write(f"extends: source\nvariants: {{base: null, nccl: {{matrix: {matrix}}}}}\n")])
    names = project.names(project.stand_in_lock(), project.cells[0])
    assert "-nccl2.40.1-1-" in project.image("nightly-torch", names).tags[0]
    assert project.image("nightly-torch-wheel", names).args["NCCL_WANTED"] == "2.40.1-1"


def test_the_lock_names_the_projects_own_commit_and_no_key_does(write, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@localhost"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    def locked():
        project = load([tmp_path / "nightly.yml"])
        return project.with_env(project.stand_in_lock()).model_dump().get("project")

    before = signature(write(TEN_LINES))
    assert locked() is None
    git("init", "--quiet")
    assert locked() is None
    git("commit", "--allow-empty", "--message=Start")
    assert locked() == git("rev-parse", "HEAD")
    assert signature(tmp_path / "nightly.yml") == before


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the recipes come from a copy, as if nightly were installed elsewhere."""
    origin = shipped.ROOT

    def install(name, **options):
        for part, constant in (("configurations", "RECIPES"), ("dockerfiles", "DOCKERFILES")):
            shutil.copytree(origin / part, tmp_path / name / part, **options)
            monkeypatch.setattr(shipped, constant, tmp_path / name / part)
        monkeypatch.setattr(shipped, "ROOT", tmp_path / name)
        return tmp_path / name

    return install


def test_keys_do_not_depend_on_how_nightly_is_installed(write, install):
    project = write(TEN_LINES)
    expected = signature(project)
    home = install("private")
    (home / "dockerfiles/common/__pycache__").mkdir(exist_ok=True)
    (home / "dockerfiles/common/__pycache__/launcher.pyc").write_text("pip compiles these")
    subprocess.run(["chmod", "-R", "go-rwx,u-w", home], check=True)
    assert signature(project) == expected
    install("linked", copy_function=os.symlink)
    assert signature(project) == expected


def test_a_plan_says_that_an_upgrade_changed_the_recipe(write, install):
    def inputs(text=TEN_LINES):
        *_, job = Planner(load([write(text)]), home).offline().jobs.values()
        return job.build.inputs

    home = install("old")
    old = inputs()
    assert differences(old, inputs(TEN_LINES + "vars: {deepspeed-ops: cpu_adam}")) == ["arg DEEPSPEED_OPS changed"]
    with (install("new") / "dockerfiles/common/compile.sh").open("a") as script:
        script.write("export MENDED=1\n")
    assert differences(old, inputs()) == [
        "an upgrade of nightly changed the recipe",
        "context files changed (common/compile.sh)",
    ]


def test_changed_since_finds_the_recipes_of_an_installation_inside_the_project(write, install, tmp_path):
    install(".venv")
    repo = Repo(tmp_path, "")
    repo.create()
    repo.commit({".gitignore": ".venv\n", "nightly.yml": "extends: team.yml", "team.yml": TEN_LINES})

    def changed():
        files = [tmp_path / "nightly.yml"]
        return changed_cells(Planner(load(files), tmp_path / "state").offline(), files, "HEAD", tmp_path / "state")

    assert changed() == set()
    write(TEN_LINES + "vars: {deepspeed-ops: cpu_adam}", "team.yml")
    assert len(changed()) == 1
