"""A real configuration and planner, on a registry and an engine in memory."""

import itertools
import json
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from nightly.attempt.model import Options
from nightly.config.load import load
from nightly.config.lock import Lock, LockedSource
from nightly.config.model import Retention
from nightly.night.context import Outside
from nightly.night.night import run_night
from nightly.night.request import LockChoice, Request, Selection
from nightly.night.workspace import Workspace
from nightly.operate.prune import PruneResult, prune
from nightly.plan.planner import Planner
from nightly.records.history import History
from nightly.records.loading import load_history
from nightly.records.record import JobId, Record, Result
from nightly.records.store import Store
from nightly.support.state import State
from sandbox.fakes.memory.engine import MemoryEngine
from sandbox.fakes.memory.registry import MemoryRegistry
from sandbox.fakes.memory.upstreams import MemoryUpstreams, commit_id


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
        self._busy_machines: set[int] = set()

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
        self,
        lock: Lock,
        store: Store | None = None,
        cell: str | None = None,
        image: str | None = None,
        shared: str | None = None,
        **options: Any,
    ) -> Record:
        """Runs `nightly build --lock`."""
        selection = Selection(cells=[cell] if cell else None, images=[image] if image else None, shared=shared)
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as file:
            print(lock.model_dump_json(), file=file, flush=True)
            return self.build(Request(selection, LockChoice(file=Path(file.name)), Options(**options)), store)

    def replay(self, date: str) -> Record:
        """Runs `nightly build --night`."""
        return self.build(Request(Selection(), LockChoice(night=date), Options()))

    def build(self, request: Request, store: Store | None = None) -> Record:
        """Runs `nightly build` as if on a machine of its own."""
        git = MemoryUpstreams()
        machine = next(number for number in itertools.count() if number not in self._busy_machines)
        self._busy_machines.add(machine)
        try:
            space = self.space(store, self.folder / f"state-{machine}")
            return run_night(
                space, request, Silent(), outside=Outside(self.engine, git.with_commit, git.commits_between)
            )
        finally:
            self._busy_machines.remove(machine)

    def space(self, store: Store | None = None, state: Path | None = None) -> Workspace:
        """The project as a command opens it."""
        space = Workspace([self.folder / "nightly.yml"], state or self.state.folder)
        space.store, space.planner, space.project = store or self.registry.store(), self.planner, self.planner.project
        return space

    def history(self, recent: int = 30) -> History:
        """The real nights' history, as a view reads it."""
        return load_history(self.registry.store(), recent=recent)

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
