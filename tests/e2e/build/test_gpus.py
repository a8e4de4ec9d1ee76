"""GPUs on a real engine, which hands them out through its own CDI. Here a GPU is only a variable in the container."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.helpers.guides import blocks, page, shows
from tests.helpers.lab import wait_until

UUID = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"
# Stands in for nvcc, and writes a "kernel" that ends as the real one would.
NVCC = r"""#!/bin/sh
case $2 in -DERROR=0) sum=4950 code=0 ;; *) sum=5050 code=7 ;; esac
cat > "$4" <<END
#!/bin/sh
[ -n "\$GPU_0" ] || exit 8
read -r start _ < /proc/uptime; /bin/sleep \${1:-0}; read -r end _ < /proc/uptime
echo "sum $sum from \$start to \$end"; exit $code
END
chmod +x "$4"
"""
NVIDIA_SMI = """#!/bin/sh
[ "$*" = '--query-gpu=name,compute_cap --format=csv,noheader' ] || exit 2
for _ in $GPU_0 $GPU_1; do echo 'NVIDIA H100 80GB HBM3, 9.0'; done
for _ in $GPU_2; do echo 'NVIDIA A100-SXM4-80GB, 8.0'; done
"""


@pytest.fixture
def plug_in(lab):
    """Gives the engine that many GPUs, named by index and as `all`."""
    file = lab.box.engine.cdi / "nvidia.json"

    def has_gpu():
        options = ("--rm", "--network=none", "--device=nvidia.com/gpu=all")
        return lab.box.docker("run", *options, lab.base, "echo", "yes", check=False) == "yes\n"

    def write(count):
        variables = {str(index): [f"GPU_{index}=1"] for index in range(count)}
        variables["all"] = [f"GPU_{index}=1" for index in range(count)]
        devices = [{"name": name, "containerEdits": {"env": env}} for name, env in variables.items()]
        file.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))
        wait_until(has_gpu)

    yield write
    file.unlink(missing_ok=True)
    wait_until(lambda: not has_gpu())


def test_the_cases_for_a_real_gpu_pass_on_a_pretend_one(lab, plug_in):
    plug_in(1)
    programs = {
        "nvcc": NVCC,
        "nvidia-smi": f"#!/bin/sh\necho 'GPU 0: NVIDIA H100 80GB HBM3 (UUID: {UUID})'\n",
        "nightly": f'#!/bin/sh\nexec "{sys.executable}" -m nightly "$@"\n',
    }
    for name, script in programs.items():
        lab.write(f"bin/{name}", script)
        (lab.folder / "bin" / name).chmod(0o755)
    lab.program = [sys.executable, "-S", ROOT / "sandbox/real/gpu_cases.py"]
    path = f"{lab.folder}/bin:{lab.env['PATH']}"
    said = lab.run("--registry", lab.registry, "--base", lab.base, env={"PATH": path}).stdout
    assert "8 of 8 cases passed" in said
    assert "nightly-probe" not in lab.box.docker("images")


def test_a_check_gets_only_its_own_gpus_and_no_hook_is_left_to_add_or_refuse_any(lab, plug_in):
    plug_in(3)
    lab.config["lanes"] = {"all": {"gpus": "all"}, "last": {"gpus": [2]}}
    show = "env | grep -e ^GPU_ -e ^NVIDIA_ | sort | xargs"
    lab.app["checks"] = {
        "three": {"run": show, "lane": "all", "gpus": 3},
        "last": {"run": show, "lane": "last"},
        "none": {"run": show, "lane": "all", "gpus": 0},
    }
    seen = [Path(check["log"]).read_text().strip() for check in lab.night()["images"][0]["checks"]]
    for_hooks = "NVIDIA_DISABLE_REQUIRE=1 NVIDIA_VISIBLE_DEVICES=void"
    assert seen == [f"GPU_0=1 GPU_1=1 GPU_2=1 {for_hooks}", f"GPU_2=1 {for_hooks}", "NVIDIA_VISIBLE_DEVICES=void"]


def test_an_engine_without_gpus_names_both_ways_and_still_runs_a_check_that_needs_none(lab):
    lab.config["lanes"] = {"gpu": {"gpus": "all"}}
    lab.app["checks"] = {"cuda": {"run": "true", "lane": "gpu"}}
    said = " ".join(lab.run("build", code=3).stderr.split())
    assert "no GPU, neither through NVIDIA's container toolkit (" in said and "nor through Docker's CDI (" in said
    lab.app["checks"] = {"cpu": {"run": "exit 4", "lane": "gpu", "gpus": 0, "allow-skip": True}}
    assert lab.night(code=1)["images"][0]["checks"][0]["exit_code"] == 4


def test_doctor_names_each_model_among_a_lanes_gpus_as_the_guide_shows(lab, plug_in):
    plug_in(3)
    lab.config["lanes"] = {"gpu": {"gpus": "all"}, "last": {"gpus": [2]}}
    lab.app["checks"] = {name: {"run": "true", "lane": name} for name in ("gpu", "last")}
    assert "last gave it GPUs that it cannot name" in lab.run("doctor").stdout

    lab.write("smi/nvidia-smi", NVIDIA_SMI)
    lab.write("smi/Dockerfile", f"FROM {lab.base}\nCOPY --chmod=755 nvidia-smi /bin/\n")
    base = lab.app["bases"]["base"] = f"{lab.registry}/smi:1"
    lab.box.docker("buildx", "build", "--push", f"--tag={base}", str(lab.folder / "smi"))
    said = lab.run("doctor").stdout
    (shown,) = blocks(page("cuda.md"), "text")
    assert shows(said, shown.content), said
    assert re.findall("last gave it (.*)", said) == ["1 x NVIDIA A100-SXM4-80GB, compute capability 8.0"]
