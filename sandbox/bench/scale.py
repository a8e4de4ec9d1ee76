"""What one cell's job, a rollback and a prune cost after many nights of 160 cells with a mirror, never pruned.

python -m sandbox.bench.scale NIGHTS

One night is really run, and the others are copies of it. The memory is what a command adds to the process.
"""

import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

from nightly.config.lock import night_name
from nightly.operate.rollback import roll_back
from nightly.records import kinds
from nightly.records.record import Record
from nightly.records.store import Store
from nightly.support.clock import now
from nightly.support.text import fingerprint
from sandbox.fakes.memory.project import MemoryProject
from sandbox.fakes.memory.registry import MemoryImages

_CELLS, _MIRROR = 160, "mirror.invalid/ml"
_IDS = re.compile(r"(?<![0-9a-f])([0-9a-f]{32})([0-9a-f]{8}|[0-9a-f]{32})?(?![0-9a-f])")  # keys, commits, digests


def _fill(project: MemoryProject, nights: int) -> None:
    start = now() - timedelta(days=nights)
    first = project.lock(start, {"up": 1})
    project.run(first)
    registry, mirror = project.registry, project.registry.other(_MIRROR)
    records, documents = registry.store().records, registry.documents["nightly-records"]
    (night,) = project.history().nights
    for name in records.named(kinds.RUN):
        records.documents.delete(name)
    records.refresh()
    for result in night.images:  # as the workflow has it, with a run for each cell
        records.add_run(Record(lock=night.lock, images=[result]))
    records.bundle(first.date)
    model, tags, labels = dict(documents), dict(registry.tags["app"]), dict(registry.labels["app"])

    for number in range(1, nights):
        day = start + timedelta(days=number)

        def moved(text: str, day: datetime = day) -> str:
            text = text.replace(first.date, night_name(day)).replace(f"{start:%Y-%m-%d}", f"{day:%Y-%m-%d}")
            return _IDS.sub(lambda old: fingerprint(old[1] + str(day)) + (old[2] or ""), text)

        runs = sorted(moved(name) for name in model if name.startswith("run-"))
        for name, data in model.items():
            copy = f"night-{night_name(day)}-{fingerprint(runs, 16)}" if name.startswith("night-") else moved(name)
            documents[copy] = data if name.startswith(("run-", "pass-")) else moved(data.decode()).encode()
        registry.labels["app"].update({moved(digest): own for digest, own in labels.items()})
        registry.tags["app"].update({moved(tag): moved(digest) for tag, digest in tags.items()})
    mirror.labels["app"].update(registry.labels["app"])
    mirror.tags["app"].update({tag: one for tag, one in registry.tags["app"].items() if "nightly-key" not in tag})


def _megabytes(what: str) -> int:
    return int(re.findall(rf"{what}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def _measure(project: MemoryProject, name: str, command: Callable[[Store], object]) -> None:
    """Runs a command in a copy of this process."""
    if os.fork():
        os.wait()
        return
    requests = Counter[str]()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = _megabytes("VmRSS")
    command(project.registry.store(lambda method, *_: requests.update([method])))
    print(f"{name}: {requests.total()} requests {dict(requests)}, {_megabytes('VmHWM') - before} MB", flush=True)
    os._exit(0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = MemoryProject(Path(folder))
        project.config |= {"mirrors": [_MIRROR], "build": {"refresh": "never"}}
        project.config["variants"]["v"]["matrix"]["n"] = list(range(_CELLS))
        del project.config["images"]["child"]
        _fill(project, int(sys.argv[1]))
        _measure(project, "one cell's job", lambda store: project.run(project.lock(now(), {"up": 2}), store, "v-1"))
        _measure(project, "rollback of all cells", lambda store: roll_back(project.planner, store, ["*"], None))
        # Deleting in memory goes through all tags each time, and changes nothing that is measured.
        with mock.patch.object(MemoryImages, "delete", lambda images, *what: images.network("DELETE", *what)):
            _measure(project, "prune --keep-last 7", lambda store: project.prune(store, keep_last=7))


if __name__ == "__main__":
    main()
