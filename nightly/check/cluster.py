"""The lane that runs a check as a job on a cluster. Kubernetes and Slurm each supply the little that differs.

Each node of a job has a folder, which its container sees too, and all that passes between us and the job is a file in
it. So a job goes on when nightly is killed, and the next run can take it up. Round N uses these:

    go-N     we ask for it             log-N    it has started, and this is its output
    out-N    its $NIGHTLY_OUT          exit-N   it has ended with this code
    lease    for how many more seconds the job should live if it hears nothing from us
"""

import contextlib
import functools
import itertools
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from nightly.check.model import (
    ClusterFault,
    PullFailed,
    RunRound,
    Task,
    add_files,
    node_variables,
    tar_with_folders,
    unpack_out,
)
from nightly.check.slots import Slots
from nightly.config.model import Check, Config
from nightly.engine.containers import Exit
from nightly.registry.repository import Repository
from nightly.support import process, stop
from nightly.support.errors import CannotRun, NightlyError, TransientError, only_warning
from nightly.support.files import tar_of
from nightly.support.reference import Reference
from nightly.support.retry import retrying
from nightly.support.secrets import Lines
from nightly.support.state import State
from nightly.support.stop import Once
from nightly.support.text import duration, prefixed

LEASE = 600  # seconds for which a job that has nothing to do waits for a run to take it up
_SILENCE = 120  # seconds after which a node that does not answer counts as lost
_TRANSFER_TIMEOUT = 1800
_KILLED = 137
# Takes the round, the first byte of the log that we lack, and the lease. The log is read last, so that it is whole.
_POLL = """
umask 0; echo "$3" >lease; mkdir -p "out-$1"; : >"go-$1"; ls >/dev/null
if [ -s "exit-$1" ]; then echo "$(cat "exit-$1") $(stat -c %y "exit-$1")"
elif [ -e "log-$1" ]; then echo running
else echo waiting; exit; fi
tail -c "+$2" "log-$1"
"""


@dataclass(frozen=True)
class JobRequest:
    """What a job asks of its cluster."""

    task: Task
    gpus: int  # on each node
    queue_timeout: float

    @property
    def longest_run(self) -> int:
        """The seconds after which the job can be of no more use, not counting the queue."""
        return round(len(self.task.images) * self.task.spec.timeout) + 3 * LEASE


class JobStatus(NamedTuple):
    """Where a job stands."""

    leader: str = ""  # the address of node 0, once every node's folder can be reached
    reason: str = ""  # the scheduler's, for as long as the job waits
    is_refused: bool = False  # it is not even queued, as when a quota is spent
    killed_node: int | None = None  # one that ran out of memory


class ClusterJob(Protocol):
    """One job, which is either new or one that an earlier run left."""

    private_mode: int  # of a file that only the check may read

    def submit(self) -> str:
        """Takes up the task's job or else makes one, and names it. Raises TransientError if there is no room now."""

    def status(self) -> JobStatus:
        """Raises ClusterFault if the job is lost, and TransientError if the cluster does not answer."""

    def shell(self, node: int) -> list[str]:
        """The start of a command line that runs a program in a node's folder."""

    def interact(self, watch: Callable[[], None]) -> int:
        """Runs run/shell.sh on this terminal, in node 0's container, and gives its exit code."""

    def prepare_round(self, number: int, node: int) -> None:
        """Gives a node the image of a round after the first. Idempotent."""

    def cancel(self) -> None:
        """Ends the job, and removes all that it has."""


class Cluster(Protocol):
    """Kubernetes or Slurm."""

    def require(self, request: JobRequest) -> None:
        """Raises CannotRun if the cluster would refuse such a job."""

    def job(self, request: JobRequest) -> ClusterJob:
        """A job that is yet to be submitted."""


def dry_run(submit: Callable[[], object], list_jobs: Callable[[], object]) -> None:
    """Raises CannotRun if a cluster refuses a job or is out of reach. A full queue or quota may have room later."""
    try:
        submit()
    except TransientError:
        try:
            retrying(list_jobs)
        except TransientError as error:
            raise CannotRun(str(error)) from None


