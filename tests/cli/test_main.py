import json
import os
import pty
import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import jsonschema
import pytest
import typer
from typer.testing import CliRunner

from nightly.cli import app

COMMANDS = typer.main.get_command(app).commands


def output(*arguments, **env):
    result = CliRunner().invoke(app, arguments, env=env, prog_name="nightly")
    assert result.exit_code == 0, result.output
    return result.output


def test_version():
    assert output("--version") == f"nightly {version('nightly')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses(name):
    example = re.search(rf"Example:\n +nightly {name} (.*)", output(name, "--help"))[1]
    context = COMMANDS[name].make_context(name, shlex.split(example.partition(">")[0]))
    assert not context.args


@pytest.mark.parametrize(("typed", "offered"), [("nightly bis", "bisect"), ("nightly logs --fa", "--failed-step")])
def test_completion(typed, offered):
    env = {"_NIGHTLY_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert output(**env).split() == [offered]
    assert "--install-completion" in output("--help")


def test_schema():
    schema = json.loads(output("schema"))
    assert json.loads(output("schema", "--json")) == schema
    jsonschema.validate({"images": {"app": {"context": "."}}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"imagse": {}}, schema)


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"shell"}))  # whose output is that of the user's command
def test_every_command_takes_json(name):
    assert "--json" in output(name, "--help")


@pytest.mark.parametrize(
    ("call", "named"),
    [("build --json --jbos 2", "--jbos"), ("status --nights 0 --json", "--nights"), ("logs --json", "CELL")],
)
def test_a_wrong_option_is_json_too(tmp_path, call, named):
    done = subprocess.run(
        [sys.executable, "-m", "nightly", *call.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and named in done.stderr and named in json.loads(done.stdout)["error"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_styles_unless_no_color_is_set(tmp_path, no_color):
    (tmp_path / "nightly.yml").write_text("images: {app: {context: .}}\n")
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run([sys.executable, "-m", "nightly", "matrix"], cwd=tmp_path, env=env, stdout=terminal, check=True)
    shown = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"CELL" in shown and (b"\x1b[" in shown) == (not no_color)


def test_help_lists_every_command_under_a_task():
    listed = re.findall(r"(?m)^  ([a-z]+)  ", output("--help").partition("Set up a project:")[2])
    assert sorted(listed) == sorted(COMMANDS)


def test_plan_has_no_option_that_only_a_run_could_use():
    assert "--force" in output("plan", "--help") and "--supersede" not in output("plan", "--help")


def test_a_night_on_git_sources_does_not_import_the_readers_of_package_indexes():
    code = "import sys, nightly.cli, nightly.night.night; print('pypi_simple' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
