"""The shipped configuration, Dockerfiles and checks, on the miniature upstreams and with the real nvcc."""

import json
import re
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import requests

from sandbox.fakes import upstreams
from sandbox.images import bases
from sandbox.shipped import Shipped, result
from tests.helpers.lab import temporary_box

pytestmark = pytest.mark.timeout(1800)  # the first test makes the bases and builds every image

BASE, NCCL = "base-cuda13.0-debian12", "nccl-cuda13.0-debian12"
WHEELS = ("nightly-triton", "nightly-torch-wheel", "nightly-domain-wheels")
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


def layers(image):
    """The digest of the layer that each step of an image made, by the step's command."""
    host, repository, digest = re.fullmatch(r"([^/]+)/(.+)@(.+)", image["reference"]).groups()
    accept = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
    with requests.Session() as http:
        http.trust_env = False
        manifest = http.get(f"http://{host}/v2/{repository}/manifests/{digest}", headers={"Accept": accept}).json()
        config = http.get(f"http://{host}/v2/{repository}/blobs/{manifest['config']['digest']}").json()
    steps = [entry.get("created_by", "") for entry in config["history"] if not entry.get("empty_layer")]
    return {step: layer["digest"] for step, layer in zip(steps, manifest["layers"], strict=True)}


def branch(repository, name, files):
    repository.git("switch", "--create", name)
    repository.commit(files)
    repository.git("switch", "main")


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """One of this module's own, since its engine gets wiped."""
    with temporary_box(tmp_path_factory) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def nightly(box, tmp_path_factory):
    upstreams.create(box)
    return Shipped(box, tmp_path_factory.mktemp("recipes"))


@pytest.fixture(scope="module")
def night(box, nightly):
    nightly.override(settings(box))
    return nightly.json("build", "--date", "2026-01-01T05:00:00Z")


def test_every_image_gets_its_tags(box, night):
    published = {tag.removeprefix(f"{box.registry}/recipes/") for image in night["images"] for tag in image["tags"]}
    dated = (f"base-26010105-cuda13.0-debian12-{VERSIONS}", f"nccl-26010105-cuda13.0-debian12-nccl2.30.4-1-{VERSIONS}")
    names = ("nightly-torch", "nightly-torch-extras")
    assert published >= {f"{name}:{tag}" for name in names for tag in (*dated, BASE, NCCL)}


def test_the_nccl_cell_installs_the_base_cells_wheels(night):
    def keys(name):
        return {image["key"] for image in night["images"] if image["image"] == name}

    assert [len(keys(name)) for name in (*WHEELS, "nightly-torch")] == [1, 1, 1, 2]


def test_torch_compiles_while_triton_does(night):
    def spans(name):
        return [span for image in night["images"] if image["image"] == name for span in image["spans"]]

    (triton,) = spans("nightly-triton")
    triton_ended = datetime.fromisoformat(triton["started"]) + timedelta(seconds=triton["seconds"])
    assert min(datetime.fromisoformat(span["started"]) for span in spans("nightly-torch-wheel")) < triton_ended


@pytest.mark.parametrize("source", ["triton", "torchvision", "torchaudio"])
def test_another_repositorys_commit_recompiles_no_torch(box, nightly, night, source):
    branch(upstreams.repository(box, source), "newer", {"NEWS": "Something happened.\n"})
    nightly.override(settings(box))
    plan = nightly.json("plan", "--cell", BASE, "--ref", f"{source}=newer", "--publish")
    same = {name for name in WHEELS if result(plan, name)["key"] == result(night, name)["key"]}
    assert same == set(WHEELS) - {"nightly-triton" if source == "triton" else "nightly-domain-wheels"}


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


def test_a_missing_library_fails_the_build_before_anything_compiles(box, nightly, night):
    nightly.override(settings(box, features="cuda cudnn lapack"))
    record = nightly.json("build", "--cell", BASE, "--date", "2026-01-02T05:00:00Z", expect=1)
    torch = result(record, "nightly-torch-wheel")
    assert torch["status"] == "failed"
    assert "the devel base has no cuDNN" in torch["reason"]
    assert "Building wheel" not in Path(torch["log"]).read_text()
    assert result(record, "nightly-torch-extras")["status"] == "blocked"


def test_a_silently_dropped_deepspeed_op_fails_the_build(box, nightly, night):
    nightly.override(settings(box, **{"deepspeed-ops": "cpu_adam fused_adam"}))
    record = nightly.json("build", "--cell", BASE, "--date", "2026-01-03T05:00:00Z", expect=1)
    failure = result(record, "nightly-torch-extras")["failure"]
    assert "built without the op fused_adam" in json.dumps(failure)
    assert failure["step"].startswith("[deepspeed-wheel ")


