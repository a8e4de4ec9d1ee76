"""Points configurations/prebuilt-torch.yml at a sandbox, with the real wheels that this machine's pip would take."""

import ast
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import yaml

from sandbox import bases
from sandbox.box import Sandbox
from sandbox.process import run
from sandbox.shipped import ROOT

CONFIGURATION = "prebuilt-torch.yml"


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _pip_settings() -> dict[str, str]:
    lines = (line.partition("=") for line in run(sys.executable, "-m", "pip", "config", "list").splitlines())
    listed = {key: ast.literal_eval(value) for key, _, value in lines}
    sections = ("global.", "install.", ":env:.")  # the last wins
    return {key.removeprefix(name): listed[key] for name in sections for key in listed if key.startswith(name)}


@contextmanager
def override(box: Sandbox) -> Iterator[dict[str, Any]]:
    """Yield the settings for a build without nvcc. Until the end, a loopback server offers builds the torch wheel."""
    version = yaml.safe_load((ROOT / "configurations" / CONFIGURATION).read_text())["vars"]["torch"]
    handler = functools.partial(_Quiet, directory=str(bases.wheels("--no-deps", f"torch=={version}")))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield settings(box, {"find-links": f"http://127.0.0.1:{server.server_port}/"})
        finally:
            server.shutdown()


def settings(box: Sandbox, pip_options: dict[str, str] | None = None) -> dict[str, Any]:
    """Settings with which builds reach this machine's package index, on a base without nvcc."""
    base, build = go_online(box, bases.plain(box), pip_options)
    return {
        "registry": f"{box.registry}/ml",
        "vars": {"devel": base, "runtime": base, "deepspeed-ops": "cpu_adam"},
        "variants": {"prebuilt": {"matrix": {"os": ["debian12"]}}},
        "build": build,
    }


def go_online(box: Sandbox, parent: str, pip_options: dict[str, str] | None = None) -> tuple[str, dict[str, Any]]:
    """A base on `parent` and a `build` section, with which builds reach this machine's package index."""
    pip = _pip_settings()
    base = bases.online(box, parent, Path(pip["cert"]) if "cert" in pip else None)
    passed_on = {key: pip[key] for key in ("index-url", "trusted-host") if key in pip} | (pip_options or {})
    secret = box.folder / "pip.conf"
    secret.touch(0o600)
    secret.write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in passed_on.items()))
    return base, {"network": "host", "secrets": {"pip-conf": {"file": str(secret)}}}
