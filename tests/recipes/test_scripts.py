"""The decisions that the recipes' scripts make."""

import os
import re
import runpy
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

COMMON = ROOT / "dockerfiles/common"
LAUNCHER = runpy.run_path(str(COMMON / "launcher.py"))
PREFLIGHT = COMMON.parent / "torch/preflight.py"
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
        (CUDA_13_0, "8.0 9.0a 10.0 10.0a 12.0a", "8.0;9.0a;10.0+PTX;10.0a;12.0a"),
        (CUDA_13_0, "9.0a", "9.0a"),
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


@pytest.mark.parametrize(
    ("flags", "wanted", "expected"),
    [
        ("-gencode {80} -gencode {90} -O3", "9.0a", "-gencode {90} -O3"),
        ("-gencode={80} -gencode={120}", "8.6;9.0+PTX", "-gencode={80}"),
        ("-gencode {80} -gencode arch=compute_80,code=compute_80", "9.0", "-gencode arch=compute_80,code=compute_80"),
        ("-gencode {80} -O3", "9.0", "-gencode {80} -O3"),
        ("-gencode {80} -gencode {120}", "12.0", "-gencode {120}"),
    ],
)
def test_hard_coded_gpu_generations_are_dropped_unless_wanted(flags, wanted, expected):
    def spelt_out(text):
        return re.sub(r"{(\d+)}", r"arch=compute_\1,code=sm_\1", text).split()

    assert LAUNCHER["for_wanted_gpus"](spelt_out(flags), wanted) == spelt_out(expected)


def test_the_standard_is_raised_and_never_lowered():
    flags = ["-std=c++17", "-std=c++23", "-std=c11"]
    assert LAUNCHER["with_standard"](flags, "-std=c++20") == ["-std=c++20", "-std=c++23", "-std=c11"]


def test_an_extensions_native_code_is_for_any_processor():
    assert LAUNCHER["for_any_processor"](["-march=native"])[0] in LAUNCHER["BASELINES"].values()


@pytest.mark.parametrize(
    ("features", "python", "gcc", "message"),
    [
        ("cuda cudn", "3", "5", "features names cudn; choose from"),
        ("nccl", "3", "5", "need the feature cuda"),
        ("", "3.99", "5", "needs Python >=3.99, and the devel base has"),
        ("", "3", "99.3", "needs GCC 99.3 or newer, and the devel base has"),
    ],
)
def test_what_cannot_work_is_refused_before_compiling(tmp_path, features, python, gcc, message):
    (tmp_path / "pyproject.toml").write_text(f'[project]\nrequires-python = ">={python}"\n')
    condition = f"CMAKE_COMPILER_IS_GNUCXX AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS {gcc}"
    (tmp_path / "CMakeLists.txt").write_text(f"if({condition})\n  message(\n    FATAL_ERROR old)\nendif()\n")
    # Whichever compiler this machine has, or none, the probe finds a GCC 12.2.
    (tmp_path / "g++").write_text("#!/bin/sh\nprintf '#!/bin/sh\\nprintf 12.2' >probe && chmod +x probe\n")
    (tmp_path / "g++").chmod(0o755)
    env = os.environ | {"CXX": str(tmp_path / "g++")}
    done = subprocess.run([sys.executable, PREFLIGHT, features], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.parametrize(
    ("version", "torch", "commit", "expected"),
    [
        ("1.2", "2.17.0.dev20270101+cu132", "1a2b3c4d5e", "1.2+torch2.17.0.dev20270101.cu132.git1a2b3c4d"),
        ("0.3.dev1+g1a2b3c4.mine", "2.16.0", "1a2b3c4d5e", "0.3.dev1+torch2.16.0.mine.git1a2b3c4d"),
        ("0.20.3", "2.16.0", "", "0.20.3+torch2.16.0"),
    ],
)
def test_an_exported_wheels_version_names_its_torch_and_its_commit(version, torch, commit, expected):
    marked = runpy.run_path(str(COMMON.parent / "torch-extras/mark_wheel.py"))["marked"]
    assert marked(version, torch, commit) == expected


def test_a_check_says_all_in_one_stream_and_its_failures_last(capsys):
    def wrong():
        raise ValueError("by one")

    run = runpy.run_path(str(COMMON.parents[1] / "configurations/checks/common.py"))["run"]
    with pytest.raises(SystemExit, match=r"^1$"):
        run(wrong, dict)
    out, err = capsys.readouterr()
    assert out.endswith("ok: dict\nerror: wrong: by one\n") and not err


def test_a_check_with_no_cases_fails():
    run = runpy.run_path(str(COMMON.parents[1] / "configurations/checks/common.py"))["run"]
    with pytest.raises(SystemExit, match="nothing to test"):
        run()
