"""The quick start's nights on the real torch wheel, without their checks, beside `docker buildx build --push`."""

import contextlib
import json
import os
import shutil
import sys
import urllib.parse
import urllib.request
import zipfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sandbox import Sandbox, SandboxError
from sandbox.bench import cli
from sandbox.bench.report import table, verdict
from sandbox.fakes import wheel_index
from sandbox.host.process import run
from sandbox.images import bases
from sandbox.real import prebuilt
from sandbox.services.engine import Engine

_TARGET = 1.15
_CHANNEL = "cu132"


class Cost(NamedTuple):
    """The time on the clock, and that on the processors for the client, the engine and the registry."""

    seconds: float
    core_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.core_seconds:.0f} core-seconds"


class QuickStart:
    """What `nightly init` writes: torch from an index, and DeepSpeed compiled on it. Each side keeps its own engine."""

    def __init__(self, box: Sandbox, stack: contextlib.ExitStack) -> None:
        self._box, self._folder = box, box.folder / "quick-start"
        self._index = stack.enter_context(wheel_index.serve())
        (self._released,) = bases.wheels("--no-deps", f"torch=={prebuilt.TORCH}").glob("*.whl")
        self._config = {"extends": "wheels", **prebuilt.settings(box)}
        self._config["vars"] |= {"torch": "", "nightly-index": self._index.url("${{ matrix.cuda }}")}
        self._config["images"]["nightly-torch-extras"] = {"checks": None}
        self._ours, self._theirs = (stack.enter_context(Engine(box.folder / f"engines/quick-{n}")) for n in (1, 2))
        self._date = ""
        self._targets: list[dict[str, Any]] = []

    def new_wheel(self, day: int) -> None:
        """Publishes the release with one more file, so it is installed anew and its extensions hit in ccache."""
        self._date = f"2026-01-{day:02}"
        self._folder.mkdir(exist_ok=True)
        wheel = Path(shutil.copy(self._released, self._folder))
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.writestr("torch/NIGHT", self._date)
        self._index.add(wheel, _CHANNEL)
        self._targets = list(self._nightly("bake")["target"].values())

    def _nightly(self, verb: str) -> Any:
        # With a state folder for each verb, `bake` downloads nothing for `build`.
        command = cli.command(verb, self._folder / verb, self._config, "--date", f"{self._date}T05:00Z")
        return json.loads(run(*command, env=self._ours.env))

    def with_nightly(self) -> None:
        """Runs the night."""
        record = self._nightly("build")
        if record["warnings"] or any(image["status"] != "built" for image in record["images"]):
            raise SandboxError(f"the night did not simply build both images: {record['warnings']}")
        for image in record["images"]:
            steps = (f"{step['seconds']} s {step['name'][:40]}" for step in image["steps"] if step["seconds"] >= 1)
            print(f"{image['image']}: {'; '.join(steps)}", file=sys.stderr)

    def with_buildx(self) -> None:
        """Downloads the wheel, and builds both images with the files and arguments that `nightly bake` names."""
        contexts = {"torch": self._folder / "torch", "deepspeed": self._folder / "build/state/sources/deepspeed"}
        contexts["torch"].mkdir(exist_ok=True)
        link = f"{self._index.url(_CHANNEL)}/{urllib.parse.quote(self._released.name)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no proxy for loopback
        with opener.open(link) as answer, (contexts["torch"] / self._released.name).open("wb") as file:
            shutil.copyfileobj(answer, file)
        torch, extras = (f"{self._box.registry}/buildx/{name}:{self._date}" for name in ("torch", "extras"))
        images = (target for target in self._targets if "tags" in target)
        for target, tag in zip(images, (torch, extras), strict=True):
            self._build(target, tag, {**contexts, "nightly-torch": f"docker-image://{torch}"})

    def _build(self, target: dict[str, Any], tag: str, contexts: dict[str, Any]) -> None:
        dockerfile = Path(target.get("dockerfile") or self._folder / "Dockerfile")
        if text := target.get("dockerfile-inline"):
            dockerfile.write_text(text.replace("$${", "${"))
        flags = ["--push", f"--tag={tag}", "--provenance=false", f"--file={dockerfile}", "--network=host"]
        flags += [f"--build-context={name}={contexts.get(name, value)}" for name, value in target["contexts"].items()]
        flags += [f"--build-arg={name}={value}" for name, value in target["args"].items()]
        flags += [f"--secret={secret}" for secret in target["secret"]]
        self._theirs.docker("buildx", "build", *flags, target["context"])


def cost_of(night: Callable[[], None]) -> Cost:
    """Runs one side's night."""
    os.sync()
    before = _core_seconds()
    seconds = cli.timed(night)
    return Cost(seconds, _core_seconds() - before)


def _core_seconds() -> float:
    """Of this process and all below it. The kernel adds the time of one that has ended to its parent's."""
    children, ticks = defaultdict(list), {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = file.read_text().rpartition(")")[2].split()
            children[fields[1]].append(file.parent.name)
            ticks[file.parent.name] = sum(map(int, fields[11:15]))
    family = [str(os.getpid())]
    for member in family:
        family += children[member]
    return sum(ticks[member] for member in family) / os.sysconf("SC_CLK_TCK")


def measure(box: Sandbox, rounds: int) -> str:
    """Returns a table of the first night, and of so many on a new wheel."""
    rows = []
    with contextlib.ExitStack() as stack:
        project = QuickStart(box, stack)
        for day in range(1, rounds + 2):
            project.new_wheel(day)
            ours, theirs = cost_of(project.with_nightly), cost_of(project.with_buildx)
            ratio = ours.seconds / theirs.seconds
            night, target = ("a new wheel", f"{_TARGET}x: {verdict(ratio <= _TARGET)}") if day > 1 else ("first", "")
            rows.append([night, str(ours), str(theirs), f"{ratio:.2f}x", target])
            print(" | ".join(rows[-1]), file=sys.stderr)
    return table(["the quick start's night", "nightly", "`docker buildx build --push`", "ratio", "target"], rows)