class ClusterLane:
    """A `check.model.ShellLane` on a cluster."""

    def __init__(self, cluster: Cluster, config: Config, state: State, *, in_registry: bool) -> None:
        self._cluster, self._config, self._state, self._in_registry = cluster, config, state, in_registry
        self._slots = Slots()
        self._accepted: Once[None] = Once(keep_errors=True)

    def require(self, spec: Check, platform: str) -> None:
        if not self._in_registry:
            raise CannotRun(f"the lane {spec.lane} is on a cluster, which can only pull from a registry")
        request = self._request(Task("0" * 16, spec, ["busybox"], platform, print))
        self._accepted((type(spec), spec.nodes, request.gpus, platform), lambda: self._cluster.require(request))

    def _request(self, task: Task) -> JobRequest:
        return JobRequest(task, self._config.gpus_of(task.spec), self._config.lane(task.spec.lane).queue_timeout)

    @contextlib.contextmanager
    def allocate(self, task: Task) -> Iterator[RunRound]:
        with self._begun(task) as run:
            yield run.next_round
            run.keep_caches()

    def interact(self, task: Task, command: Sequence[str]) -> int:
        idle = task.spec.model_copy(update={"run": ":", "nodes": 1})
        with self._begun(replace(task, spec=idle)) as run:
            return run.interact(command)

    @contextlib.contextmanager
    def _begun(self, task: Task) -> Iterator["_JobRun"]:
        self.require(task.spec, task.platform)
        pinned = {image: _by_digest(image) for image in set(task.images)}
        request = self._request(replace(task, images=[pinned[image] for image in task.images]))
        slots = self._config.lane(task.spec.lane).slots
        with self._slots.hold("", slots) if slots else contextlib.nullcontext(), self._state.scratch() as scratch:
            job = self._cluster.job(request)
            try:
                run = _JobRun(job, request, scratch)
                run.begin()
                yield run
            finally:
                with stop.shielded(), only_warning(f"cancel a job in the lane {task.spec.lane}"):
                    job.cancel()


def _by_digest(image: str) -> str:
    """A node may have an older image under a tag."""
    reference = Reference.parse(image)
    if reference.digest:
        return image
    digest = Repository(f"{reference.host}/{reference.repository}").digest(reference.tag)
    if not digest:
        raise PullFailed(image, "the registry does not have it")
    return reference.pinned(digest)


class _Node:
    """What one node has told of a round."""

    def __init__(self, number: int, log: Callable[[str], None], *, is_one_of_several: bool) -> None:
        self.number = number
        self.has_started = False
        self.code: int | None = None
        self.ended = ""  # the time, as text that sorts
        self.bytes_read = 0
        prefix = f"[node {number}] " if is_one_of_several else ""
        self.lines = Lines(lambda text: log(prefixed(text, prefix)))

    def take(self, answer: bytes) -> None:
        state, _, output = answer.partition(b"\n")
        word, _, self.ended = state.decode().partition(" ")
        self.has_started = word != "waiting"
        self.code = int(word) if word.isdigit() else None
        self.bytes_read += len(output)
        self.lines.feed(output)


