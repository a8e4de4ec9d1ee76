"""How many compilers run at once: jobs.sh and memory.py."""

import itertools
import os
import subprocess

import pytest

from sandbox.images import bases
from tests.helpers import ROOT

COMMON = ROOT / "dockerfiles/common"


@pytest.mark.parametrize(
    ("cores", "gib", "share", "expected"),
    [(16, 512, 1, "16 512"), (16, 31, 1, "15 31"), (64, 100, 2, "25 50"), (2, 1, 1, "1 1"), (2, 8, 8, "1 1")],
)
def test_jobs_are_bounded_by_cores_and_memory(cores, gib, share, expected):
    command = [COMMON / "jobs.sh", "2", str(cores), str(gib * 1024 * 1024), str(share)]
    assert subprocess.check_output(command, text=True).strip() == expected


@pytest.mark.parametrize(
    ("options", "told", "expected"),
    [
        (["--memory=3g", "--cpus=1"], "", "1 3"),
        (["--memory=3g"], "cores 0\nmemory 1073741824\n", "1 1"),
        (["--memory=3g"], "cores 1\nmemory 0\n", "1 3"),
    ],
)
def test_jobs_follow_the_steps_limits_and_the_builders(box, tmp_path, options, told, expected):
    (tmp_path / "nightly-limits").write_text(told)
    mounts = (f"--volume={COMMON}:/recipe:ro", f"--volume={tmp_path}:/run/secrets")
    said = box.docker("run", "--rm", "--network=none", *options, *mounts, bases.cpu(box), "/recipe/jobs.sh", "1")
    assert said.strip() == expected


@pytest.mark.parametrize(("usual", "heavy", "reached"), [(8, 0, 12), (0, 4, 10), (4, 3, 8)])
def test_compilers_share_the_memory_and_a_heavy_file_takes_more(tmp_path, usual, heavy, reached):
    """Each compiler notes its GiB, and none ends before that many have been taken at once."""
    settings = {"MAX_JOBS": "6", "GIB_PER_JOB": "2", "GIB_IN_ALL": "12", "HEAVY_FILES": "attention"}
    env = os.environ | settings | {"MEMORY_LOCKS": str(tmp_path / "locks")}
    was_reached = f"awk '{{ sum += $1; if (sum >= {reached}) full = 1 }} END {{ exit !full }}' runs"
    compiler = f"echo $0 >>runs; until {was_reached}; do sleep 0.05; done; sleep 0.2; echo -$0 >>runs"
    files = [("2", "a.cpp")] * usual + [("5", "attention/b.cu")] * heavy
    running = [
        subprocess.Popen([COMMON / "memory.py", "sh", "-c", compiler, *file], cwd=tmp_path, env=env) for file in files
    ]
    assert [one.wait(60) for one in running] == [0] * len(files)
    assert max(itertools.accumulate(map(int, (tmp_path / "runs").read_text().split()))) <= 12
