"""The decisions that the recipes' scripts make."""

import runpy
import subprocess
import zipfile
from pathlib import Path

import pytest

COMMON = Path(__file__).parents[2] / "dockerfiles/common"
GIB = 1024 * 1024
CUDA_12_6 = "sm_50\nsm_70\nsm_75\nsm_80\nsm_86\nsm_90\n"
CUDA_13_0 = "sm_75\nsm_80\nsm_86\nsm_90\nsm_100\nsm_120\n"


def script(name, *args, given=""):
    return subprocess.run([COMMON / name, *map(str, args)], input=given, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("known", "wanted", "expected"),
    [
        (CUDA_12_6, "7.0 9.0 10.0 12.0", "7.0;9.0+PTX"),
        (CUDA_13_0, "7.0 9.0 10.0 12.0", "9.0;10.0;12.0+PTX"),
        (CUDA_13_0, "12.0;8.0+PTX; 9.0a 8.0", "8.0;9.0a;12.0+PTX"),
        (CUDA_13_0, "1.0 8.6", "8.6+PTX"),
    ],
)
def test_architectures_fit_the_toolkit(known, wanted, expected):
    assert script("cuda-archs.sh", wanted, given=known).stdout.strip() == expected


def test_a_dropped_architecture_is_named():
    assert "7.0" in script("cuda-archs.sh", "7.0 9.0", given=CUDA_13_0).stderr


def test_no_architecture_left_is_an_error():
    done = script("cuda-archs.sh", "12.0", given=CUDA_12_6)
    assert (done.returncode, done.stdout) == (1, "")
    assert "knows none of CUDA_ARCHS (12.0)" in done.stderr


@pytest.mark.parametrize(
    ("cores", "gib", "share", "expected"),
    [(16, 512, 1, 16), (64, 100, 1, 20), (64, 100, 2, 10), (16, 512, 4, 4), (2, 3, 1, 1), (2, 64, 8, 1)],
)
def test_jobs_are_bounded_by_cores_and_memory(cores, gib, share, expected):
    assert int(script("jobs.sh", 5, cores, gib * GIB, share).stdout) == expected


def test_jobs_follow_this_machines_memory():
    assert int(script("jobs.sh", 1_000_000, 64).stdout) == 1


def test_torch_and_optional_packages_never_come_from_an_index(tmp_path):
    wheel, project, listing = tmp_path / "a-1-py3-none-any.whl", tmp_path / "pyproject.toml", tmp_path / "needs.txt"
    needs = ["torch>=2.16", "torchmetrics", 'optree; extra == "optree"', 'setuptools; python_version >= "3.12"']
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("a/_vendor/b-1.dist-info/METADATA", "Requires-Dist: vendored\n")
        archive.writestr("a-1.dist-info/METADATA", "".join(f"Requires-Dist: {need}\n" for need in needs))
    project.write_text('[build-system]\nrequires = ["cmake<4", "Torch >= 2.10"]\n')
    listing.write_text("# comment\n\nninja  # why\npytorch_triton==3\n")

    requirements = runpy.run_path(str(COMMON / "pip_install.py"))["requirements"]

    assert requirements([str(wheel), str(project), str(listing), "build"]) == [
        "torchmetrics",
        'setuptools; python_version >= "3.12"',
        "cmake<4",
        "ninja",
        "build",
    ]
