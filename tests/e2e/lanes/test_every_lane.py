"""A check means the same on a Docker engine, on Kubernetes and on Slurm. All three are real."""

import json
import signal
import subprocess

import pytest

from tests.helpers.clusters import OnDocker, OnKubernetes, OnSlurm
from tests.helpers.lab import wait_until

CLUSTERS = ["kubernetes", "slurm"]
SECRET = "hunter2-for-the-hub"


def place(request, lab):
    if request.param == "docker":
        return OnDocker(lab)
    kind = {"kubernetes": OnKubernetes, "slurm": OnSlurm}[request.param]
    return kind(lab, request.getfixturevalue(request.param))


@pytest.fixture(params=["docker", *CLUSTERS])
def lane(request, lab):
    return place(request, lab)


@pytest.fixture(params=CLUSTERS)
def cluster(request, lab):
    return place(request, lab)


def verdict(record, kind="checks"):
    (outcome,) = record["images"][0][kind]
    return outcome


def test_a_pass_tags_and_a_failure_rejects(lab, lane):
    lab.write(
        "app/Dockerfile", 'FROM base\nCOPY --from=up version.txt /\nWORKDIR /etc\nENV OWN=1\nENTRYPOINT ["false"]'
    )
    lab.write("tests/deep/expected", "1.0\n")
    lab.config["build"]["secrets"] = {"hub": {"env": "HUB"}, "other": {"env": "HUB"}}
    lab.env["HUB"] = SECRET
    script = """
        echo '<testsuite><testcase/><testcase><skipped/></testcase></testsuite>' > $NIGHTLY_OUT/junit.xml
        echo "$PWD $OWN [$HUB] $ODD $NIGHTLY_NODE/$NIGHTLY_NODES" $(ls /run/secrets) $(cat /run/secrets/hub)
        dd if=/dev/zero of=/dev/shm/$$ bs=1M count=80 && rm /dev/shm/$$
        echo night >> /cache/kernels/seen && echo "nights: $(wc -l < /cache/kernels/seen)"
        cmp /checks/deep/expected /version.txt | cat
        exit 5
    """
    settings = {"files": "tests", "env": {"ODD": "it's $(odd)"}, "secrets": "hub", "caches": "kernels"}
    lane.check(script, **settings, **{"ok-exit-codes": 5})
    passed = verdict(lab.night())
    assert (passed["exit_code"], passed["junit"]["tests"], passed["junit"]["skipped"]) == (5, 2, 1)
    assert "/etc 1 [] it's $(odd) 0/1 hub ***\n" in lane.log()
    assert lab.public_tags("app") == ["v-1", "v-1-26010105"]
    assert verdict(lab.night())["remembered"]

    lab.up.commit({"version.txt": "2.0\n"})
    failed = verdict(lab.night(code=1))
    assert (failed["status"], failed["reason"]) == ("failed", "exit code 1")
    assert "nights: 2" in failed["excerpt"] and "differ" in failed["excerpt"]
    assert lab.digest("app", "v-1") == lab.digest("app", "v-1-26010105")
    assert not lane.jobs() and not list(lab.folder.glob("shared/nightly-*"))


@pytest.mark.parametrize(("more", "home"), [("", "/root"), ("ENV HOME=/etc", "/etc")])
def test_a_check_has_the_images_variables_as_they_are(lab, lane, more, home):
    values = {"RPATH": "$ORIGIN/../lib", "TICKS": 'a `b "c', "RUN": "$(echo ran)", "UID": "7", "PATH": "/own:/bin"}
    lines = [f"ENV {name}='{value}'" for name, value in values.items()]
    lab.write("app/Dockerfile", "\n".join(["FROM base", "COPY --from=up . /", *lines, more]))
    lane.check("env > $NIGHTLY_OUT/env; touch $HOME/written")
    written = (lab.folder / verdict(lab.night())["out"] / "env").read_text()
    seen = dict(line.partition("=")[::2] for line in written.splitlines())
    assert {name: seen.get(name) for name in (*values, "HOME", "LANG")} == {**values, "HOME": home, "LANG": None}


