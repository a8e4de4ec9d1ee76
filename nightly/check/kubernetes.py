"""Runs a check as a Kubernetes Job: makes it from the user's template, submits it, and reads where it stands.

A pod has a container for each round. All but the last are init containers: those run in turn, and so get the same GPUs.
Beside them runs the container `nightly-files`, through which the files travel. No command, variable or secret of the
check is in the Job.
"""

import copy
import uuid
from pathlib import Path
from typing import Any

import yaml

from nightly.check.cluster import LEASE, JobRequest, JobStatus, dry_run
from nightly.check.model import ClusterFault, PullFailed
from nightly.config import model, yamlfile
from nightly.engine.gpus import gpu_variables
from nightly.engine.pods import Kubectl
from nightly.support import process
from nightly.support.errors import CannotRun, UsageError

_TOOLS_IMAGE = "busybox:1.37"
_LACKS_TOOLS = 127
_INDEX = "batch.kubernetes.io/job-completion-index"
_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_PULL_MEND = "if the registry is private, give the lane's template `imagePullSecrets`"
# Creating a Job is tried for real, as a dry run.
_PERMISSIONS = ("list jobs", "delete jobs", "list pods", "get pods", "create pods --subresource=exec", "list events")
Object = dict[str, Any]

FILES, ROUND = "nightly-files", "round-"
TASK_LABEL, JOB_LABEL = "nightly-task", "nightly-job"
_ARCH = "kubernetes.io/arch"
_NOT_FOR_A_ROUND = ("args", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe")
_FOLDER = [{"name": "nightly", "mountPath": "/nightly"}, {"name": "nightly-private", "mountPath": "/nightly/run"}]
_SCRIPT = Path(__file__).with_name("pod.sh")


class Kubernetes:
    """A `check.cluster.Cluster`."""

    def __init__(self, settings: model.Kubernetes) -> None:
        self.template = read_template(Path(settings.template)) if settings.template else {}
        namespace = self.template.get("metadata", {}).pop("namespace", None)
        self.kubectl = Kubectl(settings.context, settings.namespace or namespace)
        self.lacking_tools: set[str] = set()  # images

    def require(self, request: JobRequest) -> None:
        job = manifest(self.template, request, "nightly-dry-run", None)
        dry_run(
            lambda: self.kubectl("create", "--dry-run=server", "--filename=-", given=job),
            lambda: self.kubectl.get("jobs", f"--selector={JOB_LABEL}=none"),
        )
        asking = [*self.kubectl.command, "auth", "can-i"]
        if lacking := [one for one in _PERMISSIONS if process.run([*asking, *one.split()]).out.startswith(b"no")]:
            raise CannotRun(f"this login may not {', '.join(lacking)}; give it the Role in kubernetes/role.yml")

    def job(self, request: JobRequest) -> "KubernetesJob":
        return KubernetesJob(self, request)


class KubernetesJob:
    """A `check.cluster.ClusterJob`."""

    private_mode = 0o444  # the image's user may be anyone, and only the pod has the volume

    def __init__(self, cluster: Kubernetes, request: JobRequest) -> None:
        self._cluster, self._kubectl, self._request = cluster, cluster.kubectl, request
        self._name = ""
        self._pods: dict[int, str] = {}  # by node

    def submit(self) -> str:
        task = self._request.task
        for job in self._kubectl.get("jobs", f"--selector={TASK_LABEL}={task.name}"):
            if not (job["metadata"].get("deletionTimestamp") or _failure(job)):
                self._name = job["metadata"]["name"]
                return f"taking up the Job {self._name}"
        self._name = f"nightly-{task.name}-{uuid.uuid4().hex[:5]}"
        tools = _TOOLS_IMAGE if task.images[-1] in self._cluster.lacking_tools else None
        self._kubectl(
            "create", "--filename=-", given=manifest(self._cluster.template, self._request, self._name, tools)
        )
        return f"made the Job {self._name}"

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
        if events:
            # The words before these name another pod with each try.
            return JobStatus(reason=events[-1]["message"].rpartition("is forbidden: ")[2], is_refused=True)
        return JobStatus(reason="waiting for its pods")

    def shell(self, node: int) -> list[str]:
        return [*self._kubectl.command, "exec", "--stdin", f"--container={FILES}", self._pods[node], "--"]

    def cancel(self) -> None:
        if self._name:
            self._kubectl("delete", "job", self._name, "--ignore-not-found", "--wait=false")


def _ran_out_of_memory(pod: Object) -> bool:
    return any(ending.get("reason") == "OOMKilled" for ending in _endings(pod))


def _last_words(pod: Object) -> str:
    said = (part.get("message") for part in (pod["status"], *_endings(pod)))
    return next(filter(None, said), "its container ended")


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


def _endings(pod: Object) -> list[Object]:
    """How each round's container has ended, which is empty until it has."""
    return [_state(status, "terminated") for name, status in _containers(pod).items() if name.startswith(ROUND)]


def _state(container: Object, state: str) -> Object:
    return dict(container.get("state", {}).get(state, {}))


def read_template(path: Path) -> Object:
    """Reads a Job, less its empty keys. The cluster judges the rest."""
    try:
        documents = [one for one in yaml.safe_load_all(yamlfile.read_text(path)) if one]
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if len(documents) != 1 or not isinstance(documents[0], dict) or documents[0].get("kind", "Job") != "Job":
        raise UsageError(f"{path} must hold one Kubernetes Job, with `kind: Job`, and nothing else")
    return dict(_without_nulls(documents[0]))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    return [_without_nulls(child) for child in value] if isinstance(value, list) else value


def manifest(template: Object, request: JobRequest, name: str, tools_image: str | None) -> Object:
    """The Job of that name. Its files travel through `tools_image`, or else through the image under check."""
    job = {**copy.deepcopy(template), "apiVersion": "batch/v1", "kind": "Job"}
    try:
        _fill_job(job, request, name)
        pod = _part(job, "spec", "template", "spec")
        _place(pod, request, name)
        _add_containers(pod, request, tools_image)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"the lane's template is not laid out as a Job is ({error}); see `kubectl explain job`"
        ) from None
    return job


