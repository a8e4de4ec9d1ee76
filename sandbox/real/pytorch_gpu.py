"""Takes the wheels of `make pytorch ARGS=--cuda` through one night on a GPU, with the shipped `gpu` and `speed`.

The night has two cells. The second's torchvision has a wrong CUDA kernel, and must be rejected for that alone. Only
Python's own library is used, and the `nightly` and `docker` on the PATH, since the GPU machine may have no network.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import threading
import uuid
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
Json = dict[str, Any]


def project(registry: str, base: str, index: str) -> Json:
    def wheel(name: str, folder: str, platform: str = "linux_x86_64") -> Json:
        target = {"python": "3.13", "platform": platform}
        return {"pypi": name, "index": f"{index}/{folder}", "pre": True, "wheel": target}

    def on_gpu(script: str) -> Json:
        return {
            "run": f"python /checks/{script}",
            "files": str(ROOT / "configurations/checks"),
            "lane": "gpu",
            "timeout": "20m",
            "env": {"FEATURES": "cuda cudnn nccl lapack"},
        }

    sources = {
        "torch": wheel("torch", "right"),
        "torchvision": wheel("torchvision", "${{ matrix.kernel }}"),
        "torchaudio": wheel("torchaudio", "right"),
        "triton": wheel("triton", "right", "manylinux_2_28_x86_64"),
    }
    image = {
        "context": str(ROOT / "dockerfiles"),
        "dockerfile": str(ROOT / "dockerfiles/wheels/Dockerfile"),
        "bases": {"runtime": base},
        "sources": list(sources),
        "tags": ["${{ cell }}-${{ date }}"],
        "moving-tags": ["${{ cell }}"],
        "checks": {"gpu": on_gpu("gpu.py")},
        "benchmarks": {"speed": on_gpu("benchmark.py") | {"after": ["gpu"]}},
    }
    return {
        "registry": f"{registry}/pytorch-gpu-{uuid.uuid4().hex[:8]}",
        "sources": sources,
        "variants": {"nms": {"matrix": {"kernel": ["right", "wrong"]}}},
        "lanes": {"gpu": {"gpus": "all"}},
        "images": {"nightly-torch": image},
        "build": {"network": "none", "compression": "zstd"},
    }


def night(settings: Json) -> Json:
    folder = Path(tempfile.mkdtemp())
    (folder / "nightly.yml").write_text(json.dumps(settings))
    done = subprocess.run(["nightly", "build", "--json"], cwd=folder, stdout=subprocess.PIPE, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"error: the night ended with {done.returncode}")
    record: Json = json.loads(done.stdout)
    return record


def log_of(image: Json) -> str:
    outcomes = image["checks"] + image["benchmarks"]
    return "".join(Path(outcome["log"]).read_text() for outcome in outcomes if outcome.get("log"))


def problems(right: Json, wrong: Json) -> list[str]:
    failed = [line.split(": ")[1] for line in log_of(wrong).splitlines() if line.startswith("error: ")]
    wanted = {
        "the right cell is tagged": right["status"] == "built" and len(right["tags"]) == 2,
        "it passed gpu and speed": [one["status"] for one in right["checks"] + right["benchmarks"]] == ["passed"] * 2,
        "the wrong cell is rejected": wrong["status"] == "rejected" and not wrong["tags"],
        "only its wrong kernel failed": set(failed) == {"torchvision_nms"},
    }
    return [claim for claim, holds in wanted.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registry", required=True, help="one that takes pushes, such as 127.0.0.1:5000")
    parser.add_argument("--base", required=True, help="Debian 13 with all that the wheels link and require")
    parser.add_argument("--wheels", default=ROOT / ".sandbox/pytorch-cuda/wheels", help="where make pytorch left them")
    options = parser.parse_args()
    handler = functools.partial(SimpleHTTPRequestHandler, directory=options.wheels)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        record = night(project(options.registry, options.base, f"http://127.0.0.1:{server.server_port}"))
    right, wrong = sorted(record["images"], key=lambda image: image["cell"])
    for image in (right, wrong):
        print(f"{image['cell']}: {image['status']}, with the tags {image['tags']}\n{log_of(image)}")
    if untrue := problems(right, wrong):
        sys.exit(f"error: it is not true that {'; '.join(untrue)}")
    print("The right wheels were tagged, and the wrong kernel was rejected.")


if __name__ == "__main__":
    main()