def test_a_time_limit_and_retries(lab, lane):
    lane.check("echo started; sleep 1000", "slow", timeout="3s")
    lane.check("test -e /cache/state/tried || { touch /cache/state/tried; false; }", retries=1, caches="state")
    lane.check(["no-such-program"], "absent")
    late, flaky, absent = lab.night(code=1)["images"][0]["checks"]
    assert (late["cause"], late["excerpt"].splitlines()[-1]) == ("timeout", "started")
    assert (flaky["status"], flaky["flaky"], absent["exit_code"]) == ("passed", True, 127)


def test_an_image_needs_no_more_than_sh_and_no_root(lab, lane):
    lab.write("app/Dockerfile", "FROM scratch\nCOPY --from=base /bin/busybox /bin/sh\nCOPY --from=up . /\nUSER 1234")
    lab.write("tests/word", "hello\n")
    lane.check("read word < /checks/word; echo $word > $NIGHTLY_OUT/said; : > /cache/c/new", files="tests", caches="c")
    if "kubernetes" in lane.lane:
        tools = {"name": "nightly-files", "image": lab.base}
        lab.write("job.yml", json.dumps({"spec": {"template": {"spec": {"initContainers": [tools]}}}}))
        lane.lane["kubernetes"]["template"] = "job.yml"
    assert (lab.folder / verdict(lab.night())["out"] / "said").read_text() == "hello\n"


def test_both_images_of_a_benchmark_take_turns_in_one_allocation(lab, lane):
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\nUSER 1234\n")
    result = '[{\\"name\\": \\"step\\", \\"value\\": $(cat /version.txt)}]'
    script = f'echo "cost $(cat /version.txt)"; echo "{result}" > $NIGHTLY_OUT/benchmark.json'
    lane.check(script, "speed", "benchmarks", rounds=2, caches="kernels", files="app")
    lab.night()
    for log in lab.folder.glob(".nightly/logs/*/*/*speed.log"):
        log.unlink()
    lab.up.commit({"version.txt": "1.05"})
    (metric,) = verdict(lab.night(), "benchmarks")["metrics"]
    assert (metric["baseline"], metric["value"]) == (1.0, 1.05)
    assert [line for line in lane.log("speed").splitlines() if "cost" in line] == ["cost 1.0", "cost 1.05"] * 2
    assert lane.log("speed").count("the job has its nodes") == bool(lane.lane)


def test_a_benchmark_does_without_a_baseline_that_is_gone(lab, lane):
    lane.check(
        """echo '[{"name": "step", "value": 1}]' > $NIGHTLY_OUT/benchmark.json""", "speed", "benchmarks", rounds=1
    )
    gone = f"{lab.registry}/app@sha256:{'0' * 64}"
    outcome = verdict(lab.night("--against", gone), "benchmarks")
    assert outcome["status"] == "failed" and f"in {gone}: cannot pull" in outcome["reason"]


# Each node has the tests a, b and c of its own. Those that /version.txt names fail.
SUITE = """
    code=0
    for name in a b c; do
        id=node$NIGHTLY_NODE::$name inside=
        [ -z "$NIGHTLY_TESTS" ] || grep -qx $id $NIGHTLY_TESTS || continue
        ! grep -q $id /version.txt || inside='<failure/>' code=1
        echo "ran $id"
        cases="$cases<testcase classname='node$NIGHTLY_NODE' name='$name'>$inside</testcase>"
    done
    sleep $NIGHTLY_NODE
    test -s /nightly-tests/nightly_tests.py
    echo "<testsuite>$cases</testsuite>" > $NIGHTLY_OUT/junit.xml
    exit $code
"""


def test_only_new_failures_reject(lab, lane):
    last = 1 if lane.lane else 0
    del lab.config["sources"]["up"]["version-file"]
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\nUSER 1234\n")
    lane.check(SUITE, nodes=last + 1, **{"fail-on": "new-failures"})
    lab.up.commit({"version.txt": "node0::a"})
    assert verdict(lab.night("--rebaseline"))["junit"]["tests"] == 3 * (last + 1)
    lab.up.commit({"version.txt": f"node0::a node{last}::b"})
    outcome = verdict(lab.night(code=1))
    assert (outcome["reason"], outcome["junit"]["known_failures"]) == (f"1 new failure: node{last}::b", 1)
    assert (lane.log().count(f"ran node{last}::b"), lane.log().count(f"ran node{last}::c")) == (4, 2)