def test_extras_are_chosen_by_their_sources_and_compile_apart(box, nightly, night):
    setup = "import os, setuptools\nsetuptools.setup(name='mine', version=os.environ['V'], py_modules=['mine'])\n"
    mine = box.repo("mine")
    mine.commit({"setup.py": setup, "mine.py": ""})
    chosen = settings(box)
    chosen["sources"]["mine"] = {"git": mine.url}
    own = {"MINE_ENV": "A='b c' V=4.2"}
    chosen["images"]["nightly-torch-extras"] |= {"sources": ["apex", "mine"], "args": own}
    nightly.override(chosen)
    extras = result(nightly.json("build", "--cell", BASE, "--date", "2026-01-04T05:00:00Z"), "nightly-torch-extras")

    code = "from importlib.util import find_spec; print(*filter(find_spec, ['deepspeed', 'xentropy_cuda', 'mine']))"
    assert python(box, extras, code) == "xentropy_cuda mine"
    assert "ok: mine" in Path(extras["checks"][0]["log"]).read_text()
    assert re.findall(r"Successfully built (\w+-[\d.]+)", Path(extras["log"]).read_text()) == ["mine-4.2"]
    assert "deepspeed-wheel" not in Path(extras["log"]).read_text()


def test_an_nvcc_that_miscompiles_is_refused_before_anything_compiles(box, nightly, night):
    nightly.override(settings(box, **{"accept-nvcc-bug": False}))
    chosen = ("--cell", BASE, "--image", "nightly-torch-wheel")
    torch = result(nightly.json("build", *chosen, "--date", "2026-01-03T06:00:00Z", expect=1), "nightly-torch-wheel")
    assert "6111901" in torch["reason"]
    assert "accept-nvcc-bug" in torch["reason"]
    assert "Building wheel" not in Path(torch["log"]).read_text()


@pytest.mark.parametrize(
    ("name", "source", "image"),
    [
        ("vision", "torchvision", "nightly-domain-wheels"),
        ("audio", "torchaudio", "nightly-domain-wheels"),
        ("triton", "triton", "nightly-triton"),
    ],
)
def test_each_build_takes_variables_packages_and_pins_of_its_own(box, nightly, night, name, source, image):
    repository = upstreams.repository(box, source)
    demands = "import os, shutil, psutil\nassert os.environ['WORDS'] == 'a b' and shutil.which('hello')\n"
    branch(repository, "demanding", {"setup.py": demands + (repository.path / "setup.py").read_text()})
    given = {f"{name}-env": "WORDS='a b'", f"{name}-packages": "hello", f"{name}-pins": "psutil<99"}
    nightly.override(settings(box, **given))
    record = nightly.json("build", "--cell", BASE, "--image", image, "--ref", f"{source}=demanding")
    assert {entry["image"] for entry in record["images"] if entry["status"] == "built"} == {image}


def test_a_triton_that_crashes_in_its_compiler_gets_no_tag(box, nightly, night):
    triton = upstreams.repository(box, "triton")
    file = "python/triton/__init__.py"
    branch(
        triton,
        "crashing",
        {file: (triton.path / file).read_text() + "import os\ncompile = lambda *_, **__: os.abort()\n"},
    )
    nightly.override(settings(box))
    chosen = ("--cell", BASE, "--image", "nightly-triton", "--ref", "triton=crashing")
    built = result(nightly.json("build", *chosen, expect=1), "nightly-triton")
    assert "this triton cannot compile a kernel" in built["reason"]
    assert built["tags"] == []


def test_triton_with_its_git_folder_has_one_suffix_and_keeps_its_downloads(box, nightly, night):
    chosen = settings(box)
    chosen["sources"]["triton"]["keep-git"] = True
    nightly.override(chosen)
    box.engine.wipe()
    record = nightly.json("build", "--scope", "git", "--cell", BASE, "--image", "nightly-triton")
    log = Path(result(record, "nightly-triton")["log"]).read_text()
    assert f"Successfully built triton-3.9.0+git{record['lock']['sources']['triton']['commit'][:8]}-" in log
    assert "downloading LLVM" in Path(result(night, "nightly-triton")["log"]).read_text()
    assert "downloading LLVM" not in log


