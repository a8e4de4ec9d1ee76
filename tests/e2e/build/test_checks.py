import json
import shlex
import socketserver
import subprocess
import threading
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from sandbox.services.engine import Engine
from tests.helpers.lab import DOCKERFILE, NO_ENGINE, places, statuses, wait_until

JUNIT = "<testsuite><testcase/><testcase><skipped/></testcase></testsuite>"


def outcomes(image):
    return {outcome["name"]: outcome for outcome in image["checks"] + image["benchmarks"]}


def interval(span):
    start = datetime.fromisoformat(span["started"])
    return start, start + timedelta(seconds=span["seconds"] - 0.02)


def overlap(one, other):
    return max(interval(one)[0], interval(other)[0]) < min(interval(one)[1], interval(other)[1])


@pytest.mark.smoke
def test_a_rejected_image_gets_no_tag_and_reuse_does_not_get_it_past(lab):
    lab.write(
        "checks/version.sh",
        f"echo '{JUNIT}' > $NIGHTLY_OUT/r.xml; echo saw $(cat /version.txt); grep -q $WANT /version.txt",
    )
    lab.write("app/Dockerfile", DOCKERFILE + 'USER 1234\nENTRYPOINT ["false"]\n')
    lab.app["checks"] = {"version": {"run": ["sh", "/checks/version.sh"], "files": "checks", "env": {"WANT": "1.0"}}}
    lab.add_child()
    good = places(lab.night())["v-1", "app"]
    assert good["checks"][0]["junit"].items() >= {"tests": 2, "failures": 0, "errors": 0, "skipped": 1}.items()
    assert Path(good["checks"][0]["out"], "r.xml").read_text().strip() == JUNIT
    assert lab.night(env=NO_ENGINE)["images"][0]["checks"][0]["remembered"]

    lab.up.commit({"version.txt": "2.0"})
    done = lab.run("build", "--json", "--date", lab.next_date(), code=1)
    record = json.loads(done.stdout)
    assert statuses(record) == {"v-1/app": "rejected", "v-1/child": "blocked"}
    assert "  | saw 2.0" in done.stderr
    shell = shlex.split(done.stderr.partition("shell: nightly")[2].splitlines()[0])
    assert lab.run(*shell, "--", "cat", "/version.txt").stdout == "2.0"
    again = lab.night(code=1)["images"][0]
    assert (again["status"], again["digest"], again["seconds"]) == ("rejected", record["images"][0]["digest"], 0)
    assert lab.public_tags("app") == ["v-1", "v-1-26010105", "v-1-26010205"]
    assert lab.digest("app", "v-1") == good["digest"]

    lab.app["checks"]["version"]["env"]["WANT"] = "2.0"
    mended = lab.night("--image", "app")["images"][0]
    assert (mended["status"], mended["checks"][0]["remembered"]) == ("reused", False)
    assert lab.digest("app", "v-1") == again["digest"]


@pytest.fixture
def remote_daemon(tmp_path):
    """The TCP address of another engine, which has none of the tests' images."""

    class Dial(socketserver.BaseRequestHandler):
        def handle(self):
            subprocess.run(["docker", "system", "dial-stdio"], stdin=self.request, stdout=self.request, env=engine.env)

    with Engine(tmp_path / "far") as engine, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Dial) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_check_runs_on_a_remote_daemon(lab, remote_daemon):
    token = lab.read(lab.night()["images"][0]["reference"], "/token")
    lab.write("checks/copy.sh", "cp /token $NIGHTLY_OUT/")
    lab.app["checks"] = {"copy": {"run": "sh /checks/copy.sh", "files": "checks"}}
    (check,) = lab.night(env={"DOCKER_HOST": remote_daemon})["images"][0]["checks"]
    assert Path(check["out"], "token").read_text().strip() == token


