"""Plays the `run:` steps of the workflow that `init --github` writes, each job in a checkout of its own."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from sandbox.services.gitserver import Repo
from tests.helpers import ROOT
from tests.helpers.sharded import use_shards


class Actions:
    """Stands for GitHub: checkouts, artifacts, outputs, and the few expressions that reach a step."""

    def __init__(self, lab):
        self.lab, self._numbers = lab, itertools.count()
        lab.run("init", "--github")
        self.file = lab.folder / ".github/workflows/nightly.yml"
        self.workflow = yaml.safe_load(self.file.read_text().replace("ghcr.io", lab.box.registry))
        self.repo = Repo(lab.folder, "")
        self.repo.create()
        self.repo.commit({".gitignore": "runners\n"})
        self.event, self.base = {"GITHUB_EVENT_NAME": "schedule", "GITHUB_REF": "refs/heads/main"}, ""
        self.artifacts = {}

    def job(self, name, cell="", runner=None, resolve="success"):
        """Gives the exit code, the outputs, and all that was printed and summarised. A named runner is kept."""
        runner = self.lab.folder / f"runners/{runner or next(self._numbers)}"
        (runner / "checkout").mkdir(parents=True, exist_ok=True)
        values = {
            "vars.NIGHTLY_PACKAGE": "",
            "github.repository": self.lab.name,
            "inputs.cell || '*'": "*",
            "github.event.pull_request.base.sha": self.base,
            "matrix.cell": cell,
            "matrix.shard": cell,
            "runner.temp": str(runner),
            "needs.resolve.result": resolve,
            "steps.runner.outputs.builder": "default",
            "github.token": "",
        }

        def filled(texts):
            return {key: re.sub(r"\$\{\{ (.*?) \}\}", lambda m: values[m[1]], str(t)) for key, t in texts.items()}

        files = {"GITHUB_OUTPUT": runner / "output", "GITHUB_STEP_SUMMARY": runner / "summary"}
        env = self.lab.env | self.event | {"GITHUB_ACTIONS": "true", "RUNNER_TEMP": runner, **files}
        env["GITHUB_ENV"] = runner / "env"
        env["RUNNER_NAME"] = f"Runner {runner.name}"
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        code, text = 0, ""
        for step in self.workflow["jobs"][name]["steps"]:
            action = step.get("uses", "").partition("@")[0]
            if action == "docker/login-action" and not code:
                assert f"DOCKER_CONFIG={runner}/docker\n" in env["GITHUB_ENV"].read_text()
            elif action == "actions/checkout":
                if step["with"].get("clean", True):
                    shutil.rmtree(runner / "checkout", ignore_errors=True)
                if not (runner / "checkout/.git").exists():
                    self.repo.git("clone", "--quiet", ".", str(runner / "checkout"))
            elif action == "actions/upload-artifact":
                self.artifacts[filled(step["with"])["name"]] = filled(step["with"])["path"]
            elif action == "actions/download-artifact" and not code:
                shutil.copy(self.artifacts[step["with"]["name"]], filled(step["with"])["path"])
            elif "run" in step and step.get("name") != "Install nightly" and not code:
                own = filled(self.workflow["env"] | step.get("env", {}))
                if env["GITHUB_ENV"].exists():
                    own |= re.findall(r"(?m)^(NIGHTLY_\w+)=(.*)", env["GITHUB_ENV"].read_text())
                command = ["bash", "-e", "-c", step["run"]]
                done = subprocess.run(command, cwd=runner / "checkout", env=env | own, capture_output=True, text=True)
                code = 0 if step.get("continue-on-error") else done.returncode
                text += done.stdout + done.stderr
        output, summary = (file.read_text() if file.exists() else "" for file in files.values())
        return code, dict(line.split("=", 1) for line in output.splitlines()), text + summary

    def passing(self, *job):
        code, outputs, text = self.job(*job)
        assert code == 0, text
        return outputs

    def play(self, lost=()):
        """Gives the cells of the job matrix, and the verdict's exit code and text."""
        outputs = self.passing("resolve")
        assert self.lab.box.registry not in outputs["matrix"]
        cells = [job["cell"] for job in json.loads(outputs["matrix"])["include"]]
        for shard in json.loads(outputs["shards"]):
            self.passing("shard", shard)
        if outputs["any"] == "true":
            self.passing("shared")
            with ThreadPoolExecutor() as jobs:
                list(jobs.map(lambda cell: self.passing("cell", cell), set(cells) - set(lost)))
        code, _, text = self.job("verdict")
        return cells, code, text


@pytest.fixture
def actions(lab):
    """Two cells that share `app`, and have a `child` each."""
    lab.cells(1, 2)
    del lab.app["args"]
    lab.add_child("echo $N > /n")["args"] = {"N": "${{ matrix.n }}"}
    return Actions(lab)


def digests(lab):
    repositories = ("app", "child", "nightly-cache", "nightly-records")
    return {(name, tag): lab.digest(name, tag) for name in repositories for tag in lab.tags(name)}


