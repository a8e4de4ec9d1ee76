"""Submits a check's batch job to Slurm. Its files lie in a folder that the nodes share with this machine."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from nightly.check import sbatch, slurm_images
from nightly.check.cluster import LEASE, JobRequest, JobStatus, dry_run
from nightly.check.model import ClusterFault, PullFailed
from nightly.config import model
from nightly.engine.gpus import gpu_variables
from nightly.plan.recipe import native_platform
from nightly.support import process
from nightly.support.errors import CannotRun, TransientError
from nightly.support.secrets import redact
from nightly.support.state import State
from nightly.support.text import printable

_SCRIPT = Path(__file__).with_name("batch.sh")
_WAITING = ("PENDING", "CONFIGURING")
# sbatch tells the kind of an error only in words. These pass by themselves.
_PASSING = ("SubmitJob", "temporarily", "Unable to contact", "timed out")
# sbatch hands its environment to the job, and ours may have secrets in it.
_PASSED_ON = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")
_PASSED_ON_PREFIXES = ("SBATCH_", "APPTAINER_", "ENROOT_", "SSL_CERT_")


def _environment() -> dict[str, str]:
    passed = {}
    for name, value in os.environ.items():
        if name in sbatch.VARIABLES:
            continue
        if name in _PASSED_ON or name.startswith(_PASSED_ON_PREFIXES) or name.lower().endswith("_proxy"):
            passed[name] = value
    return passed


def _slurm(*command: str, **variables: str) -> str:
    done = process.run(command, env=_environment() | variables)
    if done.code:
        passes = done.code == process.TIMED_OUT or any(words in done.err for words in _PASSING)
        raise (TransientError if passes else CannotRun)(f"Slurm says: {' '.join(done.err.split())}")
    return done.out.decode(errors="replace").strip()


class Slurm:
    """A `check.cluster.Cluster`."""

    def __init__(self, settings: model.Slurm, state: State, project: str) -> None:
        self.settings, self.options = settings, sbatch.Options(settings.options)
        self.folder = slurm_images.lane_folder(settings, state)
        self.images_folder = slurm_images.images_folder(settings, state, project)

    def require(self, request: JobRequest) -> None:
        self.options.refuse_conflicts(request.task.spec.lane, request.task.spec.nodes)
        if request.task.platform.removesuffix("/v8") != native_platform():
            raise CannotRun(f"Slurm's nodes are taken to be {native_platform()}, as this machine is")
        if set(str(self.folder)) & set(",:%"):
            raise CannotRun(f"a container cannot mount {self.folder}; choose a `folder` without `,`, `:` and `%`")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise CannotRun(f"cannot write to {self.folder}: {error.strerror}; choose another `folder`") from None
        dry_run(lambda: _slurm(*self.sbatch(request), "--test-only", "--wrap=true"), lambda: self.squeue("--me"))

    def sbatch(self, request: JobRequest) -> list[str]:
        """The start of the command that submits a job. The user's options come last, and so win."""
        spec = request.task.spec
        deadline = round(request.queue_timeout) + request.longest_run + LEASE
        options = ["--no-requeue", f"--deadline=now+{deadline}seconds"]
        if not self.options.limits_time:
            # With a range, the job fits a partition whose limit is lower than the worst case.
            least = math.ceil((spec.timeout + LEASE) / 60)
            options += [f"--time={math.ceil(request.longest_run / 60)}", f"--time-min={least}"]
        return ["sbatch", *options, *self.options.for_job(spec.nodes, request.gpus)]

    def squeue(self, *options: str) -> list[str]:
        """The rows that squeue lists."""
        rows = _slurm("squeue", "--noheader", *self.options.cluster, *options).splitlines()
        return [row.strip() for row in rows if not row.startswith("CLUSTER: ")]

    def job(self, request: JobRequest) -> "SlurmJob":
        return SlurmJob(self, request)