def test_every_way_that_a_check_can_end(lab):
    lab.config["lanes"] = {"gpu": {"gpus": ["no-such-gpu"]}, "slow": {"cpus": 0.5, "low-priority": True}}
    limits = "cd /sys/fs/cgroup; cat cpu.max cpu.weight cpu/cpu.cfs_quota_us cpu/cpu.shares 2>/dev/null || true"
    lab.app["checks"] = {
        "empty": {"run": "exit 5", "ok-exit-codes": 5},
        "limits": {"run": limits, "lane": "slow"},
        "hangs": {"run": "sleep 500", "timeout": "1s", "required": False},
        "absent": {"run": ["no-such-program"], "required": False},
        "later": {"run": "true", "after": "hangs", "required": False},
        "gpu": {"run": "true", "lane": "gpu", "allow-skip": True},
        "piped": {"run": "false | tee /log", "required": False},
        "secret": {"run": "cat /run/secrets/hub; echo $OTHER; test ! -e /run/secrets/unasked", "secrets": "hub"},
    }
    lab.app["checks"]["secret"]["env"] = {"OTHER": "${{ env.GH_PAT }}"}
    lab.config["build"]["secrets"] = {"hub": {"env": "HUB"}, "unasked": {"env": "HUB"}}
    lab.env |= {"HUB": "hunter2-of-the-hub\n", "GH_PAT": "ghp-of-the-check"}
    record = lab.night()
    found = outcomes(record["images"][0])
    assert Path(found["secret"]["log"]).read_text() == "***\n***\n" and "env" not in record["lock"]
    assert {name: outcome["status"] for name, outcome in found.items()} == {
        **dict.fromkeys(["empty", "limits", "secret"], "passed"),
        **dict.fromkeys(["hangs", "absent", "piped"], "failed"),
        "later": "blocked",
        "gpu": "skipped",
    }
    assert "raise its `timeout`" in found["hangs"]["reason"]
    assert (found["absent"]["exit_code"], found["piped"]["exit_code"]) == (127, 1)
    quota, *_, weight = Path(found["limits"]["log"]).read_text().split()
    assert (quota, int(weight) <= 2) == ("50000", True)
    assert {"default", "slow"} <= set(record["lanes"])

    lab.app["checks"] = {"gpu": {"run": "true", "lane": "gpu"}, "cpu": {"run": "true"}}
    lab.up.commit({"version.txt": "2.0"})
    tags = lab.tags("app")
    assert "the check gpu of app cannot run: no GPU" in lab.run("build", code=3).stderr
    assert lab.tags("app") == tags
    assert lab.box.docker("ps", "--all", "--quiet", "--filter", "label=nightly.owner") == ""


def test_lanes_overlap_with_each_other_and_with_builds(lab, steps):
    lab.cells(1, 2)
    lab.config["lanes"] = {"one": {"slots": 1}, "other": {"slots": 1}}
    lab.app["checks"] = {"a": {"run": steps.call("a"), "lane": "one"}, "b": {"run": steps.call("b"), "lane": "other"}}
    gates = steps.held = {name: threading.Event() for name in ("1", "2", "a", "b")}
    night = lab.start("build", "--jobs", 1, "--json")
    gates[wait_until(lambda: steps.ran)[0]].set()
    wait_until(lambda: set(steps.ran) == set(gates))  # the first cell's checks, and the second's build
    for name in ("1", "2", "b"):
        gates[name].set()
    wait_until(lambda: steps.ran.count("b") == 2)  # so the second cell's `a` could have begun too
    gates["a"].set()
    out, err = night.communicate()
    assert night.returncode == 0, err
    first, second = sorted(json.loads(out)["images"], key=lambda image: image["spans"][0]["started"])
    assert not overlap(first["spans"][0], second["spans"][0])
    assert overlap(outcomes(first)["a"]["span"], outcomes(first)["b"]["span"])
    assert overlap(outcomes(first)["a"]["span"], second["spans"][0])
    assert not overlap(outcomes(first)["a"]["span"], outcomes(second)["a"]["span"])


def test_a_variant_waits_for_a_cheap_one_and_the_longest_build_starts_first(lab):
    lab.cells(0, 3)
    lab.config["variants"]["big"] = {"matrix": {"n": ["0.0"]}, "after": "v"}
    lab.up.commit({"build.sh": "sleep $N"})
    first = places(lab.night())
    assert interval(first["big-0.0", "app"]["spans"][0])[0] > interval(first["v-3", "app"]["spans"][0])[1]

    lab.up.commit({"build.sh": "[ $N != 0 ]"})
    record = lab.night("--jobs", 1, code=1)
    assert statuses(record) == {"v-0/app": "failed", "v-3/app": "built", "big-0.0/app": "blocked"}
    assert record["images"][1]["spans"][0]["started"] < record["images"][0]["spans"][0]["started"]


def test_kernel_caches_outlast_checks_nights_and_keys(lab):
    def writer(name):
        return {"run": f"mkdir /kernels/{name} && echo {name} > /kernels/{name}/k && sleep 1", "caches": "kernels"}

    lab.write("app/Dockerfile", DOCKERFILE + "USER 1234\n")
    lab.config["caches"] = {"kernels": {"path": "/kernels"}}
    reader = {"run": "cat /kernels/a/k /kernels/b/k && touch /kernels/a/more", "caches": "kernels"}
    lab.app["checks"] = {"a": writer("a"), "b": writer("b"), "both": reader | {"after": ["a", "b"]}}
    lab.night()
    assert len([tag for tag in lab.tags("nightly-cache") if tag.startswith("catalog-")]) == 1
    lab.up.commit({"new": "key"})
    lab.app["checks"] = {"both": reader}
    (check,) = lab.night("--state", "elsewhere")["images"][0]["checks"]
    assert Path(check["log"]).read_text() == "a\nb\n"
