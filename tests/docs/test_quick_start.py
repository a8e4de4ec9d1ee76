"""Follows docs/pytorch.md, and goes on to a shell and a package index, with an installed nightly on the real torch."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import yaml

from sandbox.fakes import wheel_index
from sandbox.images import bases
from sandbox.real import prebuilt
from sandbox.services.gitserver import Repo
from tests.helpers import ROOT
from tests.helpers.guides import EXAMPLE_REGISTRY, follow, page, readers_env
from tests.helpers.lab import run, statuses, temporary_box

pytestmark = pytest.mark.timeout(2400)

TEST = """\
import second, third
def test_the_other_extensions():
    assert (second.NAME, third.NAME) == ("second", "third")
"""


def plain_extension(box, name, module):
    repo = box.repo(name)
    setup = f"import setuptools\nsetuptools.setup(name={name!r}, version='0.1', py_modules=[{module!r}])\n"
    repo.commit({"setup.py": setup, f"{module}.py": f"NAME = {module!r}\n"})
    return repo


@pytest.fixture
def box(tmp_path_factory):
    """One of this module's own, since its engine gets wiped."""
    with temporary_box(tmp_path_factory) as sandbox:
        yield sandbox


@pytest.fixture
def installed(tmp_path):
    """The command of a nightly that is installed from its wheel, and borrows the tests' dependencies."""
    copy, home = tmp_path / "checkout", tmp_path / "venv"
    for name in ("nightly", "configurations", "dockerfiles", "kubernetes", "workflows"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl"))
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return home / "bin/nightly"


def test_ten_lines_give_a_tagged_image_and_wheels_that_pip_installs(box, installed, tmp_path):
    folder, sandbox = tmp_path / "my-torch", tmp_path / "sandbox.yml"
    env = readers_env(box.env, installed.parent) | {"NIGHTLY_CONFIG": f"nightly.yml:{sandbox}"}
    guide = page("pytorch.md").replace(EXAMPLE_REGISTRY, f"{box.registry}/ml")

    def nightly(*arguments):
        return json.loads(run(installed, *arguments, "--json", cwd=folder, env=env))

    def compiled(record):
        return set(re.findall(r"Successfully built (\w+)-", Path(record["images"][1]["log"]).read_text()))

    writing, _, running = guide.partition("## Run the night")
    follow(writing, tmp_path, env)
    fastops = Repo(folder / "fastops", "")
    fastops.create()  # which gives the guide's repository a name for later commits
    commit = fastops.git("rev-parse", "HEAD")
    others = {name: plain_extension(box, name, name.partition("-")[0]) for name in ("second-ops", "third")}
    (folder / "tests/test_others.py").write_text(TEST)

    with wheel_index.serve() as index:
        index.add(*bases.wheels("--no-deps", f"torch=={prebuilt.TORCH}").glob("*.whl"), "cu132")
        # Besides the sandbox's index and bases, there are more extensions, and a broken one is not held.
        settings = prebuilt.settings(box) | {"recover": None}
        settings["vars"] |= {"torch": "", "nightly-index": index.url("${{ matrix.cuda }}")}
        settings["sources"] = {name: {"git": repo.url} for name, repo in others.items()}
        settings["images"]["nightly-torch-extras"] = {"sources": ["deepspeed", "fastops", *others]}
        sandbox.write_text(yaml.safe_dump(settings))

        dated = "\nnightly build --date 2026-01-01T05:00 --output lock.json\n"
        follow(running.replace("\nnightly build\n", dated), folder, env)
        first = nightly("verdict", "--lock", "lock.json")
        assert set(statuses(first).values()) == {"built"}
        assert compiled(first) == {"deepspeed", "fastops", "second_ops", "third"}
        extras = first["images"][1]
        verdicts = {check["name"]: check["status"] for check in extras["checks"]}
        assert verdicts == {"load": "passed", "cpu": "passed", "gpu": "skipped", "mine": "passed"}
        code = "import torch; print(torch.version.git_version)"
        said = box.docker("run", "--rm", "--network=none", extras["tags"][-1], "python", "-c", code)
        assert said.strip() == first["lock"]["sources"]["torch"]["wheel"]["commit"]

        others["third"].commit({"NEWS": "Something happened.\n"})
        assert compiled(nightly("build", "--date", "2026-01-02T05:00")) == {"third"}

        fastops.commit({"twice.cpp": (fastops.path / "twice.cpp").read_text() + "#error broken\n"})
        command = [installed, "build", "--date", "2026-01-03T05:00"]
        broken = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        (printed,) = re.findall(r"shell: nightly (shell .*)", broken.stdout + broken.stderr)
        box.engine.wipe()
        mend = "sed -i '$d' /src/fastops/twice.cpp; export CCACHE_DIR=/ccache; ccache --zero-stats"
        script = f'{mend}; eval "$NIGHTLY_RUN"; ccache --print-stats'
        said = run(installed, *printed.split(), "--", "sh", "-ec", script, cwd=folder, env=env)
        assert "Successfully built fastops" in said
        assert re.search(r"(direct|preprocessed)_cache_hit\t1", said)

    torch = first["lock"]["sources"]["torch"]["version"]
    export = nightly("export", extras["cell"], "--image", extras["image"], "--index", "-o", "simple")
    exported = [file["path"] for file in export["files"]]
    (wheel,) = (path for path in exported if path.startswith("fastops/"))
    version = f"1.2+torch{torch.replace('+', '.')}.git{commit[:8]}"
    assert len(exported) == 4 and wheel.split("-")[1] == version
    metadata = zipfile.ZipFile(folder / "simple" / wheel).read(f"fastops-{version}.dist-info/METADATA").decode()
    assert re.findall("Requires-Dist: (.*)", metadata) == [f"torch=={torch}"]

    # A colleague who has that torch, and none of the extensions.
    script = "pip install --quiet --index-url file:///simple fastops second-ops third && pytest -p no:cacheprovider /t"
    mounts = [f"--volume={folder}/simple:/simple:ro", f"--volume={folder}/tests:/t:ro"]
    assert "2 passed" in box.docker(
        "run", "--rm", "--network=none", *mounts, first["images"][0]["tags"][0], "sh", "-c", script
    )