@pytest.mark.parametrize("place", ["", "/elsewhere"])
def test_the_workflow_names_a_registry_only_if_the_project_has_none(lab, place):
    lab.config["registry"] = lab.registry + place if place else None
    assert Actions(lab).play()[1] == 0
    assert (bool(lab.public_tags("app")), bool(lab.public_tags("elsewhere/app"))) == (not place, bool(place))


def test_the_jobs_make_one_night_and_a_pull_request_leaves_it_alone(lab, actions):
    # `make lint` runs actionlint on this one.
    assert actions.file.read_bytes() == (ROOT / "workflows/nightly.yml").read_bytes()
    cells, code, text = actions.play()
    assert (cells, code) == (["v-1", "v-2"], 0), text
    assert re.search(r"## Night \d+: (3 built, 1 reused|1 reused, 3 built)", text), text
    assert len(list(lab.folder.glob("runners/*/checkout/.nightly/logs/*/*/app.*.log"))) == 1

    lab.run("build", "--lock", actions.artifacts["lock"], "--registry", f"{lab.registry}/alone", "--state", "runners/x")
    for image in ("app", "child"):
        assert len(lab.public_tags(image)) == 4 and lab.public_tags(image) == lab.public_tags(f"alone/{image}")

    real = digests(lab)
    actions.event = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REF": "refs/pull/7/merge"}
    actions.base = actions.repo.git("rev-parse", "HEAD")
    lab.up.commit({"version.txt": "2.0\n"})
    lab.config["images"]["child"]["args"]["N"] = "${{ matrix.word }}"
    lab.config["variants"]["v"]["matrix"]["include"] = [{"n": 1, "word": "1"}, {"n": 2, "word": "two"}]
    lab.save()
    actions.repo.commit({})
    cells, code, text = actions.play()
    assert (cells, code) == (["v-2"], 0), text
    after = digests(lab)
    assert {name: after[name] for name in real} == real
    assert ("child", "pr-7-v-2") in after and all("pr-7" in tag for _, tag in after.keys() - real.keys())


def test_each_shard_is_a_job(lab):
    use_shards(lab, 2)
    _, code, text = Actions(lab).play()
    assert code == 0 and "shard 0 of 2: built" in text and "shard 1 of 2: built" in text, text


def test_a_cell_that_never_reported_fails_the_verdict(lab, actions):
    _, code, text = actions.play(lost=["v-2"])
    assert code == 1 and "::error title=nightly::child in v-2 failed: never reported" in text, text
    assert [list(cell["nights"].values()) for cell in lab.json("status")["cells"]] == [["built"], ["failed"]]


def test_the_verdict_names_an_upstream_that_is_down(lab, actions):
    shutil.rmtree(lab.up.path)
    assert actions.passing("resolve")["any"] == "true"
    code, _, text = actions.job("verdict")
    assert code == 1 and "app in v-1 failed: cannot resolve up" in text, text


def test_a_pull_request_that_changes_no_cell_passes(actions):
    actions.event = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REF": "refs/pull/8/merge"}
    actions.base = actions.repo.git("rev-parse", "HEAD")
    actions.repo.commit({"README.md": "words\n"})
    cells, code, text = actions.play()
    assert (cells, code) == ([], 0) and "nothing to do" in text, text


def test_a_pull_request_from_a_fork_fails_the_verdict(actions):
    jobs = actions.workflow["jobs"]
    assert "head.repo.full_name == github.repository" in jobs["resolve"]["if"]
    assert jobs["verdict"]["if"] == "always()"
    code, _, text = actions.job("verdict", resolve="skipped")
    assert code == 1 and "Nothing is built for a fork" in text


def test_a_runner_of_ones_own_stays_warm_and_the_registry_is_pruned(lab, actions):
    [buildx] = [step for step in actions.workflow["jobs"]["cell"]["steps"] if "setup-buildx" in step.get("uses", "")]
    assert buildx["with"]["keep-state"] and buildx["with"]["name"] == "${{ steps.runner.outputs.builder }}"
    checkout = lab.folder / "runners/kept/checkout"
    lab.run("build", "--date", lab.next_date(), "--image", "app", "--registry", lab.registry, "--state", "runners/x")
    lab.up.commit({"version.txt": "2.0\n"})
    actions.passing("resolve")
    builder = actions.passing("shared", "", "kept")["builder"]
    for name in (".nightly/warm", "app/stray"):
        (checkout / name).touch()
    assert actions.passing("shared", "", "kept")["builder"] == builder
    assert re.fullmatch(r"nightly-\d+", builder)
    assert ((checkout / ".nightly/warm").exists(), (checkout / "app/stray").exists()) == (True, False)

    actions.passing("prune")
    assert lab.digest("app", "v-1-26010105")
    lab.config["retention"] = {"keep-lats": 1}
    lab.save()
    actions.repo.commit({})
    assert actions.job("prune")[0] == 2
    lab.config["retention"] = {"keep-last": 1}
    lab.save()
    actions.repo.commit({})
    actions.passing("prune")
    assert lab.digest("app", "v-1") and not lab.digest("app", "v-1-26010105")
