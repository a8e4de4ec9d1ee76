"""Measures, with the real torch and triton, that a check finds the kernels which an earlier one compiled."""

import json
import shutil
from pathlib import Path

from sandbox.host.process import SandboxError
from sandbox.real import prebuilt
from sandbox.shipped import Shipped, result, workplace

_CACHES = ("inductor", "triton")


def main() -> None:
    runs = []
    with workplace("kernel-caches") as box:
        settings = prebuilt.settings(box)
        nightly = Shipped(box, box.folder, prebuilt.CONFIGURATION)
        for number in (1, 2):
            # Another RUN makes it another check; the same one would be remembered as passed.
            env = {"TRITON_CACHE_DIR": "/cache/triton", "TORCHINDUCTOR_CACHE_DIR": "/cache/inductor", "RUN": number}
            files = str(Path(__file__).with_suffix(".d"))
            check = {"run": "python /checks/compile_kernels.py", "files": files, "caches": list(_CACHES), "env": env}
            torch = {"sources": ["torch"], "checks": {"kernels": check}}
            settings["vars"]["python-tools"] = "numpy triton==3.8.0"
            images = {"nightly-torch": torch, "nightly-torch-extras": None}
            nightly.override(settings | {"sources": {"deepspeed": None}, "images": images})
            record = nightly.json("build", "--date", f"2026-01-{number:02}T05:00Z")
            out = result(record, "nightly-torch")["checks"][0]["out"]
            runs.append(json.loads(Path(out, "kernels.json").read_text()))
            if number == 1:
                # As on a throw-away runner, only the registry remembers.
                shutil.rmtree(box.folder / "state")
                box.engine.wipe()

        print(f"\n{'cache':10}{'run':>4}{'hits':>6}{'misses':>8}{'seconds':>9}")
        for name in _CACHES:
            for number, run in enumerate(runs, 1):
                print("{:10}{:4}{hits:6}{misses:8}{seconds:9.2f}".format(name, number, **run[name]))
        for name in _CACHES:
            cold, warm = (run[name] for run in runs)
            if cold["hits"] or warm["misses"] or not warm["hits"]:
                raise SandboxError(f"the {name} cache should only miss in the first run, and only hit in the second")


if __name__ == "__main__":
    main()
