"""Points the recipe `wheels` at a sandbox, with a released torch from this machine's package index."""

import ast
import sys
from pathlib import Path
from typing import Any

from pypi_simple import PYPI_SIMPLE_ENDPOINT

from sandbox.box import Sandbox
from sandbox.host.process import run
from sandbox.images import bases

CONFIGURATION, TORCH = "wheels.yml", "2.13.0"


def _pip_settings() -> dict[str, str]:
    lines = (line.partition("=") for line in run(sys.executable, "-m", "pip", "config", "list").splitlines())
    listed = {key: ast.literal_eval(value) for key, _, value in lines}
    sections = ("global.", "install.", ":env:.")  # the last wins
    return {key.removeprefix(name): listed[key] for name in sections for key in listed if key.startswith(name)}


def settings(box: Sandbox, *, for_cuda: bool = False) -> dict[str, Any]:
    """Settings for torch alone, on a base without nvcc. pip's further places may have a torch for the CPU."""
    base, build = go_online(box, bases.plain(box))
    index = _pip_settings().get("index-url", PYPI_SIMPLE_ENDPOINT) if for_cuda else ""
    torch = {"torch": TORCH, "release-index": index, "python": "3.11"}
    return {
        "registry": f"{box.registry}/ml",
        "vars": {"devel": base, "runtime": base, "deepspeed-ops": "cpu_adam", **torch},
        "images": {"nightly-torch": {"sources": ["torch"]}},
        "build": build,
    }


def go_online(box: Sandbox, parent: str) -> tuple[str, dict[str, Any]]:
    """A base on `parent` and a `build` section, with which builds reach this machine's package index."""
    pip = _pip_settings()
    base = bases.online(box, parent, Path(pip["cert"]) if "cert" in pip else None)
    passed_on = {key: pip[key] for key in ("index-url", "trusted-host") if key in pip}
    secret = box.folder / "pip.conf"
    secret.touch(0o600)
    secret.write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in passed_on.items()))
    return base, {"network": "host", "secrets": {"pip-conf": {"file": str(secret)}}}
