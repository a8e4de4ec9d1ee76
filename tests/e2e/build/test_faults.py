"""What is retried, what is not, what is named, and what must never be shown."""

import base64
import gzip
import json
import shutil

import pytest

from nightly.registry.repository import Repository
from nightly.resolve.git import Git
from nightly.support import web
from nightly.support.errors import NightlyError, TransientError
from nightly.support.retry import ATTEMPTS
from nightly.support.secrets import LONGEST_LINE, Lines, register
from sandbox.fakes import githttp, httpd
from tests.helpers.lab import places, statuses


def test_a_network_error_in_a_step_is_retried_and_a_failed_cache_export_only_warns(lab, proxy, steps):
    steps.unavailable = 1
    proxy.fail("PUT .*/manifests/layers-", 400)
    record = lab.night()
    assert statuses(record) == {"v-1/app": "built"}
    assert steps.ran == ["1", "1"]
    assert ["could not export the layer cache" in warning for warning in record["warnings"]] == [True]


def test_lasting_failures_are_named_and_not_retried(lab, steps):
    scripts = {
        "compile": "echo 'Connection reset by peer'; echo \"a.cpp:3:1: error: expected ';'\"; exit 1",
        "memory": "echo 'c++: fatal error: Killed signal terminated program cc1plus'; exit 1",
        "killed": "sh -c 'kill -9 $$'; exit $?",
        "disk": "echo object > /dev/full",
    }
    cases = "".join(f"{name}) {script};;\n" for name, script in scripts.items())
    lab.up.commit({"build.sh": f"{steps.call('$N')}\ncase $N in\n{cases}esac\n"})
    lab.cells(*scripts)
    lab.add_child()
    found = places(lab.night(code=1))
    assert sorted(steps.ran) == sorted(scripts)
    for name, cause, advice in [
        ("compile", "step", "a.cpp:3:1: error"),
        ("memory", "memory", "--jobs"),
        ("killed", "memory", "MAX_JOBS"),
        ("disk", "disk", "docker buildx prune"),
    ]:
        assert found[f"v-{name}", "app"]["failure"]["cause"] == cause
        assert advice in found[f"v-{name}", "app"]["reason"]
        assert found[f"v-{name}", "child"]["status"] == "blocked"
    assert lab.tags("app") == []


def test_a_failed_push_does_not_recompile(lab, proxy, steps):
    push = "PUT .*/app/manifests/nightly-key-"
    denied = proxy.fail(push, 403)
    [image] = lab.night(code=1)["images"]
    assert image["failure"]["cause"] == "login"
    assert proxy.count(push) == 1

    denied.times = 0
    throttled = proxy.fail(push, 429, times=1)
    lost = proxy.fail(push, "lost", times=1)
    proxy.immutable = "^nightly-key-"
    assert statuses(lab.json("build", "--failed")) == {"v-1/app": "built"}
    assert (steps.ran, throttled.times, lost.times) == (["1"], 0, 0)


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_a_finished_build_that_buildkit_fails_to_record_is_not_lost(lab, steps, options):
    """The real cause takes a gigabyte of log, so a wrapper adds BuildKit's error to the first real build."""
    lab.write(
        "bin/docker",
        f"""#!/bin/sh
        {shutil.which("docker", path=lab.env["PATH"])} "$@" || exit
        test "$2" = build && echo "$*" | grep -q nightly-key- && mkdir "$0.failed" 2>/dev/null || exit 0
        echo ERROR: failed to solve: DeadlineExceeded: context deadline exceeded; exit 1""",
    )
    (lab.folder / "bin/docker").chmod(0o755)
    [image] = lab.night(*options, env={"PATH": f"{lab.folder}/bin:{lab.env['PATH']}"})["images"]
    assert "DeadlineExceeded" in (lab.folder / image["log"]).read_text()
    assert (image["digest"], steps.ran) == (lab.digest("app", "v-1"), ["1"])


