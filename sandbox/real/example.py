"""Takes real DeepSpeed, xFormers and causal-conv1d through the shipped recipes, with the real nvcc and torch."""

import time
from pathlib import Path
from typing import Any

import yaml

from sandbox.host.process import SandboxError
from sandbox.images import bases
from sandbox.real import prebuilt
from sandbox.shipped import ROOT, Shipped, result, workplace

_EXTRAS = "nightly-torch-extras"


def _show_checks(image: Any) -> None:
    for check in image["checks"]:
        print(f"\nThe check {check['name']}: {check['status']}. {check.get('reason') or ''}")
        if check["status"] != "skipped":
            print(Path(check["log"]).read_text(), flush=True)


def main() -> None:
    start = time.monotonic()
    shipped = yaml.safe_load((ROOT / "configurations/source.yml").read_text())
    with workplace("example") as box:
        settings = prebuilt.settings(box, for_cuda=True)
        devel = bases.online_cuda(box, settings["vars"]["runtime"])
        settings["vars"] |= {"devel": devel, "accept-nvcc-bug": True, "cuda-archs": "9.0"}
        settings["vars"]["deepspeed-ops"] = "async_io cpu_adam fused_adam"
        settings["sources"] = {"xformers": shipped["sources"]["xformers"], "causal-conv1d": {"pypi": "causal-conv1d"}}
        own = {"CAUSAL_CONV1D_ENV": "CAUSAL_CONV1D_FORCE_BUILD=TRUE"}
        settings["images"][_EXTRAS] = {"sources": ["deepspeed", "xformers", "causal-conv1d"], "args": own}
        nightly = Shipped(box, box.folder, prebuilt.CONFIGURATION)
        nightly.override(settings)
        _show_checks(result(nightly.json("build", "--date", "2026-01-01T05:00Z"), _EXTRAS))
        print(f"That took {time.monotonic() - start:.0f} s. Now xFormers 0.0.36, which has no attention kernel.\n")

        settings["sources"]["xformers"]["version"] = "0.0.36"
        nightly.override(settings)
        hollow = result(nightly.json("build", "--date", "2026-01-02T05:00Z", expect=1), _EXTRAS)
        _show_checks(hollow)
        if hollow["status"] != "rejected":
            raise SandboxError(f"the image with xFormers 0.0.36 was {hollow['status']}, not rejected")
    print(f"Done in {time.monotonic() - start:.0f} s. The configuration is configurations/{prebuilt.CONFIGURATION}.")


if __name__ == "__main__":
    main()
