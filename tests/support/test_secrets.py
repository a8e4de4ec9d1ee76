"""Nothing that is stored or printed has a secret."""

import sys

import pytest

from nightly.support import secrets, stop
from nightly.support.errors import UsageError
from nightly.support.text import printable
from tests.helpers.nights import lock


@pytest.mark.parametrize("template", ["${{ env.GH_PAT }}", "${{ vars.header }}"])
def test_what_only_a_check_reads_is_in_no_lock(project, monkeypatch, template):
    monkeypatch.setenv("GH_PAT", "ghp-0123456789")
    monkeypatch.setenv("FLAVOUR", "mint")
    if "vars" in template:
        project.config["vars"] = {"header": "Bearer ${{ vars.token }}", "token": "${{ env.GH_PAT }}"}
    app = project.config["images"]["app"]
    app["checks"]["works"]["env"] = {"GH": template, "FLAVOUR": "${{ env.FLAVOUR }}"}
    app["args"]["FLAVOUR"] = "${{ env.FLAVOUR }}"
    seen = []
    project.engine.passes = lambda order, check: seen.append(check.spec.env.get("GH", "")) or True
    assert project.run(lock(project, 1), cell="v-1").lock.env == {"FLAVOUR": "mint"}
    assert seen[0].endswith("ghp-0123456789")
    assert b"ghp-" not in b"".join(project.registry.documents["nightly-records"].values())

    monkeypatch.delenv("GH_PAT")
    with pytest.raises(UsageError, match="GH_PAT is not set"):
        project.planner.project.require_check_variables()


@pytest.mark.parametrize("key", ["args", "labels"])
def test_a_password_that_the_image_would_keep_is_refused(project, key):
    project.config["images"]["app"][key] = {"INDEX": "https://user:hunter2@host/simple"}
    with pytest.raises(UsageError, match=r"INDEX has a password.*build\.secrets") as refusal:
        project.planner.offline()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("https://user:ab/cd@host/r.git", "https://***@host/r.git"),
        ("https://user:a/b@c@host/r.git", "https://***@host/r.git"),
        ("see https://user:/x@host and mail@host", "see https://***@host and mail@host"),
        ("https://host:8443/ml/app@sha256:00", None),
        ("https://host/team/repo@main", None),
        ("docker-image://host/app:1@sha256:00", None),
        ("http://[::1]:80/a@b", None),
    ],
)
def test_a_password_is_masked_whatever_signs_it_has(text, masked):
    assert secrets.redact(text) == (masked or text)
    assert secrets.has_password(text) == bool(masked)


def test_a_colour_code_inside_a_secret_does_not_hide_it():
    secrets.register("correct-horse")
    assert printable(secrets.redact("got correct\x1b[31m-horse\x1b[0m")) == "got ***"
    assert secrets.redact("\x1b[31mred") == "\x1b[31mred"


def test_a_token_in_the_path_of_a_secrets_url_is_masked_in_other_urls():
    secrets.register("[global]\nindex-url = https://index.invalid/aBcD3fGh1jKlMn0p/acme/simple\n")
    line = "Downloading https://index.invalid/aBcD3fGh1jKlMn0p/acme/files/a.whl"
    assert secrets.redact(line) == "Downloading https://index.invalid/***/acme/files/a.whl"


def test_credentials_leave_a_url_and_stay_masked():
    assert secrets.without_credentials("https://me:p%40ss@host.example/a@b") == "https://host.example/a@b"
    assert secrets.without_credentials("ssh://git@host.example/a") == "ssh://git@host.example/a"
    assert secrets.redact("p@ss p%40ss https://other:word@host.example") == "*** *** https://***@host.example"


def test_a_secret_is_masked_line_by_line():
    secrets.register("first line\nsecond line\n}")
    assert secrets.redact("#1 first line\n#1 second line }") == "#1 ***\n#1 *** }"


def test_secrets_that_threads_register_together_are_all_masked():
    values = [f"{number}-of-many-secrets-{number}" for number in range(600)]
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        masked = stop.in_parallel(lambda value: secrets.register(value) or secrets.redact(value), values)
    finally:
        sys.setswitchinterval(usual)
    assert set(masked) == set(map(secrets.redact, values)) == {"***"}