def _part(whole: Object, *keys: str) -> Object:
    """The mapping at these keys, which is made if need be."""
    for key in keys:
        whole = whole.setdefault(key, {})
    return whole


def _fill_job(job: Object, request: JobRequest, name: str) -> None:
    nodes, spec = request.task.spec.nodes, _part(job, "spec")
    labels = {TASK_LABEL: request.task.name, JOB_LABEL: name}
    _part(job, "metadata").update(name=name)
    _part(job, "metadata", "labels").update(labels)
    _part(spec, "template", "metadata", "labels").update(labels)
    spec.update(completionMode="Indexed", completions=nodes, parallelism=nodes, backoffLimit=0)
    # These two clear a Job that no run comes back for, even if it never gets a node.
    spec.setdefault("activeDeadlineSeconds", round(request.queue_timeout) + request.longest_run)
    spec.setdefault("ttlSecondsAfterFinished", LEASE)


def _place(pod: Object, request: JobRequest, name: str) -> None:
    platform = request.task.platform
    arch = _part(pod, "nodeSelector").setdefault(_ARCH, platform.split("/")[1])
    if arch != platform.split("/")[1]:
        raise CannotRun(f"the lane's template chooses {arch} nodes, which do not run {platform}")
    if request.task.spec.nodes > 1:
        apart = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}, "topologyKey": "kubernetes.io/hostname"}
        _part(pod, "affinity").setdefault(
            "podAntiAffinity", {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        )
    pod["restartPolicy"] = "Never"
    pod.setdefault("automountServiceAccountToken", False)  # as on Docker, a check gets only its own secrets
    pod["volumes"] = [
        *pod.get("volumes", ()),
        {"name": "nightly", "emptyDir": {}},
        {"name": "nightly-private", "emptyDir": {"medium": "Memory"}},
        {"name": "nightly-shm", "emptyDir": {"medium": "Memory"}},
    ]


def _add_containers(pod: Object, request: JobRequest, tools_image: str | None) -> None:
    first, *others = pod.get("containers") or [{}]
    own = {container["name"]: container for container in pod.get("initContainers", ())}
    files = {
        "image": tools_image or request.task.images[-1],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}},
        "securityContext": first.get("securityContext", {}),
        **own.pop(FILES, {}),
        "name": FILES,
        "restartPolicy": "Always",  # which makes it run beside the containers that follow
        "command": _command("files", LEASE),
        "workingDir": "/nightly",
        "env": _env(gpu_variables(has_gpus=False)),
        "volumeMounts": _FOLDER,
    }
    check = _check_container(first, request)
    rounds = []
    for number, image in enumerate(request.task.images):
        rounds.append({**check, "name": f"{ROUND}{number}", "image": image, "command": _command("round", number)})
    pod["initContainers"] = [*own.values(), files, *rounds[:-1]]
    pod["containers"] = [rounds[-1], *others]


def _env(variables: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def _command(*arguments: object) -> list[str]:
    return ["sh", "-c", _SCRIPT.read_text(), "sh", *map(str, arguments)]


def _check_container(written: Object, request: JobRequest) -> Object:
    """The template's first container, with the check's GPUs and folders."""
    container = {key: value for key, value in written.items() if key not in _NOT_FOR_A_ROUND}
    limits = _part(container, "resources", "limits")
    gpu = next((resource for resource in limits if resource.endswith("/gpu")), "nvidia.com/gpu")
    limits.pop(gpu, None)
    _part(container, "resources", "requests").pop(gpu, None)
    if request.gpus:
        limits[gpu] = request.gpus
    container["env"] = [*_env(gpu_variables(has_gpus=bool(request.gpus))), *container.get("env", ())]

    mounts = [*container.get("volumeMounts", ()), *_FOLDER]
    if not any(mount["mountPath"] == "/dev/shm" for mount in mounts):
        mounts.append({"name": "nightly-shm", "mountPath": "/dev/shm"})
    for folder in request.task.folders:
        mounts.append({"name": "nightly", "mountPath": folder, "subPath": folder.strip("/")})
    if request.task.secrets:
        mounts.append({"name": "nightly-private", "mountPath": "/run/secrets", "subPath": "secrets"})
    return {**container, "volumeMounts": mounts}
