"""Submits a check's Job to Kubernetes, and reads from the Job and its pods where it stands."""

import uuid
from pathlib import Path

from nightly.check.cluster import Request, Status
from nightly.check.manifest import FILES, JOB_LABEL, ROUND, TASK_LABEL, Object, manifest, read_template
from nightly.check.model import ClusterFault, PullFailed
from nightly.config import model
from nightly.engine.kubectl import Kubectl
from nightly.support import process, retry
from nightly.support.errors import CannotRun, TransientError

_TOOLS_IMAGE = "busybox:1.37"
_LACKS_TOOLS = 127
_INDEX = "batch.kubernetes.io/job-completion-index"
_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_PULL_MEND = "if the registry is private, give the lane's template `imagePullSecrets`"
# Creating a Job is tried for real, as a dry run.
_PERMISSIONS = ("list jobs", "delete jobs", "list pods", "get pods", "create pods --subresource=exec", "list events")


class Kubernetes:
    """A `check.cluster.Cluster`."""

    def __init__(self, settings: model.Kubernetes) -> None:
        self.template = read_template(Path(settings.template)) if settings.template else {}
        namespace = self.template.get("metadata", {}).pop("namespace", None)
        self.kubectl = Kubectl(settings.context, settings.namespace or namespace)
        self.lacking_tools: set[str] = set()  # images

    def require(self, request: Request) -> None:
        job = manifest(self.template, request, "nightly-dry-run", None)
        try:
            self.kubectl("create", "--dry-run=server", "--filename=-", given=job)
        except TransientError:  # a full quota may have room later, but a cluster that is out of reach should be known
            try:
                retry.retrying(lambda: self.kubectl.get("jobs", f"--selector={JOB_LABEL}=none"))
            except TransientError as error:
                raise CannotRun(str(error)) from None
        asking = [*self.kubectl.command, "auth", "can-i"]
        if lacking := [one for one in _PERMISSIONS if process.run([*asking, *one.split()]).out.startswith(b"no")]:
            raise CannotRun(f"this login may not {', '.join(lacking)}; give it the Role in kubernetes/role.yml")

    def job(self, request: Request) -> "KubernetesJob":
        return KubernetesJob(self, request)


