"""The state folder: logs, checkouts and scratch space, held by one run at a time."""

import contextlib
import json
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.files import write_atomic
from nightly.support.text import fingerprint

WhenHeld = Literal["fail", "wait", "supersede"]


class State:
    """The state folder and its parts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.logs = folder / "logs"
        self.sources = folder / "sources"
        self.cache_indexes = folder / "cache-indexes"  # copies of the stored caches' indexes
        self.slurm = folder / "slurm"  # the jobs' files, for a lane that names no folder
        self.work = folder / "work"  # scratch space
        # Marks this folder's containers, so that a later run can remove what a killed one left.
        self.owner = fingerprint([socket.gethostname(), str(folder)], 16)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder."""
        with tempfile.TemporaryDirectory(dir=self.work, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def is_held(self) -> bool:
        """Whether a run holds the folder. It does not touch the lock, which would turn a starting run away."""
        try:
            os.kill(self._holder()["pid"], 0)
        except (KeyError, ProcessLookupError):
            return False
        except PermissionError:
            pass
        return True

    def _holder(self) -> dict[str, Any]:
        """The process that holds the folder, as it named itself."""
        try:
            return dict(json.loads((self.folder / "holder.json").read_bytes()))
        except (OSError, ValueError):
            return {}

    @contextlib.contextmanager
    def hold(self, when_held: WhenHeld, say: Callable[[str], None]) -> Iterator[None]:
        """Holds the folder for one run. The kernel keeps this lock, so it ends with the process, however that ends."""
        import filelock

        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / "run.lock", timeout=0)
        seen = None
        while True:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire()
                break
            stop.sleep(0.2)  # a run that has just taken the lock names itself in this time
            holder = self._holder()
            if holder != seen:
                seen = holder
                self._contend(holder, when_held, say)
        try:
            me = {"pid": os.getpid(), "host": socket.gethostname(), "since": f"{now():%Y-%m-%d %H:%M:%S} UTC"}
            write_atomic(self.folder / "holder.json", json.dumps(me))
            # Only in a new folder: --state may name one that has files of the user's.
            if set(os.listdir(self.folder)) <= {"run.lock", "holder.json"}:
                write_atomic(self.folder / ".gitignore", "*\n")
            self._clear_work()
            yield
        finally:
            self._clear_work()
            (self.folder / "holder.json").unlink(missing_ok=True)
            lock.release()

    def _clear_work(self) -> None:
        self.work.mkdir(exist_ok=True)
        for leftover in self.work.glob(f"{tempfile.gettempprefix()}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _contend(self, holder: dict[str, Any], when_held: WhenHeld, say: Callable[[str], None]) -> None:
        who = f"process {holder['pid']} on {holder['host']}, since {holder['since']}" if holder else "another run"
        if when_held == "fail":
            raise NightlyError(f"{self.folder} is held by {who}; `build --wait` queues, `build --supersede` cancels it")
        if when_held == "supersede" and holder:
            if holder["host"] != socket.gethostname():
                raise NightlyError(f"{self.folder} is held by {who}, which cannot be cancelled from here; use --wait")
            with contextlib.suppress(ProcessLookupError):
                os.kill(holder["pid"], signal.SIGTERM)
        say(f"{'cancelling' if when_held == 'supersede' else 'waiting for'} {who}")