def test_a_shell_has_all_that_the_check_had_and_keeps_nothing(lab, lane):
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\nWORKDIR /etc\nENV OWN=1")
    lab.write("tests/word", "hello\n")
    lab.config["build"]["secrets"], lab.env["HUB"] = {"hub": {"env": "HUB"}}, SECRET
    settings = {"files": "tests", "env": {"ODD": "it's"}, "secrets": "hub", "caches": "kernels"}
    lane.check("echo kernel > /cache/kernels/one; exit 6", gpus=2 if lane.lane else 0, **settings)
    lab.night(code=1)
    script = """
        read typed
        echo $typed $PWD $OWN $ODD [$CUDA_VISIBLE_DEVICES] $(cat /checks/word /cache/kernels/* /run/secrets/hub)
        echo mine > /cache/kernels/two && touch $NIGHTLY_OUT/file && eval "$NIGHTLY_RUN"
    """
    gpus = "0,1" if "slurm" in lane.lane else ""
    for _ in range(2):
        shell = lab.start("shell", "v-1", "--", "sh", "-c", script, stdin=subprocess.PIPE)
        out, err = shell.communicate("typed\n")
        assert (shell.returncode, out) == (6, f"typed /etc 1 it's [{gpus}] hello kernel {SECRET}\n"), err
    assert not lane.jobs()


def test_an_interrupt_cancels_the_job(lab, lane):
    lane.check("echo started; sleep 1000")
    night = lab.start("build")
    wait_until(lambda: "started" in lane.log())
    night.send_signal(signal.SIGINT)
    assert night.wait(30) == 130 and not lane.jobs()


def test_two_nodes_talk_to_each_other(lab, cluster):
    script = """
        if [ $NIGHTLY_NODE = 0 ]; then nc -l -p 29500 -e echo "greetings from one of $NIGHTLY_NODES"
        else until nc $NIGHTLY_LEADER 29500 > $NIGHTLY_OUT/heard; do sleep 1; done; fi
        echo "done with [$CUDA_VISIBLE_DEVICES]"
    """
    cluster.check(script, nodes=2, gpus=3)
    assert (lab.folder / verdict(lab.night())["out"] / "node-1/heard").read_text() == "greetings from one of 2\n"
    assert f"[node 1] done with [{'0,1,2' if 'slurm' in cluster.lane else ''}]" in cluster.log()


def test_the_first_node_that_fails_is_named_and_the_others_are_ended(lab, cluster):
    cluster.check("[ $NIGHTLY_NODE = 0 ] || exit 7; sleep 1000", nodes=2)
    assert verdict(lab.night(code=1))["reason"] == "exit code 7 on node 1"
    assert not cluster.jobs()


def test_a_queue_that_times_out_blames_no_commit(lab, cluster):
    lab.config["recover"] = {"hold": "7d", "bisect": True}
    cluster.check("true")
    lab.night()
    lab.up.commit({"version.txt": "2.0"})
    reason, cluster.lane["queue-timeout"] = cluster.fill_the_queue(), "6s"
    done = lab.run("build", "--json", code=1)
    (image,) = json.loads(done.stdout)["images"]
    assert (image["status"], image["held"], image["culprit"]) == ("rejected", {}, None)
    assert "cannot run: it got no place" in image["reason"] and reason in image["reason"]
    assert any("check works is queued" in line and reason in line for line in done.stderr.splitlines())
    assert not cluster.jobs()
    assert "nightly build --failed" in done.stderr and "nightly bisect" not in done.stderr


def test_a_node_that_is_taken_away_in_mid_check_is_the_clusters_fault(lab, cluster):
    script = """
        if [ $NIGHTLY_NODE = 0 ]; then nc -l -p 29501 -e sleep 10; exit; fi
        echo started; sleep 2; until nc $NIGHTLY_LEADER 29501; do sleep 1; done
    """
    cluster.check(script, nodes=2)
    night = lab.start("build", "--json")
    wait_until(lambda: "started" in cluster.log())
    cluster.disturb(0)
    outcome = verdict(json.loads(night.communicate()[0]))
    assert (outcome["status"], outcome["flaky"]) == ("passed", False)
    assert cluster.log().count("the cluster's fault") == 1


