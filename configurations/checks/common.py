"""What the check scripts share."""

import importlib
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
    """Runs every case, so that one failure hides no other, writes JUnit XML and exits."""
    if not cases:
        sys.exit("error: there is nothing to test")
    suite = ElementTree.Element("testsuite", name=Path(sys.argv[0]).stem, tests=str(len(cases)))
    failures = []
    for case in cases:
        entry = ElementTree.SubElement(suite, "testcase", name=case.__name__)
        start = time.monotonic()
        try:
            case()
        except Exception as error:
            traceback.print_exc(file=sys.stdout)
            ElementTree.SubElement(entry, "failure", message=str(error))
            failures.append(f"error: {case.__name__}: {error}")
        else:
            print(f"ok: {case.__name__}", flush=True)
        entry.set("time", f"{time.monotonic() - start:.3f}")
    suite.set("failures", str(len(failures)))
    if out := os.environ.get("NIGHTLY_OUT"):
        ElementTree.ElementTree(suite).write(Path(out, "junit.xml"))
    # A hold quotes the last line, and an engine keeps the order of lines only within one stream.
    for failure in failures:
        print(failure)
    sys.exit(1 if failures else 0)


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


def import_extra(extra):
    """Imports each top-level module that holds compiled code or has the extra's name; with none such, all of them."""
    if extra == "deepspeed":
        deepspeed_ops()
    code = [file for file in importlib.metadata.files(extra) if re.search(r"\.(py|so(\.\d+)*)$", file.name)]
    tops = {file: file.parts[0].partition(".")[0] for file in code if not file.parts[0].endswith((".libs", ".."))}
    modules = {top for file, top in tops.items() if file.suffix != ".py" or top == extra} or set(tops.values())
    assert modules, f"the wheel of {extra} has no module; does its setup.py list its packages?"
    for module in sorted(modules):
        importlib.import_module(module)


def torch_beside_the_extras(device):
    """The case that any extra can fail: loading one may replace torch's operators, or the libraries under them."""

    def torch_computes_with_the_extras_loaded():
        import torch

        for extra in extras():
            import_extra(extra)
        x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
        (x @ x).sum().backward()
        assert x.grad.tolist() == [[7, 11], [9, 13]], f"torch's gradient is {x.grad.tolist()}"

    return torch_computes_with_the_extras_loaded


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
