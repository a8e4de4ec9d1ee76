"""Tries `nightly` on a real GPU: each case is a night with a CUDA kernel that is right, or one that is wrong.

It uses the `nightly`, `docker`, `nvcc` and `nvidia-smi` on the PATH, and only Python's own library, so that this one
file can be carried to the GPU machine. It pushes to REGISTRY/gpu-cases-RANDOM, and leaves the images there.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WRONG_SUM, NO_CUDA = 7, 8  # the kernel's exit codes
KERNEL = r"""
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

__global__ void add(int *sum) { atomicAdd(sum, threadIdx.x + ERROR); }

static double now() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

static void must(cudaError_t error) {
    if (error == cudaSuccess) return;
    std::printf("CUDA says: %s\n", cudaGetErrorString(error));
    std::exit(8);
}

// It keeps the GPU for as many seconds as its argument says.
int main(int count, char **arguments) {
    double start = now();
    int *on_gpu, sum;
    must(cudaMalloc(&on_gpu, sizeof sum));
    must(cudaMemset(on_gpu, 0, sizeof sum));
    add<<<1, 100>>>(on_gpu);
    must(cudaGetLastError());
    must(cudaMemcpy(&sum, on_gpu, sizeof sum, cudaMemcpyDeviceToHost));
    if (count > 1) std::this_thread::sleep_for(std::chrono::seconds(std::atoi(arguments[1])));
    std::printf("sum %d from %.3f to %.3f\n", sum, start, now());
    return sum == 4950 ? 0 : 7;
}
"""
UNMET = "ENV NVIDIA_REQUIRE_CUDA=cuda>=99.0"
Json = dict[str, Any]


class Unexpected(Exception):
    """A case did not end as it should."""


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise Unexpected(f"{what}: {got!r}, and not {wanted!r}")


def run(*command: str | Path, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=300)


def output_of(*command: str | Path) -> str:
    done = run(*command)
    if done.returncode:
        sys.exit(f"error: {' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass
class Project:
    """One case's project, whose image has the kernel at /kernel."""

    folder: Path
    registry: str
    base: str
    uuids: list[str]  # of the machine's GPUs
    said: str = ""  # by nightly
    lanes: Json = field(default_factory=lambda: {"gpu": {"gpus": "all"}})

    def night(self, kernel: str, code: int, step: str = "", **sections: Json) -> Json:
        """Runs a night that should end with this code, and gives the image's result. The Dockerfile gains the step."""
        context = self.folder / "app"
        context.mkdir(parents=True)
        shutil.copy(self.folder.parent / kernel, context / "kernel")
        (context / "Dockerfile").write_text(f"FROM base\nCOPY kernel /kernel\n{step}\n")
        image = {"context": "app", "bases": {"base": self.base}, "tags": ["${{ date }}"], "moving-tags": ["good"]}
        config = {"registry": self.registry, "build": {"network": "none"}, "lanes": self.lanes}
        config |= {"variants": {"only": {}}, "images": {"app": image | sections}}
        (self.folder / "nightly.yml").write_text(json.dumps(config, indent=2))
        done = run("nightly", "build", "--json", folder=self.folder)
        self.said = done.stderr
        expect("the exit code", done.returncode, code)
        tag = run("docker", "buildx", "imagetools", "inspect", f"{self.registry}/app:good")
        expect("the registry has the tag", tag.returncode == 0, code == 0)
        return dict(json.loads(done.stdout)["images"][0]) if code in (0, 1) else {}

    def rejects_the_wrong_kernel(self, step: str, script: str) -> None:
        image = self.night("wrong", 1, step, checks={"sum": {"run": script, "lane": "gpu", "allow-skip": True}})
        expect("the image", image["status"], "rejected")
        expect("the kernel's exit code", image["checks"][0]["exit_code"], WRONG_SUM)

    def stops_before_the_build(self, gpus: int, words: str) -> None:
        self.night("right", 3, checks={"sum": {"run": "/kernel", "lane": "gpu", "gpus": gpus}})
        expect(f"the error has {words!r}", words in self.said, True)
        expect("logs of builds", list(self.folder.glob(".nightly/logs/**/*.log")), [])

    def transcript(self) -> str:
        logs = [f"--- {log.name}\n{log.read_text()[-1000:]}" for log in self.folder.glob(".nightly/logs/**/*.log")]
        return "\n".join([self.said[-2500:], *logs])


def a_right_kernel_is_tagged_and_only_a_gpu_lane_has_a_gpu(project: Project) -> None:
    without = {"run": f"code=0; /kernel || code=$?; test $code = {NO_CUDA}"}
    image = project.night("right", 0, checks={"sum": {"run": "/kernel", "lane": "gpu"}, "without": without})
    expect("the checks", [check["status"] for check in image["checks"]], ["passed", "passed"])


def an_unmet_driver_requirement_excuses_no_wrong_kernel(project: Project) -> None:
    project.rejects_the_wrong_kernel(UNMET, "/kernel")


def an_unmet_driver_requirement_stops_no_right_kernel(project: Project) -> None:
    image = project.night("right", 0, UNMET, checks={"sum": {"run": "/kernel", "lane": "gpu"}})
    expect("the check", image["checks"][0]["status"], "passed")


