"""The shipped configuration, Dockerfiles and checks, on the miniature upstreams and with the real nvcc."""

import json
import shutil
from pathlib import Path

import pytest

from sandbox import bases, upstreams
from sandbox.shipped import Shipped, result

BASE, NCCL = "base-cuda13.0-debian12", "nccl-cuda13.0-debian12"
VERSIONS = "torch2.16.0a0-vision0.31.0a0-audio2.11.0a0"


def settings(box, **variables):
    """The demo's override, but the base cell must fetch OpenBLAS from the package archive, as a real one does."""
    chosen = upstreams.override(box)
    chosen["registry"] = f"{box.registry}/recipes"
    chosen["variants"]["base"]["vars"]["runtime"] = bases.without_blas(box)
    chosen["build"]["network"] = "host"
    chosen["vars"] |= variables
    return chosen


def python(box, image, code):
    return box.docker("run", "--rm", "--network=none", image["reference"], "python", "-c", code).strip()


@pytest.fixture(scope="module")
def nightly(box, tmp_path_factory):
    upstreams.create(box)
    return Shipped(box, tmp_path_factory.mktemp("recipes"))


@pytest.fixture(scope="module")
def night(box, nightly):
    nightly.override(settings(box))
    # Both cells have the same builder stage here. BuildKit runs it once, and this says whose ccache it fills.
    nightly.json("build", "--cell", BASE, "--date", "2026-01-01T05:00:00Z")
    return nightly.json("build", "--date", "2026-01-01T05:00:00Z")


def test_every_image_gets_its_tags(box, night):
    published = {tag.removeprefix(f"{box.registry}/recipes/") for image in night["images"] for tag in image["tags"]}
    dated = (f"base-26010105-cuda13.0-debian12-{VERSIONS}", f"nccl-26010105-cuda13.0-debian12-nccl2.30.4-1-{VERSIONS}")
    names = ("nightly-torch", "nightly-torch-extras")
    assert published >= {f"{name}:{tag}" for name in names for tag in (*dated, BASE, NCCL)}


def test_cells_share_triton_but_not_torch(night):
    def keys(name):
        return {image["key"] for image in night["images"] if image["image"] == name}

    assert (len(keys("nightly-triton")), len(keys("nightly-torch"))) == (1, 2)


def test_the_locked_commits_are_compiled_in(box, night):
    code = "for name in 'torch torchvision torchaudio triton'.split(): print(__import__(name)._C.version)"
    versions = python(box, result(night, "nightly-torch-extras"), code).split()
    commits = [night["lock"]["sources"][name]["commit"] for name in ("pytorch", "torchvision", "torchaudio", "triton")]
    assert [version.partition("+git")[2] for version in versions] == [commit[:8] for commit in commits]
    assert commits[-1] == upstreams.repository(box, "triton").git("rev-parse", "HEAD~")


def test_nvcc_compiles_for_the_architectures_that_it_knows(box, night):
    assert python(box, result(night, "nightly-torch"), "import torch; print(torch._C.cuda)") == "900,1200"


def test_deepspeed_is_not_tuned_for_the_builder(box, night):
    code = "from deepspeed.git_version_info_installed import *; print(accelerator_name, *flags)"
    accelerator, *flags = python(box, result(night, "nightly-torch-extras"), code).split()
    assert accelerator == "cuda"
    assert flags[0] != "-march=native"
    assert flags[1] == "-D__AVX256__"


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a GPU")
def test_without_a_gpu_the_skip_is_shown(night):
    torch = result(night, "nightly-torch")
    outcomes = {outcome["name"]: outcome for outcome in torch["checks"] + torch["benchmarks"]}
    assert {name: outcome["status"] for name, outcome in outcomes.items()} == {
        "cpu": "passed",
        "gpu": "skipped",
        "speed": "skipped",
    }
    assert "GPU" in outcomes["gpu"]["reason"]
    assert outcomes["cpu"]["junit"]["tests"] == 5


def test_a_silently_dropped_feature_fails_the_build(box, nightly, night):
    nightly.override(settings(box, features="cuda cudnn lapack"))
    record = nightly.json("build", "--cell", BASE, "--date", "2026-01-02T05:00:00Z", expect=1)
    torch = result(record, "nightly-torch")
    assert torch["status"] == "failed"
    assert "torch was built without cudnn" in json.dumps(torch["failure"])
    assert result(record, "nightly-torch-extras")["status"] == "blocked"


def test_a_silently_dropped_deepspeed_op_fails_the_build(box, nightly, night):
    nightly.override(settings(box, **{"deepspeed-ops": "cpu_adam fused_adam"}))
    record = nightly.json("build", "--cell", BASE, "--date", "2026-01-03T05:00:00Z", expect=1)
    assert "built without the op fused_adam" in json.dumps(result(record, "nightly-torch-extras")["failure"])


def test_extras_are_chosen_by_their_sources(box, nightly, night):
    chosen = settings(box)
    chosen["images"]["nightly-torch-extras"] = {"sources": ["apex"]}
    nightly.override(chosen)
    extras = result(nightly.json("build", "--cell", BASE, "--date", "2026-01-04T05:00:00Z"), "nightly-torch-extras")
    code = "from importlib.util import find_spec; print(*filter(find_spec, ['deepspeed', 'amp_C', 'xformers']))"
    assert python(box, extras, code) == "amp_C"


def test_a_wrong_result_is_rejected_and_ccache_spares_the_other_files(box, nightly, night):
    pytorch = upstreams.repository(box, "pytorch")
    pytorch.git("switch", "--create", "broken")
    upstreams.break_matmul(box)
    pytorch.git("switch", "main")
    nightly.override(settings(box))
    record = nightly.json(
        "build", "--cell", BASE, "--ref", "pytorch=broken", "--date", "2026-01-05T05:00:00Z", expect=1
    )
    torch = result(record, "nightly-torch")
    assert torch["status"] == "rejected"
    assert "error: matmul: expected" in Path(torch["checks"][0]["log"]).read_text()
    # Only matmul.cpp and the file that holds the version change; the .cu file, vision and audio hit.
    assert torch["cache"]["misses"] == 2
    assert torch["cache"]["hits"] >= 3


def test_two_builds_give_the_same_files(box, nightly, night):
    nightly.override(settings(box))
    record = nightly.json("build", "--cell", BASE, "--check-reproducible", "--date", "2026-01-06T05:00:00Z")
    verdicts = [check for image in record["images"] for check in image["checks"] if check["name"] == "reproducible"]
    assert [(check["status"], check["excerpt"]) for check in verdicts] == [("passed", "")] * 3
