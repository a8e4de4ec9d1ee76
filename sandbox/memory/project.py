"""A real configuration and planner, on a registry and an engine in memory."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from nightly.config.load import load
from nightly.config.lock import Lock, LockedSource
from nightly.config.model import Retention
from nightly.night.after_night import recover
from nightly.night.context import Context
from nightly.night.request import LockChoice, Options, Request, Selection
from nightly.night.stages import choose_cells, lock_and_plan, run_jobs
from nightly.night.workspace import Workspace
from nightly.operate.prune import PruneResult, prune
from nightly.plan.planner import Planner
from nightly.records.record import JobId, Record, Result
from nightly.records.store import Store
from nightly.support.state import State
from sandbox.memory.engine import MemoryEngine
from sandbox.memory.registry import MemoryRegistry
from sandbox.memory.upstreams import MemoryUpstreams, commit_id


class Silent:
    """An observer that shows nothing."""

    def say(self, text: str) -> None: ...

    def planned(self, job_id: JobId, needs: Sequence[JobId], last_seconds: float | None) -> None: ...

    def step(self, job_id: JobId, text: str, *, waiting: bool = False) -> None: ...

    def finished(self, result: Result) -> None: ...


class MemoryProject:
    """The cells v-1 and v-2 each build `app` from the source `up`, and `child` on top. Change `config` to taste."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, State(folder / "state")
        self.registry, self.engine = MemoryRegistry(), MemoryEngine()
        self.state.work.mkdir(parents=True)
        (folder / "context").mkdir()
        (folder / "context/app").write_text("FROM scratch\nCOPY --from=up / /\n")
        (folder / "context/child").write_text("FROM app\n")
        self.config: dict[str, Any] = {
            "sources": {"up": {"git": "git://upstream.invalid/up"}},
            "variants": {"v": {"matrix": {"n": [1, 2]}}},
            "images": {"app": _image("app", sources=["up"]), "child": _image("child", needs=["app"])},
        }
        self._planners: dict[str, Planner] = {}

    @property
    def planner(self) -> Planner:
        """The planner of the configuration as it stands."""
        if (text := json.dumps(self.config)) not in self._planners:
            (self.folder / "nightly.yml").write_text(text)
            self._planners[text] = Planner(load([self.folder / "nightly.yml"]), self.state.folder)
        return self._planners[text]

    def lock(self, time: datetime, versions: Mapping[str, int]) -> Lock:
        """The lock of a night in which each source stands at the commit with that number."""
        sources = {
            name: LockedSource(git=self.config["sources"][name]["git"], commit=commit_id(name, version))
            for name, version in versions.items()
        }
        return Lock.at(time).model_copy(update={"sources": sources})

    def run(
        self, lock: Lock, store: Store | None = None, cell: str | None = None, image: str | None = None, **options: Any
    ) -> Record:
        """Runs `nightly build --lock`."""
        selection = Selection(cells=[cell] if cell else None, images=[image] if image else None)
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as file:
            print(lock.model_dump_json(), file=file, flush=True)
            (record,) = self.build(Request(selection, LockChoice(file=Path(file.name)), Options(**options)), store)
        return record

    def build(self, request: Request, store: Store | None = None) -> list[Record]:
        """Runs `nightly build` as if on a machine of its own, and gives the record of each night that it took up."""
        space = Workspace(None, self.state.folder)
        space.store = store or self.registry.store()
        space.planner, space.project = self.planner, self.planner.project
        space.take_scope_of(request.lock, is_repair=request.is_repair)
        git = MemoryUpstreams()
        context = Context(
            space.store, self.state, self.planner, Silent(), self.engine, git.with_commit, git.commits_between
        )
        records = []
        for work in lock_and_plan(space, request, choose_cells(space, request)):
            record = run_jobs(space.store, self.state, work, request.options, Silent(), make_engine=self.engine)
            records.append(recover(context, request, work, record))
        return records

    def prune(self, store: Store | None = None, yes: bool = True, **keep: object) -> PruneResult:
        """Runs `nightly prune`, with the keys of `retention` as arguments."""
        store, retention = store or self.registry.store(), Retention().model_copy(update=keep)
        return prune(self.planner.project, store, State(self.folder / "elsewhere"), retention, Silent().say, yes=yes)


def _image(name: str, **inputs: list[str]) -> dict[str, Any]:
    return {
        "context": "context",
        "dockerfile": f"context/{name}",
        "args": {"N": "${{ matrix.n }}"},
        "tags": ["${{ cell }}-${{ date }}"],
        "moving-tags": ["${{ cell }}"],
        "checks": {"works": {"run": ["true"]}},
        **inputs,
    }
