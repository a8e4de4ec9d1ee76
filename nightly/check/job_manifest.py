"""Makes a check's Kubernetes Job from the user's template. No command, variable or secret of the check is in it.

A pod runs the check in the container `nightly-check`. For another round, that container is given another image, and so
keeps its GPUs. Beside it runs `nightly-files`, through which the files travel.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nightly.check.cluster import LEASE, JobRequest
from nightly.config import yamlfile
from nightly.engine.gpus import gpu_variables
from nightly.support.errors import CannotRun, UsageError

Object = dict[str, Any]

FILES, CHECK = "nightly-files", "nightly-check"
TASK_LABEL, JOB_LABEL = "nightly-task", "nightly-job"
_ARCH = "kubernetes.io/arch"
_GPU = re.compile(r".+/(gpu|gpu\.shared|mig-.+)")
_HELPER_SIZE = {"cpu": "200m", "memory": "256Mi"}
_NOT_FOR_A_CHECK = ("args", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe")
_FOLDER = [{"name": "nightly", "mountPath": "/nightly"}, {"name": "nightly-private", "mountPath": "/nightly/run"}]
_SCRIPT = Path(__file__).with_name("pod.sh")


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


def manifest(
    template: Object, request: JobRequest, name: str, tools_image: str | None, minimums: Mapping[str, str]
) -> Object:
    """The Job of that name. Its files travel through `tools_image`, or else through the image under check.

    `minimums` are what the namespace asks of a container, where that is more than our helpers need.
    """
    job = {**copy.deepcopy(template), "apiVersion": "batch/v1", "kind": "Job"}
    try:
        _fill_job(job, request, name)
        pod = _part(job, "spec", "template", "spec")
        _place(pod, request, name)
        _add_containers(pod, request, tools_image, minimums)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"the lane's template is not laid out as a Job is ({error}); see `kubectl explain job`"
        ) from None
    return job


def never_scheduled(job: Object) -> Object:
    """The same Job, whose pods are made and then get no node."""
    pod = job["spec"]["template"]["spec"]
    pod.pop("nodeName", None)
    pod["schedulingGates"] = [{"name": "nightly-probe"}]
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


def _add_containers(pod: Object, request: JobRequest, tools_image: str | None, minimums: Mapping[str, str]) -> None:
    images = request.task.images
    distinct = list(dict.fromkeys(images))
    first, *others = pod.get("containers") or [{}]
    own = {container["name"]: container for container in pod.get("initContainers", ())}
    size = {**_HELPER_SIZE, **minimums}
    helper = {
        "resources": {"requests": size, "limits": size},  # equal, so that a Guaranteed pod stays one
        "securityContext": first.get("securityContext", {}),
        "env": _env(gpu_variables(has_gpus=False)),
    }
    files = {
        "image": tools_image or images[-1],
        **helper,
        **own.pop(FILES, {}),
        "name": FILES,
        "restartPolicy": "Always",  # which makes it run beside the containers that follow
        "command": _command("files", LEASE),
        "workingDir": "/nightly",
        "env": helper["env"],
        "volumeMounts": _FOLDER,
    }
    pod["initContainers"] = [*own.values(), files]
    for number, image in enumerate(distinct[1:]):  # so that the node has it before any round
        pod["initContainers"].append(
            {**helper, "name": f"nightly-pull-{number}", "image": image, "command": _command()}
        )
    rounds = _command("rounds", *map(distinct.index, images))
    check = {**_check_container(first, request), "name": CHECK, "image": images[0], "command": rounds}
    pod["containers"] = [check, *others]


def _env(variables: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def _command(*arguments: object) -> list[str]:
    return ["sh", "-c", _SCRIPT.read_text(), "sh", *map(str, arguments)]


def _check_container(written: Object, request: JobRequest) -> Object:
    """The template's first container, with the check's GPUs and folders."""
    container = {key: value for key, value in written.items() if key not in _NOT_FOR_A_CHECK}
    limits, requests = _part(container, "resources", "limits"), _part(container, "resources", "requests")
    gpu, *more = sorted(filter(_GPU.fullmatch, {*limits, *requests})) or ["nvidia.com/gpu"]
    if more:
        raise UsageError(f"the lane's template names both {gpu} and {more[0]}; keep the kind that a check should get")
    limits.pop(gpu, None)
    requests.pop(gpu, None)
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
