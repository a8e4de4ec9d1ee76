"""What each command costs after many nights of 160 cells with a mirror, never pruned.

python -m sandbox.bench.scale NIGHTS [COMMAND...]

The newest night is really run, and the others are copies of it. The registry is in memory, and gives a thousand tags
to a request, as real ones do. An image has one small layer. The figures leave out the start of Python.
"""

import contextlib
import functools
import gc
import io
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

from nightly import cli
from nightly.config.lock import night_name
from nightly.contents import layers
from nightly.night import night
from nightly.night.context import REAL
from nightly.night.workspace import Workspace
from nightly.records import kinds
from nightly.records.record import Record
from nightly.report import contents
from nightly.support.clock import now
from nightly.support.text import fingerprint
from sandbox.fakes.memory.project import MemoryProject
from sandbox.fakes.memory.registry import MemoryImages

_CELLS, _MIRROR = 160, "mirror.invalid/ml"
_IDS = re.compile(r"(?<![0-9a-f])([0-9a-f]{32})([0-9a-f]{8}|[0-9a-f]{32})?(?![0-9a-f])")  # keys, commits, digests
_COMMANDS = [
    "status",
    "show v-1",
    "show app:v-1-{oldest}",
    "diff",
    "report",
    "logs v-1",
    "plan --lock new.json",
    "resolve",
    "promote --tag '${{{{ cell }}}}-stable'",
    "rollback --cell '*'",
    "prune --keep-last 7",
    "prune --keep-last 7 --yes",
    "export v-1 -o wheels",
    "build --lock new.json --cell v-1",
    "build --lock unchanged.json",
]


def _fill(project: MemoryProject, nights: int) -> None:
    last = now() - timedelta(days=1)
    lock = project.lock(last, {"up": 1})
    project.run(lock)
    registry, mirror = project.registry, project.registry.other(_MIRROR)
    records, documents = registry.store().records, registry.documents["nightly-records"]
    (real,) = project.history().nights
    for name in records.named(kinds.RUN):
        records.documents.delete(name)
    records.refresh()
    for result in real.images:  # as the workflow has it, with a run for each cell
        records.add_run(Record(lock=real.lock, images=[result]))
    records.bundle(lock.date)
    model = {name: data for name, data in documents.items() if not name.startswith("good-")}
    tags = {tag: digest for tag, digest in registry.tags["app"].items() if not re.fullmatch(r"v-\d+", tag)}
    labels = dict(registry.labels["app"])

    for number in range(1, nights):
        day = last - timedelta(days=number)
        new_id = functools.cache(lambda old, day=day: fingerprint(old + str(day)))

        def moved(text: str, day: datetime = day, new_id: Callable[[str], str] = new_id) -> str:
            text = text.replace(lock.date, night_name(day)).replace(f"{last:%Y-%m-%d}", f"{day:%Y-%m-%d}")
            return _IDS.sub(lambda old: new_id(old[1]) + (old[2] or ""), text)

        runs = sorted(moved(name) for name in model if name.startswith("run-"))
        for name, data in model.items():
            copy = f"night-{night_name(day)}-{fingerprint(runs, 16)}" if name.startswith("night-") else moved(name)
            documents[copy] = data if name.startswith(("run-", "pass-", "log-")) else moved(data.decode()).encode()
        registry.labels["app"].update({moved(digest): own for digest, own in labels.items()})
        registry.tags["app"].update({moved(tag): moved(digest) for tag, digest in tags.items()})
    mirror.labels["app"].update(registry.labels["app"])
    mirror.tags["app"].update({tag: one for tag, one in registry.tags["app"].items() if "nightly-key" not in tag})


def _one_layer(*_: object) -> tuple[list[layers.Layer], None]:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("wheels/a-1-py3-none-any.whl"))
    return [layers.Layer("sha256:" + "0" * 64, packed.tell(), "tar", lambda: iter([packed.getvalue()]))], None


@contextlib.contextmanager
def _in_memory(project: MemoryProject, requests: Counter[str]) -> Iterator[None]:
    """Has the command line use the project's registry and engine."""
    store = project.registry.store(lambda method, *_: requests.update([method]))
    run_night = functools.partial(night.run_night, outside=REAL._replace(make_engine=project.engine))
    with (
        mock.patch.object(Workspace, "store", store),
        mock.patch.object(night, "run_night", run_night),
        mock.patch.object(layers, "layers_of", _one_layer),
        mock.patch.object(contents, "layers_of", _one_layer),
        # Deleting in memory goes through all tags each time, and changes nothing that is measured.
        mock.patch.object(MemoryImages, "delete", lambda images, *what: images.network("DELETE", *what)),
    ):
        yield


def _megabytes(what: str) -> int:
    return int(re.findall(rf"{what}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def _measure(project: MemoryProject, command: str) -> None:
    """Runs a command in a copy of this process, whose output is shown only if it fails."""
    if os.fork():
        os.wait()
        return
    requests, output = Counter[str](), Path("output")
    sys.argv = ["nightly", *shlex.split(command)]
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, started, code = _megabytes("VmRSS"), time.process_time(), None
    with output.open("w") as said, contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            with _in_memory(project, requests):
                cli.main()
        except SystemExit as end:
            code = end.code
    seconds, memory, pages = time.process_time() - started, _megabytes("VmHWM") - before, requests.pop("PAGE", 0)
    print(f"{seconds:6.2f} {requests.total():8} {pages:6} {memory:5}  {command}", flush=True)
    if code:
        print(output.read_text()[-500:], flush=True)
    os._exit(0)


def main() -> None:
    nights, chosen = int(sys.argv[1]), tuple(sys.argv[2:]) or ("",)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        git = "git init -q up && git -C up -c user.name=a -c user.email=a@a.invalid commit -q --allow-empty -m First"
        subprocess.run(git, shell=True, check=True)
        project = MemoryProject(Path(folder))
        project.config |= {"mirrors": [_MIRROR], "build": {"refresh": "never"}}
        project.config["sources"]["up"]["git"] = f"file://{folder}/up"
        project.config["variants"]["v"]["matrix"]["n"] = list(range(_CELLS))
        del project.config["images"]["child"]
        _fill(project, nights)
        for name, version in (("unchanged.json", 1), ("new.json", 2)):
            Path(name).write_text(project.lock(now(), {"up": version}).model_dump_json())
        gc.freeze()  # the registry is no part of a command's memory
        print(" CPU s requests +pages    MB  (+pages: requests for the further pages of tag lists)", flush=True)
        for command in _COMMANDS:
            if command.startswith(chosen):
                _measure(project, command.format(oldest=project.registry.store().records.dates()[0]))


if __name__ == "__main__":
    main()