class KubernetesJob:
    """A `check.cluster.ClusterJob`."""

    private_mode = 0o444  # the image's user may be anyone, and only the pod has the volume

    def __init__(self, cluster: Kubernetes, request: Request) -> None:
        self._cluster, self._kubectl, self._request = cluster, cluster.kubectl, request
        self._name = ""
        self._pods: dict[int, str] = {}  # by node

    def submit(self) -> str:
        task = self._request.task
        for job in self._kubectl.get("jobs", f"--selector={TASK_LABEL}={task.name}"):
            if not (job["metadata"].get("deletionTimestamp") or _condition(job, "Failed", "FailureTarget")):
                self._name = job["metadata"]["name"]
                return f"taking up the Job {self._name}"
        self._name = f"nightly-{task.name}-{uuid.uuid4().hex[:5]}"
        tools = _TOOLS_IMAGE if task.images[-1] in self._cluster.lacking_tools else None
        self._kubectl(
            "create", "--filename=-", given=manifest(self._cluster.template, self._request, self._name, tools)
        )
        return f"made the Job {self._name}"

    def status(self) -> Status:
        objects = self._kubectl.get("jobs,pods", f"--selector={JOB_LABEL}={self._name}")
        job = next((one for one in objects if one["kind"] == "Job"), None)
        if not job or job["metadata"].get("deletionTimestamp"):
            raise ClusterFault(f"the Job {self._name} was deleted")
        pods = {int(one["metadata"]["annotations"][_INDEX]): one for one in objects if one["kind"] == "Pod"}
        for node, pod in pods.items():
            self._pods.setdefault(node, pod["metadata"]["name"])
            if any(_state(one, "terminated").get("reason") == "OOMKilled" for one in _rounds(pod)):
                return Status(killed_node=node)
        self._raise_if_lost(job, pods)

        if len(pods) < self._request.task.spec.nodes:
            return self._why_no_pods(job)
        for pod in pods.values():
            scheduled = next((one for one in _conditions(pod) if one["type"] == "PodScheduled"), {})
            if scheduled.get("status") != "True":
                return Status(reason=scheduled.get("message") or "waiting for the scheduler")
            if not (_state(_files_container(pod), "running") and pod["status"].get("podIP")):
                return Status(reason=f"pulling the image, and starting on {pod['spec']['nodeName']}")
        return Status(leader=pods[0]["status"]["podIP"])

    def _raise_if_lost(self, job: Object, pods: dict[int, Object]) -> None:
        # The pod that was disturbed comes first: the others fail because of it.
        for node, name in self._pods.items():
            pod = pods.get(node)
            if disruption := pod and _condition(pod, "DisruptionTarget"):
                raise ClusterFault(f"the pod {name} was ended: {disruption.get('message') or disruption['reason']}")
        for pod in pods.values():
            self._raise_if_it_cannot_start(pod)
        for node, name in self._pods.items():
            pod = pods.get(node)
            if not pod or pod["metadata"]["name"] != name or pod["metadata"].get("deletionTimestamp"):
                raise ClusterFault(f"the pod {name} was deleted")
            if pod["status"].get("phase") == "Failed":
                said = [
                    pod["status"].get("message"),
                    *(_state(one, "terminated").get("message") for one in _rounds(pod)),
                ]
                raise ClusterFault(f"the pod {name} failed: {next(filter(None, said), 'its container ended')}")
        if failure := _condition(job, "Failed", "FailureTarget"):
            raise ClusterFault(f"the Job {self._name} failed: {failure.get('message')}")

    def _raise_if_it_cannot_start(self, pod: Object) -> None:
        images = {one["name"]: one["image"] for one in (*pod["spec"]["initContainers"], *pod["spec"]["containers"])}
        for container in _containers(pod):
            waiting = _state(container, "waiting")
            if waiting.get("reason") in _PULL_FAULTS:
                raise PullFailed(images[container["name"]], waiting.get("message", ""), _PULL_MEND)
            if waiting.get("reason") == "CreateContainerConfigError":
                raise CannotRun(f"the pod cannot start: {waiting.get('message')}")
        files = _files_container(pod)
        ended = _state(files, "terminated") or files.get("lastState", {}).get("terminated", {})
        if ended.get("exitCode") == _LACKS_TOOLS:
            self._cluster.lacking_tools.add(self._request.task.images[-1])
            raise ClusterFault(f"{images[FILES]} lacks tar or coreutils, which the container {FILES} needs")
        if ended.get("reason") == "StartError":
            raise CannotRun(f"the pod cannot start: {ended.get('message')}")

    def _why_no_pods(self, job: Object) -> Status:
        if job["spec"].get("suspend"):
            return Status(reason="the Job is suspended until its queue admits it")
        events = self._kubectl.get("events", f"--field-selector=involvedObject.name={self._name},reason=FailedCreate")
        if events:
            # The words before these name another pod with each try.
            return Status(reason=events[-1]["message"].rpartition("is forbidden: ")[2], is_refused=True)
        return Status(reason="waiting for its pods")

    def shell(self, node: int) -> list[str]:
        return [*self._kubectl.command, "exec", "--stdin", f"--container={FILES}", self._pods[node], "--"]

    def cancel(self) -> None:
        if self._name:
            self._kubectl("delete", "job", self._name, "--ignore-not-found", "--wait=false")


def _conditions(one: Object) -> list[Object]:
    return one.get("status", {}).get("conditions") or []


def _condition(one: Object, *kinds: str) -> Object | None:
    return next((found for found in _conditions(one) if found["type"] in kinds and found["status"] == "True"), None)


def _containers(pod: Object) -> list[Object]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _rounds(pod: Object) -> list[Object]:
    return [container for container in _containers(pod) if container["name"].startswith(ROUND)]


def _files_container(pod: Object) -> Object:
    return next((container for container in _containers(pod) if container["name"] == FILES), {})


def _state(container: Object, state: str) -> Object:
    return dict(container.get("state", {}).get(state, {}))