class SlurmJob:
    """A `check.cluster.ClusterJob`."""

    private_mode = 0o400

    def __init__(self, cluster: Slurm, request: JobRequest) -> None:
        self._cluster, self._request = cluster, request
        self._name = f"nightly-{request.task.name}"
        self._images = list(dict.fromkeys(request.task.images))
        self._id = ""
        self._folder: Path | None = None

    def submit(self) -> str:
        alive = f"--states={','.join(_WAITING)},RUNNING"
        for row in self._cluster.squeue("--me", alive, f"--name={self._name}", "--format=%A %Z"):
            job_id, _, path = row.partition(" ")
            if Path(path, "nodes").is_dir():
                self._id, self._folder = job_id, Path(path)
                return f"taking up the job {job_id}"
        self._folder = folder = self._folder or self._make_folder()
        own = ["--parsable", f"--job-name={self._name}", f"--chdir={folder}", f"--output={folder}/log", "--export=ALL"]
        rounds = map(str, map(self._images.index, self._request.task.images))
        said = _slurm(*self._cluster.sbatch(self._request), *own, *self._script(), *rounds, **self._for_hooks())
        self._id = said.splitlines()[-1].partition(";")[0]
        return f"submitted the job {self._id}"

    def _script(self) -> list[str]:
        """The batch script, with its first arguments."""
        task, folder = self._request.task, self._folder
        shared = [*task.folders, *(["/run/secrets"] if task.secrets else [])]
        mounts = [f"{folder}/nodes:/nightly", *(f"{folder}/nodes/0{path}:{path}" for path in shared)]
        return [str(_SCRIPT), self._cluster.settings.runtime, ",".join(mounts), str(self._request.gpus), str(LEASE)]

    def _for_hooks(self) -> dict[str, str]:
        """enroot reads these in the job's environment, and takes no default from Slurm's own GPUs."""
        return {"NVIDIA_VISIBLE_DEVICES": "all", **gpu_variables(has_gpus=bool(self._request.gpus))}

    def interact(self, watch: Callable[[], None]) -> int:
        step = [f"--jobid={self._id}", *self._cluster.options.cluster, *(["--pty"] if process.has_terminal() else [])]
        command = ["sh", "-c", 'cd "$0" && exec sh "$@"', str(self._folder), *self._script(), "shell", *step]
        return process.interact(command, _environment() | self._for_hooks(), watch)

    def _make_folder(self) -> Path:
        """Only this user can open it."""
        self._cluster.images_folder.mkdir(0o700, exist_ok=True)
        self._folder = folder = Path(tempfile.mkdtemp(prefix=f"{self._name}-", dir=self._cluster.folder))
        for node in range(self._request.task.spec.nodes):
            (folder / "nodes" / str(node)).mkdir(parents=True)
        for number, image in enumerate(self._images):
            slurm_images.describe(image, number, self._cluster.settings.runtime, folder, self._cluster.images_folder)
        return folder

    def status(self) -> JobStatus:
        assert self._folder
        try:
            row = "".join(self._cluster.squeue("--states=all", f"--jobs={self._id}", "--format=%T %r"))
        except CannotRun:  # Slurm forgets a job some minutes after its end
            row = ""
        state, _, reason = row.partition(" ")
        if state in _WAITING:
            return JobStatus(reason=f"{state.lower()} in Slurm: {reason}")
        if state == "RUNNING":
            hosts = self._folder / "hosts"
            return JobStatus(leader=hosts.read_text().split()[0] if hosts in self._folder.iterdir() else "")
        if state == "OUT_OF_MEMORY":
            return JobStatus(killed_node=0)
        if (self._folder / "pull-failed").exists():
            raise PullFailed(self._images[int((self._folder / "pull-failed").read_text())], self._last_words())
        raise ClusterFault(f"the job {self._id} is {state or 'gone'}: {self._last_words()}")

    def _last_words(self) -> str:
        assert self._folder
        try:
            lines = (self._folder / "log").read_text(errors="replace").splitlines()
        except OSError:
            return (
                f"it left no log; if it ran, its nodes do not share {self._cluster.folder}, so choose another `folder`"
            )
        return redact(printable(" ".join(lines[-4:]))) or "it said nothing"

    def shell(self, node: int) -> list[str]:
        return ["sh", "-c", 'cd "$0" && exec "$@"', f"{self._folder}/nodes/{node}"]

    def prepare_round(self, number: int, node: int) -> None:
        """The batch script knows each round's image."""

    def cancel(self) -> None:
        try:
            if self._id:
                _slurm("scancel", "--quiet", *self._cluster.options.cluster, self._id)
        finally:
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
