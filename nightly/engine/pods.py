"""The pods of a builder on buildx's `kubernetes` driver.

That driver sends all builds of one context to one pod, and can hang when the pod goes. So it only starts the pods, and
each is then used as a builder of its own.
"""

import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

from nightly.engine.kubectl import Kubectl
from nightly.support import stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.text import duration

_WAIT_FOR_ALL, _WAIT_FOR_ONE = 60, 600  # seconds; a cluster may have to start a node first


@dataclass(frozen=True)
class Pod:
    """One pod that runs BuildKit."""

    kubectl: Kubectl
    name: str

    @property
    def address(self) -> str:
        """As buildx's `remote` driver takes it."""
        return (
            f"kube-pod://{self.name}?{urlencode({'namespace': self.kubectl.namespace or '', 'container': 'buildkitd'})}"
        )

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
            ready = [pod["metadata"]["name"] for pod in pods if _is_running(pod) and _has(pod, "Ready")]
            waited = time.monotonic() - start
            if len(ready) >= self.replicas or (ready and waited > _WAIT_FOR_ALL):
                return [Pod(self.kubectl, name) for name in sorted(ready)]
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
