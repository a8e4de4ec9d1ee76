"""One night, as each tool does it: find the head, build every cell, push a dated and a moving tag."""

import io
import json
import os
import shutil
import tarfile
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Protocol

from nightly.registry.repository import Repository
from sandbox import Sandbox, SandboxError
from sandbox.bench import cli
from sandbox.bench.workload import CELLS, Cell, Workload
from sandbox.host.process import run
from sandbox.services.engine import Engine
from sandbox.services.gitserver import Repo


class Project(Protocol):
    """What the tools build: a repository, and a recipe that takes a cell's CUDA and NCCL besides these args."""

    repo: Repo
    recipe: Path
    args: dict[str, str]

    def is_right(self, cell: Cell, result: str) -> bool:
        """Says whether this is what the cell's program prints at the newest commit."""


@dataclass
class Tool(ABC):
    """A way to build the cells, with an engine of its own, so that tools can take turns and still keep a builder."""

    name: str
    box: Sandbox
    engine: Engine
    workload: Project
    bases: dict[str, str]

    @abstractmethod
    def night(self, time: datetime) -> None:
        """Builds and pushes every cell."""

    @property
    def folder(self) -> Path:
        return self.box.folder / "runners" / self.name

    @property
    def namespace(self) -> str:
        return f"{self.box.registry}/{self.name}"

    def wipe(self) -> None:
        """Becomes a new runner: only the registry and the ccache server remember anything."""
        self.engine.wipe()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.engine.docker("buildx", "inspect")  # BuildKit's own start is not part of a night

    def compiles(self) -> int:
        """Counts the last night's compiles, and refuses a stale or wrong image."""
        repository, count = Repository(f"{self.namespace}/torch"), 0
        for cell in CELLS:
            layer = repository.blob(repository.existing(cell.name).fields["layers"][-1]["digest"])
            with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
                texts = {file.name: content.read() for file in archive if (content := archive.extractfile(file))}
            if not self.workload.is_right(cell, texts["app/result"].decode()):
                raise SandboxError(f"the program in {repository.name}:{cell.name} printed {texts['app/result']!r}")
            count += len(texts["app/compiles"].splitlines())
        return count


class Nightly(Tool):
    """`nightly build` with one key for all cells, and otherwise as it comes."""

    def night(self, time: datetime) -> None:
        image = {
            "context": str(self.workload.recipe),
            "bases": dict(self.bases),
            "sources": ["source"],
            "args": {"CUDA": "${{ matrix.cuda }}", "NCCL": "${{ matrix.nccl }}", **self.workload.args},
            "caches": ["ccache"],
            "tags": ["${{ cell }}-${{ date }}"],
            "moving-tags": ["${{ cell }}"],
        }
        matrix = {"cuda": sorted({cell.cuda for cell in CELLS}), "nccl": sorted({cell.nccl for cell in CELLS})}
        config = {
            "registry": self.namespace,
            "sources": {"source": {"git": self.workload.repo.url}},
            "variants": {"all": {"matrix": matrix, "cell": "cuda${{ matrix.cuda }}-nccl${{ matrix.nccl }}"}},
            "images": {"torch": image},
            "caches": {"ccache": {"key": "all"}},
            "build": {"network": "host"},
        }
        record = run(*cli.command("build", self.folder, config, "--date", time.isoformat()), env=self.engine.env)
        # A cache that fails to travel is only a warning, and could pass here for speed.
        if warnings := [text for text in json.loads(record)["warnings"] if "cache" in text]:
            raise SandboxError(warnings[0])


class _Peer(Tool):
    def contexts(self) -> dict[str, str]:
        """Resolves the head. BuildKit gets a commit, not a checkout."""
        head = run("git", "ls-remote", self.workload.repo.url, "HEAD").split()[0]
        bases = {name: f"docker-image://{reference}" for name, reference in self.bases.items()}
        return bases | {"source": f"{self.workload.repo.url}#{head}"}

    def secret(self, share: int) -> str:
        (self.folder / "share").write_text(str(share))
        return f"id=nightly-share,src={self.folder / 'share'}"

    def args(self, cell: Cell) -> dict[str, str]:
        return {"CUDA": str(cell.cuda), "NCCL": str(cell.nccl), **self.workload.args}

    def cache(self, cell: Cell) -> str:
        return f"type=registry,ref={self.namespace}/cache:{cell.name}"

    def tags(self, cell: Cell, time: datetime) -> list[str]:
        return [f"{self.namespace}/torch:{cell.name}{suffix}" for suffix in ("", f"-{time:%y%m%d%H}")]


