"""One night, as each tool does it: find the heads, build every cell, push a dated and a moving tag."""

import json
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sandbox import Sandbox
from sandbox.bench import cli
from sandbox.bench.workload import CELLS, PIN, Cell, Workload
from sandbox.engine import Engine
from sandbox.process import run

RECIPE = Path(__file__).with_name("recipe")
JOBS = len(CELLS)  # bake starts every target at once, so the others do too


@dataclass
class Tool(ABC):
    name: str
    box: Sandbox
    engine: Engine  # its own, so that tools can take turns and still keep a builder
    workload: Workload
    bases: dict[str, str]

    @abstractmethod
    def night(self, time: datetime) -> None: ...

    @property
    def folder(self) -> Path:
        return self.box.folder / "runners" / self.name

    @property
    def namespace(self) -> str:
        return f"{self.box.registry}/{self.name.lower()}"

    def moving_tag(self, cell: Cell) -> str:
        return f"{self.namespace}/torch:{cell.name}"

    def wipe(self) -> None:
        """Become a new runner: only the registry and the ccache server remember anything."""
        self.engine.wipe()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.engine.docker("buildx", "inspect")  # BuildKit's own start is not part of a night


class Nightly(Tool):
    def night(self, time: datetime) -> None:
        options = ["--registry", self.namespace, "--date", time.isoformat(), "--jobs", str(JOBS)]
        record = run(*cli.command("build", self.folder, self._config(), *options), env=self.engine.env)
        (self.folder.parent / f"nightly-{time:%y%m%d%H}.json").write_text(record)
        for entry in json.loads(record)["images"]:
            # A cache that fails to travel is only a warning, and would pass here for slowness.
            if entry["status"] == "built" and not entry["cache"]:
                print(f"warning: no ccache counts for {entry['image']} in {entry['cell']}", file=sys.stderr)

    def _config(self) -> dict[str, object]:
        def image(target: str, flags: str, **args: str) -> dict[str, object]:
            return {
                "context": str(RECIPE),
                "target": f"{target}-image",
                "bases": dict(self.bases),
                "sources": [f"{target}-source"],
                "args": {f"{target.upper()}_FLAGS": flags, **args},
                "caches": ["ccache"],
                "tags": ["${{ cell }}-${{ date }}"],
                "moving-tags": ["${{ cell }}"],
            }

        matrix = {"os": sorted({cell.os for cell in CELLS}), "cuda": sorted({cell.cuda for cell in CELLS})}
        return {
            "sources": {
                "torch-source": {"git": self.workload.torch.url, "version-file": "version.txt"},
                "triton-source": {
                    "git": self.workload.triton.url,
                    "pinned-by": {"source": "torch-source", "file": PIN},
                },
            },
            "variants": {"all": {"matrix": matrix, "cell": "cuda${{ matrix.cuda }}-os${{ matrix.os }}"}},
            "images": {
                "triton": image("triton", "-DOS=${{ matrix.os }} -DCUDA=0"),
                "torch": image("torch", "-DOS=${{ matrix.os }} -DCUDA=${{ matrix.cuda }}", TRITON="triton")
                | {"needs": ["triton"]},
            },
            "build": {"network": "host"},
        }


class _Peer(Tool):
    def contexts(self) -> dict[str, str]:
        """Resolve the heads. BuildKit gets commits, not checkouts, so a cached step fetches nothing."""
        torch, triton = self.workload.torch.url, self.workload.triton.url
        with tempfile.TemporaryDirectory(dir=self.folder) as clone:
            run("git", "clone", "--bare", "--depth=1", "--filter=blob:none", torch, clone)
            head = run("git", "-C", clone, "rev-parse", "HEAD").strip()
            pin = run("git", "-C", clone, "show", f"HEAD:{PIN}").strip()
        bases = {name: f"docker-image://{reference}" for name, reference in self.bases.items()}
        return bases | {"torch-source": f"{torch}#{head}", "triton-source": f"{triton}#{pin}"}

    def secret(self) -> str:
        (self.folder / "share").write_text(str(JOBS))
        return f"id=nightly-share,src={self.folder / 'share'}"

    def cache(self, cell: Cell) -> str:
        return f"type=registry,ref={self.namespace}/cache:{cell.name}"

    def tags(self, cell: Cell, time: datetime) -> list[str]:
        return [self.moving_tag(cell), f"{self.moving_tag(cell)}-{time:%y%m%d%H}"]


@dataclass
class BuildPerCell(_Peer):
    """Peer A; with a ccache server, peer C. Triton is compiled with each cell's flags."""

    ccache_server: str | None = None

    def night(self, time: datetime) -> None:
        shared = ["--target=torch-image", "--push", "--provenance=false", "--network=host", f"--secret={self.secret()}"]
        shared += [f"--build-context={name}={value}" for name, value in self.contexts().items()]
        # Without a server, ccache could only slow A down: all its nights are on an empty builder.
        ccache = f"CCACHE_REMOTE_STORAGE={self.ccache_server}" if self.ccache_server else "LAUNCHER=env"
        dockerfile = self.folder / "Dockerfile"  # the shared one, allowed to reach the server
        dockerfile.write_text((RECIPE / "Dockerfile").read_text().replace("--network=none ", ""))

        def build(cell: Cell) -> None:
            flags = f"-DOS={cell.os} -DCUDA={cell.cuda}"
            own = [f"--build-arg={arg}" for arg in (ccache, f"TORCH_FLAGS={flags}", f"TRITON_FLAGS={flags}")]
            own += [f"--tag={tag}" for tag in self.tags(cell, time)]
            own += [f"--cache-from={self.cache(cell)}", f"--cache-to={self.cache(cell)},mode=max"]
            self.engine.docker("buildx", "build", *shared, *own, f"--file={dockerfile}", str(RECIPE))

        with ThreadPoolExecutor(JOBS) as pool:
            list(pool.map(build, CELLS))


class Bake(_Peer):
    """Peer B. Triton's flags name only the OS, so BuildKit compiles it once for each."""

    def night(self, time: datetime) -> None:
        shared = {"context": ".", "target": "torch-image", "contexts": self.contexts(), "secret": [self.secret()]}
        targets = {
            cell.name: shared
            | {
                "args": {
                    "TORCH_FLAGS": f"-DOS={cell.os} -DCUDA={cell.cuda}",
                    "TRITON_FLAGS": f"-DOS={cell.os} -DCUDA=0",
                },
                "tags": self.tags(cell, time),
                # Every cell's cache: a step that two targets share may be exported by either.
                "cache-from": [self.cache(other) for other in CELLS],
                "cache-to": [f"{self.cache(cell)},mode=max"],
            }
            for cell in CELLS
        }
        shutil.copytree(RECIPE, self.folder, dirs_exist_ok=True)  # bake asks before it reads outside its folder
        (self.folder / "docker-bake.json").write_text(json.dumps({"target": targets}))
        bake = ["docker", "buildx", "bake", "--push", "--provenance=false", *targets]
        run(*bake, env=self.engine.env, cwd=self.folder)
