"""Asks Kubernetes through kubectl, and so with the user's own logins, and finds the pods of a builder there.

buildx's `kubernetes` driver sends all builds of one context to one pod, and can hang when the pod goes. So it only
starts the pods, and each is then used as a builder of its own.
"""

import json
import os
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

from nightly.engine.limits import UNLIMITED, Limits, of_pod
from nightly.support import process, stop
from nightly.support.errors import CannotRun, NightlyError, TransientError
from nightly.support.text import duration

# kubectl tells the kind of an error only in words. These do not pass by themselves.
_LASTING = ("(Forbidden)", "(Invalid)", "(BadRequest)", "(NotFound)", "is invalid", "error: ", "Error in configuration")
_PASSING = ("exceeded quota", "connection refused", "timeout", "unable to handle the request")
_WAIT_FOR_ALL, _WAIT_FOR_ONE = 60, 600  # seconds; a cluster may have to start a node first


@dataclass(frozen=True)
class Kubectl:
    """One namespace of one cluster. What is not given is the kubeconfig's own."""

    context: str | None = None
    namespace: str | None = None
    kubeconfig: str | None = None  # as the variable KUBECONFIG takes it

    @property
    def command(self) -> list[str]:
        """The start of a command line."""
        chosen = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{name}={value}" for name, value in chosen.items() if value)]

    @property
    def variables(self) -> dict[str, str]:
        """What to add to the environment."""
        return {"KUBECONFIG": self.kubeconfig} if self.kubeconfig else {}

    def __call__(self, *arguments: str, given: object = None) -> bytes:
        """The output of `run`."""
        return self.run(*arguments, given=given).out

    def run(self, *arguments: str, given: object = None) -> process.Done:
        """Runs kubectl, with `given` as JSON on its input. It raises CannotRun, or TransientError if that may pass."""
        data = json.dumps(given, default=str).encode()
        done = process.run([*self.command, *arguments], stdin=data, env=os.environ | self.variables)
        if not done.code:
            return done
        lasts = any(words in done.err for words in _LASTING) and not any(words in done.err for words in _PASSING)
        raise (CannotRun if lasts else TransientError)(f"Kubernetes says: {done.complaint}")

    def get(self, kinds: str, selector: str) -> list[dict[str, Any]]:
        """The objects of these kinds that an option such as --selector=a=b chooses."""
        return list(json.loads(self("get", kinds, selector, "--output=json"))["items"])


@dataclass(frozen=True)
class Pod:
    """One pod that runs BuildKit."""

    kubectl: Kubectl
    name: str
    limits: Limits = UNLIMITED

    @property
    def address(self) -> str:
        """As buildx's `remote` driver takes it."""
        query = urlencode({"namespace": self.kubectl.namespace or "", "container": "buildkitd"})
        return f"kube-pod://{self.name}?{query}"

    def is_gone(self) -> bool:
        """Whether it was deleted or evicted, or its node is lost. A busy pod that fails its probe is still there."""
        try:
            found = self.kubectl.get("pods", f"--field-selector=metadata.name={self.name}")
        except NightlyError:
            return False
        if not (found and _is_running(found[0])):
            return True
        return _has(found[0], "ContainersReady") and not _has(found[0], "Ready")


@dataclass(frozen=True)
class Deployment:
    """The pods of one of the builder's nodes."""

    kubectl: Kubectl
    name: str
    replicas: int

    def ready_pods(self) -> list[Pod]:
        """Waits for all the pods, or longer for at least one."""
        start = time.monotonic()
        while True:
            try:
                pods = self.kubectl.get("pods", f"--selector=app={self.name}")
            except TransientError:
                if time.monotonic() - start > _WAIT_FOR_ALL:
                    raise
                pods = []
            ready = {pod["metadata"]["name"]: pod for pod in pods if _is_running(pod) and _has(pod, "Ready")}
            waited = time.monotonic() - start
            if len(ready) >= self.replicas or (ready and waited > _WAIT_FOR_ALL):
                return [Pod(self.kubectl, name, of_pod(ready[name])) for name in sorted(ready)]
            if waited > _WAIT_FOR_ONE:
                raise NightlyError(
                    f"no pod is ready after {duration(_WAIT_FOR_ONE)}; see `kubectl describe pods -l app={self.name}`"
                )
            stop.sleep(2)


def deployments(description: str) -> list[Deployment]:
    """Reads what `docker buildx inspect` prints, which has a paragraph for each pod."""
    found = []
    for paragraph in description.split("\n\n"):
        if endpoint := re.search(r"^Endpoint: +(kubernetes:\S+)", paragraph, re.MULTILINE):
            query = {key: values[0] for key, values in parse_qs(urlsplit(endpoint[1]).query).items()}
            options = dict(re.findall(r'\b(namespace|replicas)="([^"]*)"', paragraph))
            node = re.findall(r"^Name: +(\S+)", paragraph, re.MULTILINE)[-1]
            kubectl = Kubectl(namespace=options.get("namespace"), kubeconfig=query.get("kubeconfig"))
            found.append(Deployment(kubectl, node.replace("_", "-"), int(options.get("replicas", 1))))
    return list(dict.fromkeys(found))


def _is_running(pod: dict[str, Any]) -> bool:
    return pod["status"].get("phase") == "Running" and not pod["metadata"].get("deletionTimestamp")


def _has(pod: dict[str, Any], condition: str) -> bool:
    return any(one["type"] == condition and one["status"] == "True" for one in pod["status"].get("conditions", ()))
