"""Gates an image on networkx's own tests, through the shipped recipe, while real releases of numpy come out."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from sandbox.box import Sandbox
from sandbox.host.process import SandboxError
from sandbox.images import bases
from sandbox.real import prebuilt
from sandbox.shipped import workplace

_DOCKERFILE = """\
FROM base
ENV PATH=/opt/venv/bin:$PATH
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf python3 -m venv /opt/venv && pip install 'pytest<8'
RUN --mount=from=numpy,target=/wheels pip install --no-compile --no-index /wheels/*.whl
"""
_SLICE = ("classes", "generators", "readwrite", "tests", "utils", "algorithms/flow", "algorithms/connectivity")
_BROKEN = "networkx.tests.test_convert_numpy.TestConvertNumpyArray::test_from_numpy_array_type"


class _Project:
    """One image with numpy in the place of torch. networkx 2.5.1 has tests that fail on any Python 3.11."""

    def __init__(self, box: Sandbox) -> None:
        self._box, self._folder, self._day = box, box.folder / "project", 0
        base, build = prebuilt.go_online(box, bases.plain(box))
        (self._folder / "image").mkdir(parents=True)
        (self._folder / "image/Dockerfile").write_text(_DOCKERFILE)
        image = {"context": "image", "bases": {"base": base}, "sources": ["numpy"], "tags": ["${{ date }}"]}
        self._config: dict[str, Any] = {
            "extends": "downstream",
            "registry": f"{box.registry}/ml",
            "build": build,
            "recover": {"hold": "7d", "bisect": True},
            "sources": {"numpy": {"pypi": "numpy", "wheel": {"python": "3.11", "platform": "manylinux_2_28_x86_64"}}},
            "vars": {
                "downstream-project": "networkx==2.5.1",
                "downstream-packages": "decorator<5",
                "downstream-tests": " ".join(f"networkx/{folder}" for folder in _SLICE),
            },
            "images": {"nightly-torch": {**image, "checks": {"downstream": {"secrets": "pip-conf"}}}},
        }

    def night(self, newest: str, *options: str, expect: int = 0) -> Any:
        """Builds the next night, in which that release of numpy is the newest, and gives the image's result."""
        self._day += 1
        print(f"\nNight {self._day}: numpy {newest}", *options, flush=True)
        self._config["sources"]["numpy"]["version"] = f"<={newest}"
        (self._folder / "nightly.yml").write_text(yaml.safe_dump(self._config))
        command = [
            sys.executable,
            "-m",
            "nightly",
            "build",
            "--json",
            f"--date=2026-01-{self._day:02}T05:00Z",
            *options,
        ]
        done = subprocess.run(command, cwd=self._folder, env=self._box.env, stdout=subprocess.PIPE, text=True)
        _require(done.returncode == expect, f"the night ended with {done.returncode}, not {expect}")
        return json.loads(done.stdout)["images"][0]

    def logs_of_trials(self) -> list[Path]:
        """The logs of the last night's checks that ran only some tests."""
        logs = self._folder.glob(".nightly/logs/*/*/*check-downstream.log")
        return [log for log in logs if log.read_text().startswith("nightly: running only")]

    def forget_logs(self) -> None:
        """So that only the next night's are there."""
        shutil.rmtree(self._folder / ".nightly/logs")


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise SandboxError(complaint)


def main() -> None:
    with workplace("downstream") as box:
        project = _Project(box)
        first = project.night("1.23.2", "--rebaseline")["checks"][0]["junit"]
        _require(first["tests"] >= 1000 and first["known_failures"], "the suite is too small, or has no failures")
        _require(project.night("1.23.2")["checks"][0]["remembered"], "an unchanged night ran the suite again")
        whole = project.night("1.23.3")["checks"][0]
        _require(whole["junit"]["failed_tests"] == first["failed_tests"], "other tests failed than the known ones")

        project.forget_logs()
        held = project.night("1.26.4")
        hold, culprit = held["held"].get("numpy"), held["culprit"]
        _require(hold and _BROKEN in hold["reason"], "numpy is not held for the broken test")
        _require(culprit and "wheel 1.24.0" in culprit["message"], "the bisection did not name numpy 1.24.0")
        _require(culprit["tests"] == [_BROKEN], "the culprit is not named with its test")
        _require(len(project.logs_of_trials()) >= 3, "the trials did not run only that test")
        print(f"\n{culprit['message']}")
        print(f"The whole suite has {first['tests']} tests, of which {first['known_failures']} fail in every image.")
        print(f"Its check took {whole['span']['seconds']:.0f} s. In the trials, pytest said:")
        for log in project.logs_of_trials():
            print("   ", next(line for line in log.read_text().splitlines() if " deselected" in line))


if __name__ == "__main__":
    main()
