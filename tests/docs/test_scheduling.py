"""Runs what docs/scheduling.md tells people to schedule, with no variable but those that it sets."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.fixture
def manual(lab):
    """The page, with the sandbox's paths in place of the examples'."""
    lab.app["checks"] = {"works": {"run": "test -e /token"}}
    lab.save()
    text = (ROOT / "docs/scheduling.md").read_text()
    paths = {
        "/opt/nightly/bin": Path(sys.executable).parent,
        "/usr/local/bin": Path(shutil.which("docker", path=lab.env["PATH"])).parent,
        "unix:///var/run/docker.sock": lab.env["DOCKER_HOST"],
        "/srv/nightly/.docker": lab.env.get("DOCKER_CONFIG", Path.home() / ".docker"),
        "/srv/nightly": lab.folder,
    }
    return re.sub("|".join(map(re.escape, paths)), lambda found: str(paths[found[0]]), text)


def run(lab, command, variables, folder):
    env = dict(variable.split("=", 1) for variable in variables)
    assert env["DOCKER_HOST"] == lab.env["DOCKER_HOST"]
    return subprocess.run(command, env=env, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_the_crontab_line(lab, manual):
    *variables, line = re.search(r"```crontab\n(.*?)```", manual, re.DOTALL)[1].splitlines()
    assert "%" not in line  # cron would end the command there
    done = run(lab, ["/bin/sh", "-c", line.split(maxsplit=5)[5]], variables, "/")
    log = (lab.folder / "nightly.log").read_text()
    assert (done.returncode, done.stdout, done.stderr) == (0, "", ""), log
    assert "works passed" in log and "\x1b" not in log and lab.digest("app", "v-1")


def test_the_systemd_unit(lab, manual):
    def values(key):
        return re.findall(rf"^{key}=(.*)", manual, re.MULTILINE)

    done = run(lab, shlex.split(*values("ExecStart")), values("Environment"), *values("WorkingDirectory"))
    assert done.returncode == 0, done.stderr
    assert "works passed" in done.stdout and lab.digest("app", "v-1")
