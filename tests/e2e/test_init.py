"""Installed outside the checkout, `init` writes a project that builds."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import yaml

from sandbox.host.process import SandboxError
from tests.helpers import ROOT, VERSION
from tests.helpers.lab import run

KEYS = """
from pathlib import Path
from nightly.config.load import load
from nightly.plan.planner import Planner
for job in Planner(load([Path("nightly.yml")]), Path("state")).offline().jobs.values():
    print(job.build.key, [check.definition for check in job.checks])
"""


def assert_the_workflow_installs_this_version(project, home, repository):
    """Runs its step after the repository has moved on to a later version."""
    workflow = yaml.safe_load((project / ".github/workflows/nightly.yml").read_text())
    (step,) = (step for step in workflow["jobs"]["resolve"]["steps"] if step.get("name") == "Install nightly")
    later = (ROOT / "pyproject.toml").read_text().replace(f'version = "{VERSION}"', 'version = "99.0"')
    repository.commit({"pyproject.toml": later})
    script = f'pip() {{ "{sys.executable}" -m pip --python "{home}/bin/python" "$@" --no-deps; }}\n{step["run"]}'

    def install(package):
        env = os.environ | workflow["env"] | {"NIGHTLY_PACKAGE": package, "RUNNER_TEMP": str(home)}
        return subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)

    assert f"Successfully installed nightly-{VERSION}" in install("").stdout
    refused = install(f"git+{repository.url}")
    assert refused.returncode and f"nightly=={VERSION}" in refused.stdout
    assert run(home / "bin/nightly", "--version") == f"nightly {VERSION}\n"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_install_init_and_build(lab, origin):
    copy = lab.repo("nightly")
    for name in ("nightly", "configurations", "dockerfiles", "kubernetes", "workflows"):
        shutil.copytree(ROOT / name, copy.path / name, ignore=shutil.ignore_patterns("__pycache__"))
    copy.commit({name: (ROOT / name).read_text() for name in ("pyproject.toml", "README.md", "LICENSE")})
    requirement = f"git+{copy.url}"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", lab.folder, copy.path)
        (requirement,) = lab.folder.glob("*.whl")
    home = lab.folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    # The dependencies are borrowed from the tests' own environment, which saves a minute.
    (site,) = home.glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", requirement)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    project = lab.folder / "project"
    project.mkdir()

    def nightly(*arguments):
        return json.loads(run(home / "bin/nightly", *arguments, "--json", cwd=project, env=lab.env))

    assert str(home) in run(home / "bin/python", "-c", "import nightly; print(nightly.__file__)", cwd=project)
    assert nightly("init", "--recipe=source", "--github")["written"] == ["nightly.yml", ".github/workflows/nightly.yml"]
    assert {cell["variant"] for cell in nightly("matrix")} == {"base", "nccl"}
    keys = [run(python, "-c", KEYS, cwd=project) for python in (home / "bin/python", sys.executable)]
    assert keys[0] == keys[1]
    nightly("init", "--copy")
    package = f"git+{copy.url}@{copy.git('rev-parse', 'HEAD')}" if origin == "git" else ""
    assert f'ARG NIGHTLY_ORIGIN="{package}"' in (project / "kubernetes/Dockerfile").read_text()
    if origin == "git":
        assert_the_workflow_installs_this_version(project, home, copy)
    for path in (ROOT / "dockerfiles").rglob("*.sh"):
        assert (project / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    lab.save()
    assert nightly("build", "-c", lab.folder / "nightly.yml")["images"][0]["status"] == "built"


# The CronJob's own test builds its image for real. Here the tools only note what they are asked to install.
STAND_INS = """\
FROM {base}
COPY --chmod=755 <<END /bin/apt-get
#!/bin/sh
END
COPY --chmod=755 <<'END' /opt/nightly/bin/pip
#!/bin/sh
echo "$5 $(cat "$4")" > /opt/installed
END
RUN cp /bin/apt-get /bin/python3 && rm -f /bin/install && cp /bin/apt-get /bin/install
"""


def test_the_cronjobs_image_takes_this_version_from_its_origin_or_a_given_folder(lab):
    lab.run("init", "--kubernetes")
    lab.write("tools/Dockerfile", STAND_INS.format(base=lab.base))
    base = f"{lab.registry}/tools:1"
    lab.box.docker("buildx", "build", "--network=none", "--push", f"--tag={base}", str(lab.folder / "tools"))

    def installed(*options):
        image, file = f"{lab.name}-runner", f"--file={lab.folder}/kubernetes/Dockerfile"
        options = (file, "--network=none", "--load", f"--tag={image}", f"--build-arg=BASE={base}", *options)
        lab.box.docker("buildx", "build", *options, str(lab.folder))
        return lab.box.docker("run", "--rm", "--network=none", "--entrypoint=cat", image, "/opt/installed").strip()

    origin = "--build-arg=NIGHTLY_ORIGIN=git+https://git.example.com/nightly@1a2b"
    assert installed(origin) == f"git+https://git.example.com/nightly@1a2b nightly=={VERSION}"
    assert installed(origin, f"--build-context=package={lab.folder}/tools") == f"/package nightly=={VERSION}"
    with pytest.raises(SandboxError, match="NIGHTLY_ORIGIN: add --build-context"):
        installed()
