"""What a builder's pod or container is limited to. A step cannot see that from inside its own cgroup."""

import math
import re
from typing import Any, NamedTuple

from pydantic import ByteSize, TypeAdapter

_BYTES = TypeAdapter(ByteSize)
_DOCKERS_CPU_PERIOD = 100_000


class Limits(NamedTuple):
    """0 stands for no limit, or an unknown one."""

    cores: int = 0
    memory: int = 0  # in bytes


UNLIMITED = Limits()


def of_pod(pod: dict[str, Any]) -> Limits:
    """Reads the first container of a pod, as Kubernetes describes it."""
    limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
    return Limits(_quantity(limits.get("cpu", "0")), _quantity(limits.get("memory", "0")))


def _quantity(text: str) -> int:
    """Such as 1500m, 3Gi or 2e9, rounded up."""
    if text[-1].isdigit() or text.endswith("m"):
        return math.ceil(float(text.replace("m", "e-3")))
    return _BYTES.validate_python(f"{text}B")


def of_container(driver_options: str) -> Limits:
    """Reads the options of buildx's docker-container driver, as `docker buildx inspect` prints them."""
    options = dict(re.findall(r'([\w.-]+)="([^"]*)"', driver_options))
    cores = max(int(options.get("cpu-quota", 0)), 0) / (int(options.get("cpu-period", 0)) or _DOCKERS_CPU_PERIOD)
    # Docker's 3g and 3GB are both 3 GiB.
    memory = re.sub(r"([kmgtp])i?b?$", r"\1ib", options.get("memory", "0").lower().replace("-1", "0"))
    return Limits(math.ceil(cores), _BYTES.validate_python(memory))