def test_a_killed_runs_job_is_taken_up_and_shows_its_secret_to_nobody(lab, cluster):
    lab.config["build"]["secrets"] = {"hub": {"env": "HUB"}}
    lab.env["HUB"] = SECRET
    script = "echo started $(cat /proc/sys/kernel/random/uuid); sleep 8; test $TOKEN = $(cat /run/secrets/hub)"
    cluster.check(script, secrets="hub", env={"TOKEN": "${{ env.HUB }}"})
    night = lab.start("build", "--date", lab.next_date())
    first = wait_until(lambda: [line for line in cluster.log().splitlines() if line.startswith("started")])
    night.kill()

    if "kubernetes" in cluster.lane:
        assert SECRET not in json.dumps(cluster.get("jobs,pods"))
    else:
        assert SECRET not in cluster.slurm("scontrol", "write", "batch_script", *cluster.jobs(), "-")
        assert [folder.stat().st_mode & 0o777 for folder in lab.folder.glob("shared/*")] == [0o700] * 2
    assert SECRET not in subprocess.run(["ps", "axww"], capture_output=True, text=True).stdout

    lab.night()
    assert "taking up" in cluster.log()
    assert {line for line in cluster.log().splitlines() if line.startswith("started")} == set(first)


def test_a_benchmark_is_taken_up_in_a_later_round(lab, cluster):
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\n")
    result = """echo '[{"name": "step", "value": 1}]' > $NIGHTLY_OUT/benchmark.json"""
    script = f'echo "cost $(cat /version.txt) $(cat /proc/sys/kernel/random/uuid)"; sleep 2; {result}'
    cluster.check(script, "speed", "benchmarks", rounds=2, required=True)
    lab.night()
    lab.up.commit({"version.txt": "2.0"})
    date = lab.next_date()
    night = lab.start("build", "--date", date)
    wait_until(lambda: cluster.log("speed").count("cost 1.0") == 3)
    night.kill()
    assert verdict(lab.json("build", "--date", date), "benchmarks")["rounds"] == 2
    rounds = {line for line in cluster.log("speed").splitlines() if line.startswith("cost")}
    assert "taking up" in cluster.log("speed")
    assert sorted(line.split()[1] for line in rounds) == ["1.0"] * 3 + ["2.0"] * 2


def test_an_orphan_ends_by_itself(lab, cluster):
    cluster.check("echo started; sleep 1000", timeout="8s")
    short_lease = "import nightly.check.cluster as c, nightly.cli; c.LEASE = 4; nightly.cli.main()"
    lab.program[1:] = ["-c", short_lease]
    if "slurm" in cluster.lane:
        cluster.lane["slurm"]["options"] += ["--time=30", "--deadline=now+1hour"]
    else:
        lab.write("job.yml", "spec: {activeDeadlineSeconds: 1000}")
        cluster.lane["kubernetes"]["template"] = "job.yml"
    night = lab.start("build")
    wait_until(lambda: "started" in cluster.log())
    night.kill()
    assert cluster.jobs()
    wait_until(lambda: not cluster.jobs() and not list(lab.folder.glob("shared/nightly-*")))


def test_doctor_runs_a_job_in_the_lane(lab, lane):
    lane.check("false")
    assert "there ran a job in" in lab.run("doctor").stdout


def test_a_cluster_that_would_refuse_the_job_stops_the_night_before_it_compiles(lab, cluster):
    cluster.check("true", gpus=5)
    if "kubernetes" in cluster.lane:
        cluster.kubectl(
            "patch", "role", "nightly-checks", "--type=json", '--patch=[{"op": "remove", "path": "/rules/2"}]'
        )
    words = "may not create pods --subresource=exec" if "kubernetes" in cluster.lane else "node configuration"
    assert words in lab.run("build", code=3).stderr and words in lab.run("doctor", code=3).stdout
    assert "only pull from a registry" in lab.run("build", "--no-push", code=3).stderr
    assert not lab.tags("app")
