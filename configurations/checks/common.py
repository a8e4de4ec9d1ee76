"""What the check scripts share."""

import importlib.metadata
import os
import re
import runpy
import subprocess
import sys
import time
import traceback
from pathlib import Path
from xml.etree import ElementTree


def run(*cases):
    """Runs every case, so that one failure hides no other, writes JUnit XML and exits. The images have no pytest."""
    suite = ElementTree.Element("testsuite", name=Path(sys.argv[0]).stem, tests=str(len(cases)))
    failures = []
    for case in cases:
        entry = ElementTree.SubElement(suite, "testcase", name=case.__name__)
        start = time.monotonic()
        try:
            case()
        except Exception as error:
            traceback.print_exc()
            ElementTree.SubElement(entry, "failure", message=str(error))
            failures.append(f"error: {case.__name__}: {error}")
        else:
            print(f"ok: {case.__name__}", flush=True)
        entry.set("time", f"{time.monotonic() - start:.3f}")
    suite.set("failures", str(len(failures)))
    if out := os.environ.get("NIGHTLY_OUT"):
        ElementTree.ElementTree(suite).write(Path(out, "junit.xml"))
    sys.exit("\n".join(failures) or None)


def libraries_of(name):
    return [str(file.locate()) for file in importlib.metadata.files(name) if re.search(r"\.so(\.\d+)*$", file.name)]


def require_libraries(*packages):
    """An import loads only some of a package's libraries: the one that needs cuSOLVER, say, is loaded on first use."""
    files = [file for name in packages for file in libraries_of(name)]
    listing = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    # The host brings the driver, and the packages load each other's libraries themselves.
    loaded = Path("/proc/self/maps").read_text().split()
    elsewhere = {"libcuda.so.1", "libnvidia-ml.so.1", *(Path(file).name for file in (*files, *loaded))}
    missing = set(re.findall(r"(\S+) => not found", listing)) - elsewhere
    assert not missing, f"missing shared libraries: {', '.join(sorted(missing))}"


def extras():
    """The packages that the extras recipe installed, spelt as in their wheels' names."""
    return Path(sys.prefix, "extras.txt").read_text().lower().split()


def installed(*cases):
    """Those of the cases that are named after an extra of this image."""
    return [case for case in cases if case.__name__ in extras()]


def deepspeed_ops():
    """The names of the ops that DeepSpeed was built with. Call this before importing it."""
    record = importlib.metadata.distribution("deepspeed").locate_file("deepspeed/git_version_info_installed.py")
    build = runpy.run_path(str(record))
    # Without a GPU it would choose "cpu", and ignore the ops that were compiled for "cuda".
    os.environ["DS_ACCELERATOR"] = build["accelerator_name"]
    return [name for name, compiled in build["installed_ops"].items() if compiled]


def require_same_step(optimizer, reference, device):
    """Two optimizers, given as functions of their parameters, must move the same weights alike."""
    import torch

    start, gradient = torch.randn(2, 4099, device=device)
    moved = []
    for make in (optimizer, reference):
        weights = torch.nn.Parameter(start.clone())
        weights.grad = gradient.clone()
        make([weights], lr=0.1, weight_decay=0.01).step()
        moved.append(weights.detach())
    torch.testing.assert_close(*moved)
