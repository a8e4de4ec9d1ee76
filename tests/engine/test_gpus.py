"""What NVIDIA's container toolkit answers, which no machine that runs these tests has."""

from unittest.mock import Mock

import pytest
from docker.errors import APIError

from nightly.engine.containers import Container, Containers
from nightly.engine.gpus import Gpus, device_request, device_variables, may_be_same
from nightly.support.errors import CannotRun, NightlyError

NO_PROGRAM = 'exec: "/nothing": stat /nothing: no such file or directory: unknown'
NO_CDI = 'could not select device driver "cdi" with capabilities: []'


@pytest.fixture
def engine(monkeypatch):
    """Makes an engine on another machine, whose answer to each start depends on the devices asked for."""

    def make(answer):
        api = Mock()
        api.version.return_value = {"Version": "28", "Os": "linux", "Arch": "amd64"}
        api.info.return_value, api.containers.return_value = {"Name": "elsewhere"}, []
        api.create_container.return_value = {"Id": "1"}

        def start(_):
            (request,) = api.create_host_config.call_args.kwargs["device_requests"]
            raise APIError("", explanation=NO_CDI if request.driver == "cdi" else answer(request.device_ids))

        api.start = start
        monkeypatch.setattr("nightly.engine.containers.connect", lambda _: api)
        return Containers("test")

    return make


def test_the_toolkit_is_asked_for_each_gpu(engine):
    def answer(names):
        known = set(names) <= {"0", "1", "GPU-b"}
        return NO_PROGRAM if known else f"nvidia-container-cli: device error: {names[0]}: unknown device: unknown"

    gpus = engine(answer).gpus
    assert (gpus.devices(["all"]), gpus.devices(["1", "GPU-b", "1"])) == (["0", "1"], ["1", "GPU-b"])
    with pytest.raises(CannotRun, match=r"^no GPU 3 \(.*unknown device.*the lane's `gpus`"):
        gpus.devices(["0", "3"])


def test_a_driver_that_does_not_load_is_found_without_an_image(engine):
    said = "nvidia-container-cli: initialization error: nvml error: driver/library version mismatch: unknown"
    with pytest.raises(CannotRun, match=r"toolkit \(.*version mismatch.*CDI"):
        engine(lambda names: said).gpus.devices(["all"])


@pytest.mark.parametrize(
    "said",
    [
        "nvidia-container-cli: mount error: file creation failed: /usr/lib/libnvidia-ml.so.1: file exists",
        "nvidia-container-cli: mount error: open failed: /usr/lib/firmware: no such file or directory",
        "nvidia-container-cli: device error: 0: unknown device",
    ],
)
def test_a_container_that_does_not_start_is_no_reason_to_skip_its_check(engine, said):
    with pytest.raises(NightlyError, match="nvidia-container-cli") as raised:
        engine(lambda names: said).run(Container("image", ["true"], 60, gpus=["0"]), print)
    assert not isinstance(raised.value, CannotRun)


def test_an_engine_that_knows_no_indexes_has_one_device():
    gpus = Gpus(lambda device: None if device == "nvidia.com/gpu=all" else "unresolvable", is_local=False)
    assert gpus.devices(["all"]) == ["nvidia.com/gpu=all"]


def test_the_toolkit_chooses_the_gpus_itself_and_leaves_the_drivers_version_to_the_check():
    assert device_variables(["0"]) == {"NVIDIA_DISABLE_REQUIRE": "1"}
    assert (device_request(["0", "2"]).device_ids, device_request(["all"]).count) == (["0", "2"], -1)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("0", "0", True),
        ("0", "11", False),
        ("GPU-a", "GPU-b", False),
        ("0:0", "0:1", False),
        ("0", "GPU-a", True),
        ("0", "0:1", True),
        ("GPU-a", "MIG-b", True),
        ("all", "GPU-a", True),
    ],
)
@pytest.mark.parametrize("prefix", ["", "nvidia.com/gpu="])
def test_names_that_cannot_be_told_apart_count_as_one_gpu(prefix, one, other, same):
    assert may_be_same(prefix + one, prefix + other) is same
