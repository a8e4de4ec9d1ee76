"""Runs nightly on a shipped configuration, redirected into a sandbox by an override file."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from sandbox.box import Sandbox
from sandbox.host.process import SandboxError

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Shipped:
    box: Sandbox
    folder: Path
    configuration: str = "nightly.yml"
    additions: tuple[str | Path, ...] = ()
    """Further files: shipped ones by name, such as torch-only.yml, and others by their path."""
    log: Path | None = None
    """Takes nightly's progress in place of our own standard error."""

    @property
    def env(self) -> dict[str, str]:
        """An environment in which a plain `nightly` finds the sandbox, the files and the state."""
        files = [ROOT / "configurations" / name for name in (self.configuration, *self.additions, "no-gpu.yml")]
        files.append(self.folder / "override.yml")
        return {name: value for name, value in self.box.env.items() if not name.startswith(("NIGHTLY_", "GITHUB_"))} | {
            "NIGHTLY_CONFIG": os.pathsep.join(map(str, files)),
            "NIGHTLY_STATE": str(self.folder / "state"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{self.box.env['PATH']}",
        }

    def override(self, settings: dict[str, Any]) -> None:
        (self.folder / "override.yml").write_text(yaml.safe_dump(settings, sort_keys=False))

    def run(self, *args: str, expect: int = 0, capture: bool = False) -> str:
        """Run nightly, which must exit with `expect`."""
        if "--json" not in args:
            print(f"$ nightly {' '.join(args)}", flush=True)
        command = [sys.executable, "-m", "nightly", *args]
        with self.log.open("a") if self.log else nullcontext() as log:
            out = subprocess.PIPE if capture else None
            done = subprocess.run(command, env=self.env, stdout=out, stderr=log, text=True)
        if done.returncode != expect:
            advice = f"; see {self.log}" if self.log else ""
            raise SandboxError(f"nightly {args[0]} exited with {done.returncode}, not {expect}{advice}")
        return done.stdout or ""

    def json(self, *args: str, expect: int = 0) -> Any:
        return json.loads(self.run(*args, "--json", expect=expect, capture=True))


def result(record: Any, image: str) -> Any:
    """What became of `image` in a record's first cell."""
    return next(entry for entry in record["images"] if entry["image"] == image)


@contextmanager
def workplace(name: str, fresh: bool = True) -> Iterator[Sandbox]:
    """The sandbox in .sandbox/NAME for a script, which ends with a plain message if something goes wrong."""
    folder = ROOT / ".sandbox" / name
    folder.parent.mkdir(exist_ok=True)
    try:
        with FileLock(f"{folder}.lock", timeout=0):
            if fresh and folder.exists():
                shutil.rmtree(folder)
            with Sandbox(folder) as box:
                yield box
    except Timeout:
        sys.exit(f"error: {folder} is in use")
    except SandboxError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