def an_image_without_nvidia_smi_on_its_path_is_checked(project: Project) -> None:
    step = 'RUN ["/bin/sh", "-c", "mkdir /only && ln -s /bin/sh /only/sh"]\nENV PATH=/only'
    project.rejects_the_wrong_kernel(step, "if command -v nvidia-smi; then exit 1; fi; /kernel")


def too_few_gpus_are_found_before_the_build(project: Project) -> None:
    count = len(project.uuids)
    project.stops_before_the_build(count + 1, f"it needs {count + 1} GPUs, and the engine has {count}")


def a_missing_index_is_found_before_the_build(project: Project) -> None:
    index = len(project.uuids) + 2
    project.lanes = {"gpu": {"gpus": [index]}}
    project.stops_before_the_build(1, f"no GPU {index}")


def lanes_that_name_a_gpu_as_all_and_by_uuid_take_turns(project: Project) -> None:
    project.lanes["named"] = {"gpus": project.uuids[:1]}
    checks = {
        "all": {"run": "/kernel 3", "lane": "gpu", "gpus": len(project.uuids)},
        "named": {"run": "/kernel 3 named", "lane": "named"},
    }
    times = []
    for check in project.night("right", 0, checks=checks)["checks"]:
        (found,) = re.findall(r"from (\S+) to (\S+)", (project.folder / check["log"]).read_text())
        times.append([float(moment) for moment in found])
    (_, first_end), (second_start, _) = sorted(times)
    expect(f"one ended before the other began, in {times}", first_end <= second_start, True)


def a_benchmarks_first_night_has_one_round(project: Project) -> None:
    script = """/kernel; echo '[{"name": "sum", "value": 1}]' > $NIGHTLY_OUT/benchmark.json"""
    (speed,) = project.night("right", 0, benchmarks={"speed": {"run": script, "lane": "gpu"}})["benchmarks"]
    expect("the benchmark", (speed["status"], speed["rounds"]), ("passed", 1))
    expect("runs of the kernel", (project.folder / speed["log"]).read_text().count("sum 4950"), 1)


CASES = (
    a_right_kernel_is_tagged_and_only_a_gpu_lane_has_a_gpu,
    an_unmet_driver_requirement_excuses_no_wrong_kernel,
    an_unmet_driver_requirement_stops_no_right_kernel,
    an_image_without_nvidia_smi_on_its_path_is_checked,
    too_few_gpus_are_found_before_the_build,
    a_missing_index_is_found_before_the_build,
    lanes_that_name_a_gpu_as_all_and_by_uuid_take_turns,
    a_benchmarks_first_night_has_one_round,
)


def try_case(case: Callable[[Project], None], project: Project) -> bool:
    """Prints one line, and for a failure all that is known of it."""
    start, trouble = time.monotonic(), ""
    try:
        case(project)
    except Exception as error:
        why = str(error) if isinstance(error, Unexpected) else traceback.format_exc()
        trouble = "".join(f"\n    {line}" for line in f"{why}\n{project.transcript()}".splitlines())
    line = f"{'FAILED' if trouble else 'ok':6} {time.monotonic() - start:4.1f} s  {case.__name__.replace('_', ' ')}"
    print(f"{line}{trouble}\n", end="", flush=True)
    return not trouble


def prepare(folder: Path, base: str) -> None:
    """Compiles both kernels, and meanwhile pulls the base, so that the cases do not each do that."""
    source = folder / "kernel.cu"
    source.write_text(KERNEL)
    commands: list[list[str | Path]] = [
        ["nvcc", "-arch=native", "-DERROR=0", "-o", folder / "right", source],
        ["nvcc", "-arch=native", "-DERROR=1", "-o", folder / "wrong", source],
        ["docker", "pull", base],
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda command: output_of(*command), commands))


def gpu_support() -> str:
    """How Docker itself says that it can hand out a GPU."""
    info = json.loads(output_of("docker", "info", "--format={{json .}}"))
    toolkit = "with" if shutil.which("nvidia-container-runtime-hook") else "without"
    return f"Docker {info['ServerVersion']}, {toolkit} NVIDIA's toolkit, with CDI in {info.get('CDISpecDirs')}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registry", required=True, help="one that takes pushes, such as 127.0.0.1:5000")
    parser.add_argument("--base", required=True, help="an image in which this machine's CUDA programs run")
    options = parser.parse_args()
    for program in ("nightly", "docker", "nvcc", "nvidia-smi"):
        if not shutil.which(program):
            parser.error(f"{program} is not on the PATH")
    start, listing = time.monotonic(), output_of("nvidia-smi", "-L")
    uuids = re.findall(r"UUID: (GPU-\S+)\)", listing)
    registry = f"{options.registry}/gpu-cases-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), options.base)
        print(f"{listing}{gpu_support()}\nready after {time.monotonic() - start:.0f} s", flush=True)
        projects = [Project(Path(folder, str(n)), f"{registry}/{n}", options.base, uuids) for n in range(len(CASES))]
        with ThreadPoolExecutor(len(CASES)) as pool:
            passed = sum(pool.map(try_case, CASES, projects))
    print(f"{passed} of {len(CASES)} cases passed in {time.monotonic() - start:.0f} s")
    return int(passed < len(CASES))


if __name__ == "__main__":
    sys.exit(main())