def test_builds_and_checks_have_deadlines_and_a_lost_upstream_fails_only_its_images(lab):
    lab.write("slow/Dockerfile", "FROM base\nRUN sleep 600\n")
    lab.config["sources"]["gone"] = {"git": f"{lab.up.url}-gone"}
    lab.config["images"]["slow"] = {"context": "slow", "bases": {"base": lab.base}, "timeout": "2s"}
    lab.write("orphan/Dockerfile", "FROM base\nCOPY --from=gone / /src\n")
    lab.config["images"]["orphan"] = {"context": "orphan", "bases": {"base": lab.base}, "sources": ["gone"]}
    lab.app["checks"] = {"hangs": {"run": "sleep 600", "timeout": "1s", "required": False}}
    found = places(lab.night(code=1))
    assert found["v-1", "app"]["status"] == "built"
    assert "raise its `timeout`" in found["v-1", "app"]["checks"][0]["reason"]
    assert found["v-1", "slow"]["failure"]["cause"] == "timeout"
    assert "cannot resolve gone" in found["v-1", "orphan"]["reason"]


def test_a_silent_server_meets_a_deadline(lab, proxy, monkeypatch, pauses):
    proxy.fail(".", "stall")
    monkeypatch.setattr(web, "REPLY_TIMEOUT", 0.1)
    with pytest.raises(TransientError, match="did not finish"):
        Repository(f"{lab.registry}/app").tags()
    assert len(pauses) == ATTEMPTS - 1
    with pytest.raises(NightlyError, match="did not finish"):
        Git(lab.folder, timeout=0.3).ls_remote(f"http://{proxy.address}/repository")


def everything_stored(lab):
    """The state folder, and all that the registry holds but the layers of images."""
    yield from (path.read_bytes() for path in (lab.folder / ".nightly").rglob("*") if path.is_file())
    for name in ("app", "nightly-records", "nightly-cache"):
        repository = Repository(f"{lab.registry}/{name}")
        for manifest in map(repository.existing, repository.tags()):
            yield manifest.body + repository.blob(manifest.fields["config"]["digest"])
            for layer in manifest.fields["layers"] if name == "nightly-records" else ():
                content = repository.blob(layer["digest"])
                yield gzip.decompress(content) if layer["mediaType"].endswith("+gzip") else content


def test_credentials_and_secrets_appear_nowhere(lab):
    password, secret = "pass/word-of-git", "value-of-the-secret"
    login = "Basic " + base64.b64encode(f"robot:{password}".encode()).decode()
    lab.write(
        "app/Dockerfile",
        "FROM base\nARG N\nRUN --mount=from=up,target=/src --mount=type=secret,id=key "
        "cat /run/secrets/key && test $N = 1\n",
    )
    lab.cells(1, 2)
    lab.config["build"]["secrets"] = {"key": {"env": "LAB_KEY"}}

    def respond(request):
        if request.headers.get("Authorization") != login:
            return httpd.Answer(401, headers={"WWW-Authenticate": "Basic"})
        return githttp.respond(lab.up.path.parent, request)

    with httpd.serve(respond) as address:
        server = f"http://robot:{password.replace('/', '%2F')}@{address}"
        lab.config["sources"]["up"]["git"] = f"{server}/{lab.up.path.name}"
        lab.config["sources"]["gone"] = {"git": f"{server}/gone"}
        env = {"LAB_KEY": secret, "GITHUB_STEP_SUMMARY": str(lab.folder / ".nightly/summary.md")}
        done = lab.run("build", "--json", "-o", ".nightly/lock.json", env=env, code=1)
    record = json.loads(done.stdout)
    assert statuses(record) == {"v-1/app": "built", "v-2/app": "failed"}
    assert record["lock"]["sources"]["up"]["git"] == f"http://{address}/{lab.up.path.name}"
    assert "***" in record["images"][1]["failure"]["excerpt"]
    for content in (done.stdout.encode(), done.stderr.encode(), *everything_stored(lab)):
        assert b"word-of-git" not in content
        assert secret.encode() not in content


def test_a_secret_is_masked_where_an_endless_line_is_cut():
    register("astride-the-cut")
    taken = []
    lines = Lines(taken.append)
    lines.feed(b"x" * LONGEST_LINE + b"astride-")
    lines.feed(b"the-cut\n")
    assert "".join(taken).replace("\n", "") == "x" * LONGEST_LINE + "***"


def test_a_check_that_fills_the_state_folder_with_its_output_still_passes(lab):
    (lab.folder / "small").mkdir()
    lab.prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none small && exec "$@"', "sh"]
    lab.app["checks"] = {
        "loud": {"run": "yes a line | head -c 3000000 || true"},
        "next": {"run": "true", "after": "loud"},
    }
    record = lab.night("--state", "small")
    assert statuses(record) == {"v-1/app": "built"} and "could not write the log" in record["warnings"][0]
