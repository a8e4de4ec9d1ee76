"""Runs a check as a Kubernetes Job: submits it, and reads where it stands."""

import re
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nightly.check.cluster import JobRequest, JobStatus, dry_run
from nightly.check.job_manifest import (
    CHECK,
    FILES,
    JOB_LABEL,
    TASK_LABEL,
    Object,
    manifest,
    never_scheduled,
    read_template,
)
from nightly.check.model import ClusterFault, PullFailed
from nightly.config import model
from nightly.engine.pods import Kubectl
from nightly.support import process, stop
from nightly.support.errors import CannotRun, NightlyError, logger, only_warning
from nightly.support.retry import retrying

_TOOLS_IMAGE = "busybox:1.37"
_LACKS_TOOLS = 127
_INDEX = "batch.kubernetes.io/job-completion-index"
_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_PULL_MEND = "if the registry is private, give the lane's template `imagePullSecrets`"
# Creating a Job is tried for real.
_PERMISSIONS = ("list jobs", "delete jobs", "list pods", "get pods", "create pods --subresource=exec", "list events")
_PROBE_SECONDS = 20
# Only words tell why a Job gets no pod. These do not pass by waiting, as a spent quota does.
_LASTING = re.compile(r"violates PodSecurity|usage per|ratio per|must specify|denied|is invalid|not found")
_MINIMUM = re.compile(r"minimum (cpu|memory) usage per Container is (\w+)")


class _HelperTooSmall(ClusterFault):
    """A LimitRange has refused a pod. The next Job's helper containers will fit."""


class Kubernetes:
    """A `check.cluster.Cluster`."""

    def __init__(self, settings: model.Kubernetes) -> None:
        self.template = read_template(Path(settings.template)) if settings.template else {}
        namespace = self.template.get("metadata", {}).pop("namespace", None)
        self.kubectl = Kubectl(settings.context, settings.namespace or namespace)
        self.lacking_tools: set[str] = set()  # images
        self.minimums: dict[str, str] = {}  # of a container's CPU and memory, as far as a refusal has named them

    def require(self, request: JobRequest) -> None:
        needed = [*_PERMISSIONS, *(["patch pods"] if isinstance(request.task.spec, model.Benchmark) else [])]
        asking = [*self.kubectl.command, "auth", "can-i"]
        if lacking := [one for one in needed if process.run([*asking, *one.split()]).out.startswith(b"no")]:
            raise CannotRun(f"this login may not {', '.join(lacking)}; give it the Role in kubernetes/role.yml")
        dry_run(lambda: self._probe(request), lambda: self.kubectl.get("jobs", f"--selector={JOB_LABEL}=none"))

    def _probe(self, request: JobRequest) -> None:
        """A dry run would pass where only the Job's pods are refused. So this Job is real, though it never runs."""
        job = self.job(replace(request, task=replace(request.task, name="probe")))
        try:
            job.try_making_pods()
        except _HelperTooSmall:
            self._probe(request)
        finally:
            with stop.shielded(), only_warning("delete a probe's Job"):
                job.cancel()

    def job(self, request: JobRequest) -> "KubernetesJob":
        return KubernetesJob(self, request)


