"""Finds out which GPUs a Docker engine can hand to a container, and by which names. This takes no image.

An engine hands them out through NVIDIA's container toolkit, as for `--gpus`, or through its own CDI, as for
`--device nvidia.com/gpu=0`. A **device** is a GPU's name in the way that the engine knows: `0`, or `nvidia.com/gpu=0`.
"""

import itertools
import re
import shutil
from collections.abc import Callable, Sequence

from docker.types import DeviceRequest

from nightly.support import process
from nightly.support.errors import CannotRun
from nightly.support.stop import Once

_CDI = "nvidia.com/gpu="
_WAYS = {"": "NVIDIA's container toolkit", _CDI: "Docker's CDI"}  # by what comes before a GPU's name
_MOST_GPUS = 64
# The engine reports its faults only in words. These say that it has no such device.
REFUSED = re.compile(
    r"could not select device driver|GPU vendor|CDI|(initialization|detection|device) error|Runtime Hook directly"
)


def device_request(devices: Sequence[str]) -> DeviceRequest:
    """Asks the engine for these devices."""
    if devices[0].startswith(_CDI):
        return DeviceRequest(driver="cdi", device_ids=list(devices))
    if "all" in devices:
        return DeviceRequest(capabilities=[["gpu"]], count=-1)
    return DeviceRequest(capabilities=[["gpu"]], device_ids=list(devices))


def gpu_variables(*, has_gpus: bool) -> dict[str, str]:
    """What NVIDIA's hooks are told about a container, in every lane."""
    if has_gpus:
        # Only some hooks enforce NVIDIA_REQUIRE_CUDA, and kernels often run where it is unmet. So the check decides.
        return {"NVIDIA_DISABLE_REQUIRE": "1"}
    # CUDA images ask for every GPU, and a machine whose default runtime is nvidia grants that.
    return {"NVIDIA_VISIBLE_DEVICES": "void"}


def device_variables(devices: Sequence[str]) -> dict[str, str]:
    """The same on Docker, where a container with devices from CDI must get no others from NVIDIA's runtime."""
    variables = gpu_variables(has_gpus=bool(devices))
    if devices and devices[0].startswith(_CDI):
        variables |= gpu_variables(has_gpus=False)
    return variables


def may_be_same(one: str, other: str) -> bool:
    """Whether two devices may be one GPU, as an index and a UUID may, or a GPU and a part of one."""
    return one == other or _notation(one) != _notation(other)


def _notation(device: str) -> str:
    name = device.removeprefix(_CDI)
    return name[:3] if name[:1].isalpha() else re.sub(r"\d", "", name)  # GPU, MIG, all, nothing, or the colon of `0:1`


class Gpus:
    """One engine's GPUs. Each question is put to it once."""

    def __init__(self, refusal: Callable[[str], str | None], *, is_local: bool) -> None:
        """`refusal` gives the engine's words if it cannot hand out a device. A local engine is on this machine."""
        self._ask, self._is_local = refusal, is_local
        self._refusals: Once[str | None] = Once()
        self._indexes: Once[dict[str, str]] = Once()

    def devices(self, names: Sequence[str]) -> list[str]:
        """The devices that a lane's `gpus` name. It raises CannotRun if the engine lacks one."""
        prefix = self._prefix()
        if "all" in names:
            numbered = (f"{prefix}{index}" for index in range(_MOST_GPUS))
            # An engine that knows no indexes, as on WSL, has `all` for its only device.
            return list(itertools.takewhile(self._has, numbered)) or [f"{prefix}all"]
        return list(dict.fromkeys(self._device(prefix, name) for name in names))

    def _prefix(self) -> str:
        for prefix in _WAYS:
            if self._has(f"{prefix}all"):
                return prefix
        answers = [f"through {way} ({self._refusal(f'{prefix}all')})" for prefix, way in _WAYS.items()]
        raise CannotRun(f"no GPU, neither {' nor '.join(answers)}")

    def _device(self, prefix: str, name: str) -> str:
        """A UUID goes by its index where that is known, so that all lanes call a GPU the same."""
        index = None if name.isdigit() else self._indexes((), self._indexes_by_uuid).get(name)
        if index and self._has(prefix + index):
            return prefix + index
        if refusal := self._refusal(prefix + name):
            raise CannotRun(f"no GPU {name} ({refusal}); correct the lane's `gpus`")
        return prefix + name

    def _indexes_by_uuid(self) -> dict[str, str]:
        if not (self._is_local and shutil.which("nvidia-smi")):
            return {}
        _, listing = process.capture(["nvidia-smi", "-L"])
        return {uuid: index for index, uuid in re.findall(r"(?m)^GPU (\d+): .*\(UUID: (\S+)\)", listing)}

    def _has(self, device: str) -> bool:
        return not self._refusal(device)

    def _refusal(self, device: str) -> str | None:
        return self._refusals(device, lambda: self._ask(device))
