import pytest

from nightly.support.reference import Reference, is_loopback

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("ubuntu", ("docker.io", "library/ubuntu", "latest", "")),
        ("nvidia/cuda:12.4", ("docker.io", "nvidia/cuda", "12.4", "")),
        ("localhost/a__b", ("localhost", "a__b", "latest", "")),
        (f"[::1]:5000/a/b:T@{DIGEST}", ("[::1]:5000", "a/b", "T", DIGEST)),
    ],
)
def test_references(written, parts):
    assert Reference.parse(written) == parts


@pytest.mark.parametrize("written", ["", "Ubuntu", "a:", "a:-b", "a:b\n", "a..b", "a@sha256:1", "a:" + "b" * 129])
def test_wrong_references(written):
    with pytest.raises(ValueError, match="not an image reference"):
        Reference.parse(written)


def test_loopback():
    assert all(map(is_loopback, ["localhost:5000", "127.0.0.2", "[::1]:5000"]))
    assert not any(map(is_loopback, ["localhost.example", "127.0.0.1.example", "192.0.2.1:5000"]))