class KubernetesJob:
    """A `check.cluster.ClusterJob`."""

    private_mode = 0o444  # the image's user may be anyone, and only the pod has the volume

    def __init__(self, cluster: Kubernetes, request: JobRequest) -> None:
        self._cluster, self._kubectl, self._request = cluster, cluster.kubectl, request
        self._name = ""
        self._pods: dict[int, str] = {}  # by node
        self._minimums: dict[str, str] = {}  # that this Job was made with

    def submit(self) -> str:
        task = self._request.task
        for job in self._kubectl.get("jobs", f"--selector={TASK_LABEL}={task.name}"):
            if not (job["metadata"].get("deletionTimestamp") or _failure(job)):
                self._name = job["metadata"]["name"]
                return f"taking up the Job {self._name}"
        self._kubectl("create", "--filename=-", given=self._new_manifest())
        return f"made the Job {self._name}"

    def _new_manifest(self) -> Object:
        cluster, task = self._cluster, self._request.task
        self._name = f"nightly-{task.name}-{uuid.uuid4().hex[:5]}"
        tools = _TOOLS_IMAGE if task.images[-1] in cluster.lacking_tools else None
        self._minimums = dict(cluster.minimums)
        return manifest(cluster.template, self._request, self._name, tools, self._minimums)

    def try_making_pods(self) -> None:
        """Raises CannotRun if the cluster will never make this Job's pods."""
        created = self._kubectl.run("create", "--filename=-", given=never_scheduled(self._new_manifest()))
        started = time.monotonic()
        while time.monotonic() - started < _PROBE_SECONDS:
            job, pods = self._job_and_pods()
            if pods:
                return
            if job["spec"].get("suspend") or self._why_no_pods(job).is_refused:
                break
            stop.sleep(0.3)
        if created.err:  # with no pod to tell, the cluster's warnings are all that is known
            logger.warning(f"Kubernetes may refuse the pods of the lane {self._request.task.spec.lane}: {created.err}")

    def status(self) -> JobStatus:
        job, pods = self._job_and_pods()
        for node, pod in pods.items():
            self._pods.setdefault(node, pod["metadata"]["name"])
            if _ran_out_of_memory(pod):
                return JobStatus(killed_node=node)
        self._raise_if_lost(job, pods)
        if len(pods) < self._request.task.spec.nodes:
            return self._why_no_pods(job)
        for pod in pods.values():
            if reason := _why_not_running(pod):
                return JobStatus(reason=reason)
        return JobStatus(leader=pods[0]["status"]["podIP"])

    def _job_and_pods(self) -> tuple[Object, dict[int, Object]]:
        """The pods are given by node."""
        job, pods = None, {}
        for one in self._kubectl.get("jobs,pods", f"--selector={JOB_LABEL}={self._name}"):
            if one["kind"] == "Job":
                job = one
            else:
                pods[int(one["metadata"]["annotations"][_INDEX])] = one
        if not job or job["metadata"].get("deletionTimestamp"):
            raise ClusterFault(f"the Job {self._name} was deleted")
        return job, pods

    def _raise_if_lost(self, job: Object, pods: dict[int, Object]) -> None:
        # The pod that was disturbed comes first: the others fail because of it.
        for pod in pods.values():
            if disruption := _condition(pod, "DisruptionTarget"):
                why = disruption.get("message") or disruption["reason"]
                raise ClusterFault(f"the pod {pod['metadata']['name']} was ended: {why}")
        for pod in pods.values():
            self._raise_if_it_cannot_start(pod)
        for node, name in self._pods.items():
            pod = pods.get(node, {})
            if not pod or pod["metadata"]["name"] != name or pod["metadata"].get("deletionTimestamp"):
                raise ClusterFault(f"the pod {name} was deleted")
            if pod["status"].get("phase") == "Failed":
                raise ClusterFault(f"the pod {name} failed: {_last_words(pod)}")
        if failure := _failure(job):
            raise ClusterFault(f"the Job {self._name} failed: {failure.get('message')}")

    def _raise_if_it_cannot_start(self, pod: Object) -> None:
        images = {one["name"]: one["image"] for one in (*pod["spec"]["initContainers"], *pod["spec"]["containers"])}
        for name, container in _containers(pod).items():
            waiting = _state(container, "waiting")
            if waiting.get("reason") in _PULL_FAULTS:
                raise PullFailed(images[name], waiting.get("message", ""), _PULL_MEND)
            if waiting.get("reason") == "CreateContainerConfigError":
                raise CannotRun(f"the pod cannot start: {waiting.get('message')}")
        files = _containers(pod).get(FILES, {})
        ended = _state(files, "terminated") or files.get("lastState", {}).get("terminated", {})
        if ended.get("exitCode") == _LACKS_TOOLS:
            self._cluster.lacking_tools.add(self._request.task.images[-1])
            raise ClusterFault(f"{images[FILES]} lacks tar or coreutils, which the container {FILES} needs")
        if ended.get("reason") == "StartError":
            raise CannotRun(f"the pod cannot start: {ended.get('message')}")

    def _why_no_pods(self, job: Object) -> JobStatus:
        if job["spec"].get("suspend"):
            return JobStatus(reason="the Job is suspended until its queue admits it")
        events = self._kubectl.get("events", f"--field-selector=involvedObject.name={self._name},reason=FailedCreate")
        if not events:
            return JobStatus(reason="waiting for its pods")
        reason = events[-1]["message"].rpartition("is forbidden: ")[2]  # the words before name another pod each time
        self._cluster.minimums = dict(_MINIMUM.findall(reason)) | self._cluster.minimums
        if self._cluster.minimums != self._minimums:
            raise _HelperTooSmall(reason)
        if _LASTING.search(reason):
            raise CannotRun(f"Kubernetes refuses its pod: {reason}; mend the lane's template")
        return JobStatus(reason=reason, is_refused=True)

    def prepare_round(self, number: int, node: int) -> None:
        """The kubelet starts a container again when its image changes, with the devices that it had."""
        try:
            image = self._request.task.images[number]
            retrying(lambda: self._kubectl("set", "image", f"pod/{self._pods[node]}", f"{CHECK}={image}"))
        except NightlyError as error:
            raise ClusterFault(str(error)) from None

    def shell(self, node: int) -> list[str]:
        return [*self._kubectl.command, "exec", "--stdin", f"--container={FILES}", self._pods[node], "--"]

    def interact(self, watch: Callable[[], None]) -> int:
        options = ["--stdin", f"--tty={process.has_terminal()}", f"--container={CHECK}"]
        inside = ["sh", "/nightly/run/shell.sh", "/nightly"]
        return process.interact([*self._kubectl.command, "exec", *options, self._pods[0], "--", *inside], watch=watch)

    def cancel(self) -> None:
        if self._name:
            self._kubectl("delete", "job", self._name, "--ignore-not-found", "--wait=false")


def _ran_out_of_memory(pod: Object) -> bool:
    return _ending(pod).get("reason") == "OOMKilled"


def _last_words(pod: Object) -> str:
    return str(pod["status"].get("message") or _ending(pod).get("message") or "its container ended")


def _why_not_running(pod: Object) -> str | None:
    scheduled = _conditions(pod).get("PodScheduled", {})
    if scheduled.get("status") != "True":
        return scheduled.get("message") or "waiting for the scheduler"
    if not (_state(_containers(pod).get(FILES, {}), "running") and pod["status"].get("podIP")):
        return f"pulling the image, and starting on {pod['spec']['nodeName']}"
    return None


def _conditions(one: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in one.get("status", {}).get("conditions") or ()}


def _condition(one: Object, kind: str) -> Object | None:
    """The condition of that kind, if it holds."""
    condition = _conditions(one).get(kind, {})
    return condition if condition.get("status") == "True" else None


def _failure(job: Object) -> Object | None:
    return _condition(job, "FailureTarget") or _condition(job, "Failed")


def _containers(pod: Object) -> dict[str, Object]:
    statuses = [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
    return {status["name"]: status for status in statuses}


def _ending(pod: Object) -> Object:
    """How the check's container has ended, which is empty until it has."""
    return _state(_containers(pod).get(CHECK, {}), "terminated")


def _state(container: Object, state: str) -> Object:
    return dict(container.get("state", {}).get(state, {}))