@pytest.mark.parametrize(("image", "source"), [("nightly-triton", "triton"), ("nightly-torch-wheel", "pytorch")])
def test_a_build_finds_all_that_its_shard_stage_compiled(box, nightly, night, image, source):
    file = "extension.cpp" if source == "triton" else "csrc/matmul.cpp"
    repository = upstreams.repository(box, source)
    branch(repository, "sharded", {file: (repository.path / file).read_text() + "int only_in_this_branch;\n"})
    chosen = settings(box)
    chosen["registry"] += "-sharded"  # with no earlier night, which would say that shards do not pay
    nightly.override(chosen)
    options = ("--cell", BASE, "--image", image, "--ref", f"{source}=sharded", "--scope", "sharded")
    (shard,) = nightly.json("build", *options, "--shard", "0/1")["shards"]
    built = result(nightly.json("build", *options), image)
    assert shard["status"] == "built" and shard["cache"]["misses"] > 0
    assert built["cache"] == {"hits": shard["cache"]["hits"] + shard["cache"]["misses"], "misses": 0}


def test_torch_alone_needs_no_other_source(box, night, tmp_path):
    chosen = settings(box)
    chosen["sources"] = {"pytorch": chosen["sources"]["pytorch"]}
    del chosen["images"]["nightly-torch-extras"]
    alone = Shipped(box, tmp_path, additions=("torch-only.yml",))
    alone.override(chosen)
    # In a scope, it leaves alone the layer cache that later tests need.
    record = alone.json("build", "--scope", "alone", "--cell", BASE, "--date", "2026-01-04T06:00:00Z")
    assert result(record, "nightly-torch-wheel")["status"] == "reused"
    code = "from importlib.util import find_spec; print(*filter(find_spec, ['torch', 'torchvision', 'triton']))"
    assert python(box, result(record, "nightly-torch"), code) == "torch"


def test_a_base_with_other_flags_and_paths_compiles_nothing_again(box, nightly, night, tmp_path):
    chosen = settings(box)
    # What MPI and UCC add to pytorch's commands on the bases of the nccl variant.
    steps = 'ENV CXXFLAGS="-pthread -DUSE_C10D_UCC -I/opt/hpcx/include" CPATH=/opt/hpcx/ucx/include LANG=C'
    chosen["variants"]["nccl"]["vars"]["wheel-devel"] = bases.extend(
        box, "base/mpi:1", bases.cuda(box), steps, tmp_path
    )
    nightly.override(chosen)
    record = nightly.json("build", "--cell", NCCL, "--image", "nightly-torch-wheel", "--date", "2026-01-05T05:00:00Z")
    cache = result(record, "nightly-torch-wheel")["cache"]
    # All three of torch's files hit. CMake's probes of the compilers go past the cache.
    assert (cache["hits"], cache["misses"]) == (3, 0)


def test_two_builds_give_the_same_files(box, nightly, night):
    nightly.override(settings(box))
    record = nightly.json("build", "--cell", BASE, "--check-reproducible", "--date", "2026-01-06T05:00:00Z")
    verdicts = [check for image in record["images"] for check in image["checks"] if check["name"] == "reproducible"]
    assert [(check["status"], check["excerpt"]) for check in verdicts] == [("passed", "")] * 5


@pytest.fixture(scope="module")
def broken_night(box, nightly, night):
    """A night on a wiped builder, in which only pytorch has moved."""
    pytorch = upstreams.repository(box, "pytorch")
    pytorch.git("switch", "--create", "broken")
    upstreams.break_matmul(box)
    pytorch.git("switch", "main")
    nightly.override(settings(box))
    box.engine.wipe()
    return nightly.json(
        "build", "--cell", BASE, "--ref", "pytorch=broken", "--publish", "--date", "2026-01-07T05:00:00Z", expect=1
    )


def test_a_wrong_result_is_rejected_and_ccache_spares_the_other_files(broken_night):
    torch = result(broken_night, "nightly-torch")
    assert torch["status"] == "rejected"
    assert "error: matmul: expected" in Path(torch["checks"][0]["log"]).read_text()
    # Only matmul.cpp and the file that holds the version change. The .cu file, vision and audio hit.
    caches = [result(broken_night, name)["cache"] for name in WHEELS[1:]]
    assert [(cache["hits"], cache["misses"]) for cache in caches] == [(1, 2), (2, 0)]


def test_only_the_layers_of_torch_and_what_is_compiled_against_it_change(night, broken_night):
    before, after = (layers(result(record, "nightly-torch")) for record in (night, broken_night))

    def kept(command):
        (step,) = (step for step in after if command in step)
        return before[step] == after[step]

    assert kept("make-venv.sh")
    assert kept("system-packages.txt /recipe/apt-install.sh")
    assert kept("pip-install.sh /opt/venv/requirements.txt")
    assert kept("install-wheels.sh /triton")
    assert not kept("install-wheels.sh /torch")
    assert list(before.values())[:-2] == list(after.values())[:-2]