class _JobRun:
    """Takes one job through its rounds."""

    def __init__(self, job: ClusterJob, request: JobRequest, scratch: Path) -> None:
        self._job, self._request, self._task, self._scratch = job, request, request.task, scratch
        self._nodes = range(request.task.spec.nodes)
        self._rounds = itertools.count()
        self._was_killed = False
        self._last_reason = ""

    def begin(self) -> None:
        """Submits the job, waits until it has its nodes, and gives them their files."""
        name, started = "", time.monotonic()
        for waited in _polls():
            try:
                if not name:
                    name = self._job.submit()
                    self._task.log(f"nightly: {name}\n")
                status = self._job.status()
            except TransientError as error:
                status = JobStatus(reason=str(error), is_refused=True)
            if status.leader:
                break
            if status.is_refused and self._task.is_probe:
                raise CannotRun(status.reason)
            self._wait(status.reason, waited)
        self._task.log(f"nightly: the job has its nodes after {duration(time.monotonic() - started)}\n")
        with tar_with_folders(self._scratch / "upload.tar", ()) as archive:
            add_files(archive, self._task)
            self._task.restore_caches(archive)
        stop.in_parallel(functools.partial(self._upload, status.leader), self._nodes)

    def _wait(self, reason: str, waited: float) -> None:
        reason = reason or "starting"
        if waited > self._request.queue_timeout:
            limit = duration(self._request.queue_timeout)
            raise CannotRun(f"it got no place within the lane's `queue-timeout` of {limit} ({reason})")
        if reason != self._last_reason:
            self._last_reason = reason
            self._task.on_wait(reason)

    def _upload(self, leader: str, node: int) -> None:
        task = self._task
        if self._has(node, "ready"):  # a killed run has done it
            return
        if task.folders:
            with (self._scratch / "upload.tar").open("rb") as archive:
                unpack = '(umask 0; mkdir -p "$@") && tar -xof -'  # -o, since root there may not chown
                self._sh(node, unpack, *(folder.strip("/") for folder in task.folders), stdin=archive)
        script = _script(task, node_variables(len(self._nodes), node, leader))
        private = {"run/check.sh": script, **{f"run/secrets/{name}": value for name, value in task.secrets.items()}}
        self._sh(node, "tar -xof - && : >ready", stdin=tar_of(private, self._job.private_mode))

    def next_round(self, out: Path) -> Exit:
        """Runs the next round on every node, until all have passed or one has failed."""
        number = next(self._rounds)
        if number:
            stop.in_parallel(functools.partial(self._prepare_round, number), self._nodes)
        nodes = [_Node(node, self._task.log, is_one_of_several=len(self._nodes) > 1) for node in self._nodes]
        try:
            ended = self._follow(number, nodes)
        finally:
            for node in nodes:
                node.lines.close()
        self._was_killed = ended.was_killed
        for node in nodes:
            download = self._scratch / "out.tar"
            try:
                self._download(node.number, f"out-{number}", download)
                unpack_out(download, out / f"node-{node.number}" if node.number else out)
            except NightlyError:
                if node.code is not None and not self._was_killed:  # else the node is gone, or is still writing
                    raise
        return ended

    def interact(self, command: Sequence[str]) -> int:
        """Runs a command on this terminal. A round that does nothing comes first, and has the node fetch the image."""
        self.next_round(self._scratch / "out")
        exports = _exports({**node_variables(1, 0, "127.0.0.1"), **self._task.variables})
        script = "\n".join(['export NIGHTLY_OUT="$1/out-0"', *exports, f"exec {shlex.join(command)}", ""])
        files = {"run/shell.sh": script.encode(errors="surrogateescape")}
        self._sh(0, "tar -xof -", stdin=tar_of(files, self._job.private_mode))
        renewed = time.monotonic()

        def renew_lease() -> None:
            nonlocal renewed
            if time.monotonic() - renewed > LEASE / 4:
                renewed = time.monotonic()
                self._sh(0, 'echo "$1" >lease', LEASE)

        return self._job.interact(renew_lease)

    def _prepare_round(self, number: int, node: int) -> None:
        if not self._has(node, f"log-{number}"):  # else a killed run has started it
            self._job.prepare_round(number, node)

    def _has(self, node: int, file: str) -> bool:
        return file.encode() in self._sh(node, "ls").split()

    def _follow(self, number: int, nodes: Sequence[_Node]) -> Exit:
        """Waits until the round has started on some node, and then for its end or its `timeout`."""
        timeout = self._task.spec.timeout
        for waited in _polls():
            status = self._poll(number, nodes, timeout)
            if status.killed_node is not None or any(node.has_started for node in nodes):
                break
            self._wait(status.reason, waited)
        self._last_reason = ""
        self._task.on_start()
        started, running = time.monotonic(), 0.0
        while not (ended := self._exit(status, nodes)):
            if running > timeout:
                return _timed_out(nodes)
            stop.sleep(_pause_after(running))
            running = time.monotonic() - started
            status = self._poll(number, nodes, max(timeout - running, 0))
        return ended

    def _exit(self, status: JobStatus, nodes: Sequence[_Node]) -> Exit | None:
        """How the round has ended, if it has."""
        if status.killed_node is not None:
            return Exit(_KILLED, out_of_memory=True, node=status.killed_node)
        failed = [node for node in nodes if node.code not in (None, *self._task.passing_codes)]
        if failed:
            first = min(failed, key=lambda node: node.ended)
            # A cluster's limit on memory ends one process with SIGKILL, and does not say so.
            return Exit(first.code, out_of_memory=first.code == _KILLED, node=first.number)
        codes = [node.code for node in nodes if node.code is not None]
        return Exit(codes[0], other_codes=tuple(codes[1:])) if len(codes) == len(nodes) else None

    def _poll(self, number: int, nodes: Sequence[_Node], seconds_left: float) -> JobStatus:
        """Hears from every node and then from the cluster, so that no node's failure is believed while another is lost.

        It asks again while one of them does not answer.
        """
        errors: list[NightlyError] = []

        def ask(node: _Node) -> None:
            lease = round(seconds_left) + LEASE
            try:
                node.take(self._sh(node.number, _POLL, number, node.bytes_read + 1, lease, timeout=_SILENCE))
            except ClusterFault as error:
                errors.append(error)

        started = time.monotonic()
        while True:
            errors.clear()
            stop.in_parallel(ask, nodes)
            try:
                status = self._job.status()
                if not errors or status.killed_node is not None:
                    return status
            except TransientError as error:
                errors.insert(0, error)
            silent_for = time.monotonic() - started
            if silent_for > _SILENCE:
                raise ClusterFault(str(errors[0]))
            stop.sleep(_pause_after(silent_for))

    def keep_caches(self) -> None:
        """Takes in node 0's caches, unless a killed command may have left them half written."""
        if self._task.caches and not self._was_killed:
            downloads = {folder: self._scratch / f"{index}.tar" for index, folder in enumerate(self._task.caches)}
            with only_warning("keep a check's caches"):
                for folder, download in downloads.items():
                    self._download(0, folder.strip("/"), download)
                self._task.merge_caches(downloads)

    def _download(self, node: int, folder: str, path: Path) -> None:
        parent, _, name = f"./{folder}".rpartition("/")
        with path.open("wb") as archive:
            self._sh(node, 'cd "$1" && tar -cf - "$2"', parent, name, stdout=archive)

    def _sh(
        self,
        node: int,
        script: str,
        *arguments: object,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        timeout: float = _TRANSFER_TIMEOUT,
    ) -> bytes:
        command = [*self._job.shell(node), "sh", "-c", script, "sh", *map(str, arguments)]
        done = process.run(command, stdin=stdin, stdout=stdout, timeout=timeout)
        if done.code:
            raise ClusterFault(f"node {node} does not answer: {done.complaint}")
        return done.out


def _timed_out(nodes: Sequence[_Node]) -> Exit:
    if not all(node.has_started for node in nodes):
        raise ClusterFault("a node never started its part")
    return Exit(None)


def _pause_after(seconds: float) -> float:
    """We ask often at first, and in the end every ten seconds."""
    return min(10, 0.3 + seconds / 20)


def _polls() -> Iterator[float]:
    """Yields the seconds that have passed, with a pause before each but the first."""
    start = time.monotonic()
    while True:
        yield time.monotonic() - start
        stop.sleep(_pause_after(time.monotonic() - start))


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def _script(task: Task, variables: Mapping[str, str]) -> bytes:
    """Runs one round in the container, by the shell's builtins alone. It takes the folder, the round and a file."""
    lines = [
        '(export NIGHTLY_OUT="$1/out-$2"',
        *_exports({**variables, **task.variables}),
        f'exec {shlex.join(task.spec.command)}) </dev/null >"$1/log-$2" 2>&1',
        'set -- "$1/$3" $?',
        'echo "$2" >"$1"',
        f"case $2 in {'|'.join(map(str, task.passing_codes))}) ;; *) exit 1 ;; esac",
    ]
    return "\n".join([*lines, ""]).encode(errors="surrogateescape")
