"""What Slurm is told. Several clusters and pyxis cannot be had here, so those are only held against their manuals."""

import os
import subprocess
from pathlib import Path

import pytest

from nightly.check import slurm, slurm_images
from nightly.check.cluster import JobRequest
from nightly.check.model import Task
from nightly.check.sbatch import Options
from nightly.config import model
from nightly.support import process
from nightly.support.errors import UsageError
from nightly.support.state import State

IMAGE = f"registry.invalid/app@sha256:{'1' * 64}"


@pytest.mark.parametrize(
    ("written", "gpus", "words"),
    [
        (["-G", "a100:8", "-p h100"], 2, ["--gres=gpu:a100:2", "-p", "h100"]),
        (["--gres gpu:a100", "--comment=two words"], 1, ["--gres=gpu:a100:1", "--comment=two words"]),
        (["--gres=gpu:8,lscratch:1", "--gres-flags=x"], 0, ["--gres=lscratch:1", "--gres-flags=x"]),
        (["--gpus-per-task=4", "--ntasks=1", "--time-min=5"], 1, ["--gres=gpu:1", "--time-min=5"]),
    ],
)
def test_options_as_people_write_them(written, gpus, words):
    Options(written).refuse_conflicts("gpu", 1)
    assert Options(written).for_job(1, gpus) == ["--nodes=1", "--ntasks-per-node=1", *words]


@pytest.mark.parametrize(
    "written", ["-n8", "-N 1-2", "--tasks-per-node=8", "--ntasks-per-n=8", "--array=0-3", "-o out", "-M a,b", "--wait"]
)
def test_what_nightly_must_own_is_refused(written):
    with pytest.raises(UsageError, match=f"the lane gpu cannot give sbatch {written}: "):
        Options([written]).refuse_conflicts("gpu", 1)


def test_sbatchs_variables_count_as_options(monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:a100:8,lscratch:1")
    assert Options([]).for_job(1, 2)[-1] == "--gres=lscratch:1,gpu:a100:2"


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Submits a job to a Slurm that only notes what it is told, and gives the job and those calls."""
    calls = []

    def run(command, env):
        calls.append((command, env))
        answers = {"sbatch": b"7;far\n", "squeue": b"CLUSTER: far\n" + b"PENDING Priority\n" * ("--jobs=7" in command)}
        return process.Done(0, answers.get(command[0], b""), "")

    def submit(gpus=0, **settings):
        cluster = slurm.Slurm(model.Slurm(folder=str(tmp_path), **settings), State(tmp_path), "project")
        task = Task("name", model.Check(run="true"), [IMAGE], "linux/amd64", print)
        job = cluster.job(JobRequest(task, gpus, 60))
        job.submit()
        return job, calls

    monkeypatch.setattr(process, "run", run)
    monkeypatch.setattr(slurm_images, "_settings", lambda image: {})
    monkeypatch.setattr(slurm_images, "find_login", lambda host: None)
    return submit


def test_every_command_asks_the_cluster_that_the_options_name(submit):
    job, calls = submit(options=["--clusters=far"])
    assert job.status().reason == "pending in Slurm: Priority"
    job.cancel()
    assert [command[0] for command, _ in calls if "--clusters=far" in command] == [
        "squeue",
        "sbatch",
        "squeue",
        "scancel",
    ]


@pytest.mark.parametrize(("gpus", "visible"), [(0, "void"), (2, "all")])
def test_pyxis_converts_once_and_leaves_no_container(submit, tmp_path, gpus, visible):
    stand_ins = {
        "scontrol": "echo node0",
        "enroot": 'echo "enroot $*" >>"$CALLS"; : >"$3"',
        "srun": 'echo "srun $*" >>"$CALLS"; case $* in *true) : >nodes/0/go-1 ;; esac',
    }
    (tmp_path / "bin").mkdir()
    for name, script in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    for _ in range(2):
        command, env = submit(gpus, runtime="pyxis")[1][-1]
        folder = Path(next(word for word in command if word.startswith("--chdir=")).partition("=")[2])
        (folder / "nodes/0/go-0").touch()
        script = command[command.index("--export=ALL") + 1 :]
        variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "CALLS": tmp_path / "calls"}
        subprocess.run(["sh", *script], cwd=folder, env=variables, check=True, timeout=30)
    calls = (tmp_path / "calls").read_text()
    assert env["NVIDIA_VISIBLE_DEVICES"] == visible
    assert calls.count(f"enroot import --output new.image docker://registry.invalid#app:sha256:{'1' * 64}") == 1
    assert calls.count(f"--container-image={tmp_path}/nightly-name-") == 2 and "--container-name" not in calls
