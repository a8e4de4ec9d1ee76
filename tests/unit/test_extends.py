"""`extends`, and the merged configuration that `nightly config` prints."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from nightly.config import dump, shipped
from nightly.config.load import load
from nightly.plan.changes import differences
from nightly.plan.planner import Planner
from nightly.plan.select import changed_cells
from nightly.support.errors import UsageError
from sandbox.gitserver import Repo

TEN_LINES = """\
extends: wheels
registry: ghcr.io/acme/ml
sources:
  fastops: {git: "https://github.com/acme/fastops"}
images:
  nightly-torch-extras:
    sources: [deepspeed, fastops]
    checks:
      mine: {run: pytest /checks, files: tests, lane: gpu}
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="nightly.yml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    write("", "tests/test_mine.py")
    return write


def signature(file):
    jobs = Planner(load([file]), file.parent / ".nightly").offline().jobs.values()
    return {job.id: (job.build.key, job.tags, [check.definition for check in job.checks]) for job in jobs}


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


def test_files_are_laid_in_order_and_each_only_once(write, tmp_path):
    write("vars: {a: base, b: base, c: base}\nimages: {app: {context: app}}", "team/base.yml")
    write("extends: base.yml\nvars: {a: one, b: one}", "team/one.yml")
    write("extends: ./base.yml\nvars: {b: two}", "team/two.yml")
    config = load([write("extends: [team/one.yml, team/two.yml]\nvars: {c: null, d: mine}")]).config
    assert config.vars == {"a": "one", "b": "two", "d": "mine"}
    assert config.images["app"].context == str(tmp_path / "team/app")


@pytest.mark.parametrize(
    ("extends", "said"),
    [
        ("weels", "unknown recipe 'weels'; did you mean 'wheels'?"),
        ("Wheels", "did you mean 'wheels'?"),
        ("team", "written like ./team.yml"),
        ("wheels.yml", "for the shipped recipe, write wheels"),
        ("wheels, no-gpu", "write several as a list"),
        ("wheels no-gpu", "write several as a list"),
        ("{file: a.yml}", "expected a recipe's name or a path"),
        ("", "expected a recipe's name or a path"),
        ("''", "unknown recipe ''"),
        ("${{ env.RECIPE }}", "it cannot use ${{ }}"),
        ("./nightly.yml", "files form a cycle: nightly.yml -> nightly.yml"),
        ("./tests", "there is no file"),
    ],
)
def test_a_wrong_name_is_reported_with_its_line(write, extends, said):
    with pytest.raises(UsageError) as caught:
        load([write(f"registry: ghcr.io/acme/ml\nextends: {extends}\n")])
    (line,) = str(caught.value).splitlines()
    assert "nightly.yml:2: extends: " in line and said in line


def test_a_misspelt_extends_is_the_only_mistake_reported(write):
    with pytest.raises(UsageError) as caught:
        load([write(TEN_LINES.replace("extends", "extend"))])
    assert str(caught.value).endswith("nightly.yml:1: unknown key 'extend'; did you mean 'extends'?")


@pytest.mark.parametrize(
    "saved",
    [
        TEN_LINES.replace("\n", "\r\n").encode("utf-8-sig"),
        TEN_LINES.encode("utf-16"),
        TEN_LINES.replace(": wheels", ":\xa0wheels \t"),
        TEN_LINES.replace(": wheels", ":\n- 'wheels'\n-"),
        TEN_LINES.partition("\n")[2] + "extends: [wheels, wheels]",
    ],
)
def test_however_the_file_is_saved_it_means_the_same(write, saved):
    assert signature(write(saved, "saved.yml")) == signature(write(TEN_LINES))


def test_null_removes_what_the_recipe_has_and_a_blank_with_nothing_to_remove_is_empty(write):
    write("sign: {key: k.pem}\nvariants: {a: {matrix: {x: [1], y: [2]}}, b: {}}", "base.yml")
    project = load([write("extends: base.yml\nsign: null\nvariants: {a: {matrix: {y: ~}}, b: null, c: }")])
    assert (project.config.sign, [cell.name for cell in project.cells]) == (None, ["a-1", "c"])
    assert load([write("extends: wheels\nsign:")]).config.sign


def test_a_key_that_is_left_blank_does_not_remove_the_recipes_checks(write):
    with pytest.raises(UsageError) as caught:
        load([write(TEN_LINES.replace("mine:", "# mine:"))])
    assert str(caught.value).endswith(
        ".yml:8: `checks` is blank; delete the line to keep what wheels.yml has there, or write null to remove it"
    )


def test_the_printed_configuration_loads_to_the_same_project(write):
    mine = """\
variants:
  wheels:
    matrix: {n: [0, "0", 3.10, "1e3", no, "2026-01-01"], include: [{n: 0, empty: ""}]}
    cell: ${{ matrix.cuda }}-${{ matrix.n }}-${{ matrix.n && 'true' || 'false' }}
vars: {script: "set -x\\n  make é\\n", twice: "yes"}
"""
    for project in (write(TEN_LINES + mine), write("extends: [wheels, no-gpu]", "plain.yml")):
        flat = write(dump.as_yaml(load([project])), "elsewhere/flat.yml")
        assert load([flat]).config == load([project]).config
        assert signature(flat) == signature(project)
    assert "allow-skip: ${{ vars.allow-untested }}" in flat.read_text() and "extends" not in flat.read_text()


def test_the_printed_configuration_has_no_secret(write):
    text = "sources: {a: {git: 'https://me:hunter2-secret@example.com/a'}}\nnotify: {url: 'https://example.com/hook'}"
    printed = yaml.safe_load(dump.as_yaml(load([write(text)])))
    assert printed == {"sources": {"a": {"git": "https://***@example.com/a"}}, "notify": {"url": "***"}}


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
