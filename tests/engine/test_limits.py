import pytest

from nightly.engine import limits

GIB = 2**30


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({}, (0, 0)),
        ({"cpu": "1500m", "memory": "3Gi"}, (2, 3 * GIB)),
        ({"cpu": "16", "memory": "3G"}, (16, 3 * 10**9)),
        ({"memory": "2e9"}, (0, 2 * 10**9)),
        ({"memory": "1288490188800m"}, (0, 1288490189)),
    ],
)
def test_a_pods_limits(written, expected):
    assert limits.of_pod({"spec": {"containers": [{"resources": {"limits": written}}]}}) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ('image="moby/buildkit" memory-swap="9g"', (0, 0)),
        ('cpu-quota="250000" memory="3g"', (3, 3 * GIB)),
        ('cpu-period="50000" cpu-quota="100000" memory="512MB"', (2, GIB // 2)),
        ('cpu-quota="-1" memory="1000000"', (0, 1000000)),
    ],
)
def test_a_containers_limits(options, expected):
    assert limits.of_container(options) == expected
