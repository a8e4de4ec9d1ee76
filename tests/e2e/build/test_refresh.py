"""Old downloads are taken anew, on a real engine, from a server whose package changes and then breaks."""

import pytest

from sandbox.fakes import httpd

DOCKERFILE = """\
FROM base
RUN mkdir -p /var/lib/dpkg && wget -q -O /var/lib/dpkg/status http://{address}/
COPY --from=up version.txt /
"""
STATUS = "Package: openssl\nStatus: install ok installed\nArchitecture: amd64\nVersion: {}\n"


@pytest.fixture
def mirror(lab):
    """The version of OpenSSL that a build downloads."""
    offered = {"openssl": "3.0"}
    with httpd.serve(lambda _: httpd.Answer(200, STATUS.format(offered["openssl"]).encode())) as address:
        lab.write("app/Dockerfile", DOCKERFILE.format(address=address))
        lab.config["build"] = {"network": "host"}
        yield offered


def night(lab, day, *arguments, **options):
    return lab.json("build", "--date", f"2026-01-{day:02}T05:00Z", *arguments, **options)


def statuses(record):
    return [image["status"] for image in record["images"]]


def openssl(lab, image="app"):
    return lab.read(f"{lab.registry}/{image}@{lab.digest(image, 'v-1')}", "/var/lib/dpkg/status").split()[-1]


def test_a_week_old_package_is_replaced_and_one_that_breaks_a_child_is_not(lab, mirror):
    lab.add_child()["checks"] = {"tls": {"run": "! grep -q broken /var/lib/dpkg/status"}}
    first = night(lab, 1)
    mirror["openssl"] = "3.1"
    assert statuses(night(lab, 7)) == ["reused", "reused"]

    fresh = night(lab, 8)
    assert statuses(fresh) == ["built", "built"]
    assert [image["key"] for image in fresh["images"]] == [image["key"] for image in first["images"]]
    assert [image["refreshed"] for image in fresh["images"]] == ["26010805"] * 2
    assert openssl(lab, "child") == "3.1"
    assert lab.json("build", "--night", "26010105")["images"][0]["digest"] == first["images"][0]["digest"]

    mirror["openssl"] = "3.2+broken"
    lab.up.commit({"version.txt": "2.0\n"})
    for day in (15, 16):
        kept = night(lab, day)
        (warning,) = kept["warnings"]
        assert "the refresh of v-1 failed" in warning
        assert "openssl 3.1 → 3.2+broken" in warning
        assert [image["refreshed"] for image in kept["images"]] == ["26010805"] * 2
    assert openssl(lab) == openssl(lab, "child") == "3.1"
    assert lab.read(kept["images"][1]["reference"], "/version.txt") == "2.0"
    assert lab.json("status")["cells"][0]["last_good"][0]["refreshed"] == "26010805"


def test_a_held_cell_is_refreshed_at_its_held_commit_and_a_withdrawn_one_not_at_all(lab, mirror):
    lab.config["recover"] = {"hold": "30d"}
    lab.app["checks"] = {"works": {"run": "! grep -q bad /version.txt"}}
    night(lab, 1)
    lab.up.commit({"version.txt": "bad\n"})
    night(lab, 2)
    mirror["openssl"] = "3.1"
    (held,) = night(lab, 8)["images"]
    assert list(held["held"]) == ["up"]
    assert (held["refreshed"], openssl(lab)) == ("26010805", "3.1")

    lab.up.commit({"version.txt": "3.0\n"})
    night(lab, 9)
    lab.run("rollback", "--cell", "v-1")
    mirror["openssl"] = "3.2"
    assert statuses(night(lab, 20)) == ["paused"]
    assert openssl(lab) == "3.1"