@dataclass
class CcacheServer(_Peer):
    """One `docker buildx build` for each cell, with one cache mount in front of a ccache server."""

    address: str = ""
    at_once: bool = False

    def night(self, time: datetime) -> None:
        share = len(CELLS) if self.at_once else 1
        shared = ["--push", "--provenance=false", "--network=host", f"--secret={self.secret(share)}"]
        shared += [f"--build-context={name}={value}" for name, value in self.contexts().items()]
        dockerfile = self.folder / "Dockerfile"  # the shared one, allowed to reach the server
        dockerfile.write_text((self.workload.recipe / "Dockerfile").read_text().replace("--network=none ", ""))

        def build(cell: Cell) -> None:
            args = {**self.args(cell), "CCACHE_REMOTE_STORAGE": self.address}
            own = [f"--build-arg={name}={value}" for name, value in args.items()]
            own += [f"--tag={tag}" for tag in self.tags(cell, time)]
            own += [f"--cache-from={self.cache(cell)}", f"--cache-to={self.cache(cell)},mode=max"]
            self.engine.docker("buildx", "build", *shared, *own, f"--file={dockerfile}", str(self.workload.recipe))

        with ThreadPoolExecutor(share) as pool:
            list(pool.map(build, CELLS))


class Bake(_Peer):
    """One `docker buildx bake`, whose targets share one cache mount."""

    def night(self, time: datetime) -> None:
        shared = {"context": ".", "contexts": self.contexts(), "secret": [self.secret(len(CELLS))]}
        targets = {
            cell.name: shared
            | {
                "args": self.args(cell),
                "tags": self.tags(cell, time),
                "cache-from": [self.cache(cell)],
                "cache-to": [f"{self.cache(cell)},mode=max"],
            }
            for cell in CELLS
        }
        shutil.copytree(
            self.workload.recipe, self.folder, dirs_exist_ok=True
        )  # bake asks before it reads outside its folder
        (self.folder / "docker-bake.json").write_text(json.dumps({"target": targets}))
        bake = ["docker", "buildx", "bake", "--push", "--provenance=false", *targets]
        try:
            run(*bake, env=self.engine.env, cwd=self.folder)
        except SandboxError as error:
            if "400 Bad Request" not in str(error):  # the registry's answer when two targets push one blob at once
                raise
            run(*bake, env=self.engine.env, cwd=self.folder)


@dataclass
class Limit:
    """What no tool can beat: the distinct compiles and the links, on all cores and outside any container."""

    workload: Workload
    folder: Path

    def night(self) -> None:
        """Compiles what the last commit changed, and links and runs each cell's program."""
        root = self.folder
        env = {**os.environ, **self.workload.args, "COMPILES": os.devnull}

        def folder(defines: tuple[int, int]) -> Path:
            (path := root / "-".join(map(str, defines))).mkdir(parents=True, exist_ok=True)
            return path

        def compile_one(job: tuple[str, tuple[int, int]]) -> None:
            file, (cuda, nccl) = job
            flags = ["-O2", "-MD", "-c", f"-DCUDA={cuda}", f"-DNCCL={nccl}"]
            run(
                self.workload.recipe / "padded-g++.sh",
                *flags,
                self.workload.repo.path / file,
                env=env,
                cwd=folder((cuda, nccl)),
            )

        def link(cell: Cell) -> None:
            objects = [folder(cell.defines(file)) / file.replace(".cpp", ".o") for file in self.workload.files]
            run("g++-12", "-s", "-fno-use-linker-plugin", *objects, "-o", root / cell.name)
            if not self.workload.is_right(cell, result := run(root / cell.name, *objects)):
                raise SandboxError(f"outside a container, the program of {cell.name} printed {result!r}")

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_one, self.workload.compiles(self.workload.changed)))
            list(pool.map(link, CELLS))
