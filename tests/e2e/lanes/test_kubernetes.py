"""Templates, quotas, builders in pods and the CronJob, on a real cluster."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest
import yaml

from sandbox.fakes.faults import FaultyRegistry
from sandbox.host.process import run
from sandbox.images import bases, builder_pod
from sandbox.real import prebuilt
from tests.helpers import ROOT
from tests.helpers.clusters import OnKubernetes
from tests.helpers.lab import NO_ENGINE, statuses, temporary_box, wait_until
from tests.helpers.sharded import use_shards

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """One of this module's own, so that its large images go when it ends."""
    with temporary_box(tmp_path_factory) as sandbox:
        yield sandbox


@pytest.fixture
def lane(lab, kubernetes):
    made = OnKubernetes(lab, kubernetes)
    yield made
    made.kubectl("delete", "namespace", lab.name, "--wait=false")


def use_template(lab, lane, text):
    lab.write("job.yml", text)
    lane.lane["kubernetes"]["template"] = "job.yml"


def real(lane, kind):
    """The Jobs or pods of checks, without those of the probe before a night."""
    return [one for one in lane.get(kind) if one["metadata"]["labels"]["nightly-task"] != "probe"]


def use_container(lab, lane, **container):
    use_template(lab, lane, json.dumps({"spec": {"template": {"spec": {"containers": [container]}}}}))


def pod_of_a_night(lab, lane, **settings):
    lane.check("echo started; until test -e /tmp/seen; do sleep 0.1; done", **settings)
    night = lab.start("build")
    wait_until(lambda: "started" in lane.log() or night.poll() is not None)
    assert night.poll() is None, night.stderr.read()
    (pod,) = real(lane, "pods")
    lane.kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/seen")
    assert night.wait() == 0, night.stderr.read()
    return pod


@pytest.mark.parametrize("resource", ["nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared"])
def test_a_check_gets_the_templates_kind_of_gpu(lab, lane, resource):
    room = {key: {resource: 2} for key in ("capacity", "allocatable")}
    lane.kubectl("patch", "node", "node0", "--subresource=status", f"--patch={json.dumps({'status': room})}")
    use_container(lab, lane, resources={"limits": {resource: 1}})
    assert pod_of_a_night(lab, lane, gpus=2)["spec"]["containers"][0]["resources"]["limits"] == {resource: "2"}


def test_a_guaranteed_pod_stays_one_and_fits_the_namespaces_minimum(lab, lane):
    limits = {"limits": [{"type": "Container", "min": {"cpu": "300m", "memory": "300Mi"}}]}
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "least"}, "spec": limits}
    lab.write("limits.json", json.dumps(limit_range))
    lane.kubectl("create", f"--filename={lab.folder}/limits.json")
    use_container(lab, lane, resources={"limits": {"cpu": "100m", "memory": "400Mi"}})
    lane.check("true")
    assert "minimum cpu usage per Container is 300m" in lab.run("build", code=3).stderr
    use_container(lab, lane, resources={"limits": {"cpu": "400m", "memory": "400Mi"}})
    assert pod_of_a_night(lab, lane)["status"]["qosClass"] == "Guaranteed"


def test_files_of_another_owner_reach_a_root_without_capabilities(lab, lane):
    tar, dash = shutil.which("tar"), shutil.which("dash")  # busybox's shell would take its own tar
    for path in (tar, dash, *re.findall(r"/\S+", run("ldd", tar))):
        copy = lab.folder / "app/root" / path.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    lab.write(
        "app/Dockerfile", f"FROM base\nRUN rm /bin/tar\nCOPY root /\nCOPY --from=up . /\nRUN ln -sf {dash} /bin/sh"
    )
    use_container(lab, lane, securityContext={"capabilities": {"drop": ["ALL"]}})
    lab.write("tests/deep/word", "hello")
    lab.prefix = [*lab.prefix, "setpriv", "--regid=1001", "--clear-groups"]  # tar would have to chown, as for a uid
    lane.check("tar --version >version; grep GNU version; grep hello /checks/deep/word", files="tests")
    assert statuses(lab.night()) == {"v-1/app": "built"}


def test_a_template_that_breaks_the_namespaces_policy_stops_the_night_before_it_compiles(lab, lane):
    lane.check("true")
    lane.kubectl("label", "namespace", lab.name, "pod-security.kubernetes.io/enforce=restricted")
    assert 'violates PodSecurity "restricted' in lab.run("build", code=3).stderr
    assert not lab.tags("app") and not lane.jobs()
    lane.kubectl("label", "namespace", lab.name, "pod-security.kubernetes.io/enforce-")
    lane.kubectl("label", "namespace", lab.name, "pod-security.kubernetes.io/warn=restricted")
    assert statuses(lab.night()) == {"v-1/app": "built"}


def test_a_benchmarks_job_is_ready_in_both_images(lab, lane):
    """Kueue evicts a Job whose `status.ready` stays below its count of pods."""
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\n")
    result = """echo '[{"name": "step", "value": 1}]' > $NIGHTLY_OUT/benchmark.json"""
    script = f"echo in $(cat /version.txt); sleep $(cat /version.txt); {result}"
    lane.check(script, "speed", "benchmarks", rounds=1, gpus=1)
    lab.up.commit({"version.txt": "8.1"})
    lab.night()
    lab.up.commit({"version.txt": "8.2"})
    night = lab.start("build")
    for words, count in (("in 8.1", 2), ("in 8.2", 1)):
        wait_until(lambda: lane.log("speed").count(words) == count)  # noqa: B023
        wait_until(lambda: real(lane, "jobs")[0]["status"].get("ready") == 1, 6)
    assert night.wait() == 0 and lane.log("speed").count("made the Job") == 2


def test_the_template_is_kept_and_the_pod_passes_the_strictest_policy(lab, lane):
    lane.kubectl("label", "namespace", lab.name, "pod-security.kubernetes.io/enforce=restricted")
    template = """
        kind: Job
        metadata: {labels: {queue: ours}}
        spec:
          template:
            spec:
              tolerations: [{key: gpu, operator: Exists}]
              securityContext: {runAsNonRoot: true, runAsUser: 1234, seccompProfile: {type: RuntimeDefault}}
              volumes: [{name: data, emptyDir: {}}]
              containers:
                - name: mine
                  env: [{name: SITE, value: here}]
                  volumeMounts: [{name: data, mountPath: /data}]
                  resources: {limits: {memory: 100Mi}}
                  securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    """
    use_template(lab, lane, template)
    lane.lane["gpus"] = "all"
    lane.check('touch /data/x; echo "$SITE $(id -u)"; sleep 3', files="app")
    lane.check("tail /dev/zero", "greedy", required=False, after="works")
    night = lab.start("build", "--json")
    (job,) = wait_until(lambda: real(lane, "jobs"))
    pod = job["spec"]["template"]["spec"]
    assert (job["metadata"]["labels"]["queue"], pod["tolerations"][0]["key"]) == ("ours", "gpu")
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "100Mi", "nvidia.com/gpu": "1"}
    works, greedy = json.loads(night.communicate()[0])["images"][0]["checks"]
    assert (works["status"], greedy["cause"]) == ("passed", "memory") and "here 1234" in lane.log()


def test_doctor_names_a_spent_quota(lab, lane):
    lane.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
    lane.check("true", gpus=2)
    assert "exceeded quota: gpus" in lab.run("doctor", code=3).stdout


def test_a_missing_pull_secret_is_named_and_blames_no_image(lab, lane, kubernetes):
    with FaultyRegistry(lab.box.registry) as proxy:
        kubernetes.inside.let_in(proxy.address)
        proxy.auth = "basic"
        lab.config["registry"] = f"{proxy.address}/{lab.name}"
        login = lab.folder / "docker/config.json"
        shutil.copytree(lab.env["DOCKER_CONFIG"], login.parent, symlinks=True)
        login.write_text(json.dumps({"auths": {proxy.address: {"auth": proxy.login}}}))
        lab.env["DOCKER_CONFIG"] = str(login.parent)
        lane.check("true")
        assert "imagePullSecrets" in lab.run("doctor", code=3).stdout
        assert "cannot run: cannot pull" in lab.night(code=1)["images"][0]["reason"]
        assert lane.log().count("the cluster's fault") == 2

        secret = ["generic", "login", "--type=kubernetes.io/dockerconfigjson", f"--from-file=.dockerconfigjson={login}"]
        lane.kubectl("create", "secret", *secret)
        use_template(lab, lane, "spec: {template: {spec: {imagePullSecrets: [{name: login}]}}}")
        assert statuses(lab.night()) == {"v-1/app": "reused"}


def test_the_shipped_all_reduce_runs_on_two_pods_with_real_torch(lab, lane):
    wheels = bases.wheels("torch==2.13.0+cpu")
    install = (
        "RUN --mount=target=/wheels python3 -m venv /venv && /venv/bin/pip install --no-compile --no-index /wheels/*"
    )
    lab.app["bases"]["base"] = bases.extend(lab.box, "base/torch:1", bases.plain(lab.box), install, wheels)
    settings = {"files": str(ROOT / "configurations/checks"), "nodes": 2, "rounds": 1, "required": True}
    env = {"BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "eth0"}
    lane.check("/venv/bin/python /checks/all_reduce.py", "bandwidth", "benchmarks", env=env, **settings)
    metrics = lab.night()["images"][0]["benchmarks"][0]["metrics"]
    assert "the sums of 4 ranks on 2 nodes are right" in lane.log("bandwidth")
    assert [(metric["unit"], metric["value"] > 0) for metric in metrics] == [("GB/s", True)] * 2


@pytest.fixture
def pods(lab, lane, kubernetes):
    """Makes the lab's builder one of pods."""
    lab.env |= kubernetes.env | NO_ENGINE | {"BUILDX_CONFIG": str(lab.folder / "buildx")}

    def create(replicas, delay=0, limits=""):
        options = f"--driver-opt=image={builder_pod.image(lab.box, delay)},replicas={replicas},namespace={lab.name}"
        command = ["docker", "buildx", "create", "--name=pods", "--driver=kubernetes", options + limits]
        run(*lab.prefix, *command, env=lab.env)
        lab.config["build"]["builders"] = ["pods"]

    return create


def builders_of(record):
    return [span["lane"] for image in record["images"] for span in image["spans"]]


def test_slow_pods_are_waited_for_and_each_takes_a_cell(lab, pods):
    pods(3, delay=25)
    lab.cells(1, 2, 3)
    lab.up.commit({"build.sh": "sleep 3"})
    assert len(set(builders_of(lab.night()))) == 3


def test_a_step_is_told_the_limits_of_its_pod(lab, pods):
    pods(1, limits=",limits.memory=3Gi,limits.cpu=1500m,requests.cpu=10m,requests.memory=10Mi")
    lab.write("app/Dockerfile", "FROM base\nRUN --mount=type=secret,id=nightly-limits,target=/told xargs </told")
    assert "cores 2 memory 3221225472" in Path(lab.night()["images"][0]["log"]).read_text()


def test_a_sharded_night_runs_on_pods(lab, pods):
    pods(2)
    use_shards(lab, 2)
    record = lab.night()
    assert len({shard["builder"] for shard in record["shards"] if shard["status"] == "built"}) == 2
    assert "compiled" not in Path(record["images"][0]["log"]).read_text()


@pytest.mark.parametrize("how", ["evicted", "frozen"])
def test_a_build_whose_pod_is_taken_away_goes_to_the_next_pod(lab, lane, pods, kubernetes, how):
    pods(1)
    lab.up.commit({"build.sh": "echo compiling; sleep 20"})
    night = lab.start("build", "--json")
    wait_until(lambda: any("compiling\n" in log.read_text() for log in lab.folder.glob(".nightly/logs/*/*/*.log")), 200)
    (pod,) = lane.get("pods")
    if how == "frozen":  # as on a lost node, the connection stays open and silent
        kubernetes.inside.sh("pkill -STOP -f '^docker-buildx dial-stdio'")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    lab.write("eviction.json", json.dumps(eviction))
    path = f"/api/v1/namespaces/{lab.name}/pods/{pod['metadata']['name']}/eviction"
    lane.kubectl("create", f"--raw={path}", f"--filename={lab.folder}/eviction.json")
    started = time.monotonic()
    record = json.loads(night.communicate()[0])
    assert statuses(record) == {"v-1/app": "built"} and len(set(builders_of(record))) == 2
    assert time.monotonic() - started < 150


def test_a_whole_night_runs_from_the_cronjob_with_no_docker_engine(lab, lane, tmp_path_factory):
    lab.cells(1, 2)
    lane.check("test -s /token", gpus=1)
    lab.save()
    package = tmp_path_factory.mktemp("package")
    for part in ("nightly", "configurations", "dockerfiles", "workflows", "kubernetes"):
        shutil.copytree(ROOT / part, package / part, ignore=shutil.ignore_patterns("__pycache__"))
    for part in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / part, package)
    base, build = prebuilt.go_online(lab.box, bases.bare(lab.box, "trixie"))
    image = f"{lab.registry}/runner:1"
    options = [f"--build-arg=BASE={base}", f"--secret=id=pip-conf,src={build['secrets']['pip-conf']['file']}"]
    options += [
        f"--build-context=package={package}",
        "--network=host",
        "--provenance=false",
        "--push",
        f"--tag={image}",
    ]
    lab.box.docker("buildx", "build", f"--file={ROOT}/kubernetes/Dockerfile", *options, str(lab.folder))

    cronjob, *roles = yaml.safe_load_all((ROOT / "kubernetes/cronjob.yml").read_text())
    pod = cronjob["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    pod["hostNetwork"] = True  # the sandbox's services are on the nodes' loopback
    pod["containers"][0]["image"] = image
    pod["containers"][0]["env"][0]["value"] = f"replicas=2,image={builder_pod.image(lab.box)}"
    lab.write("cronjob.yml", yaml.safe_dump_all([cronjob, *roles]))
    lane.kubectl("create", "secret", "docker-registry", "registry-login", "--docker-username=a", "--docker-password=b")
    lane.kubectl("apply", f"--filename={lab.folder}/cronjob.yml")
    lane.kubectl("create", "job", "tonight", "--from=cronjob/nightly")

    def ending():
        time.sleep(2)
        return next(job for job in lane.get("jobs") if job["metadata"]["name"] == "tonight")["status"].get("conditions")

    assert wait_until(ending, 600)[0]["type"] == "SuccessCriteriaMet", lane.kubectl("logs", "job/tonight")
    log = lane.kubectl("logs", "job/tonight")
    assert {"v-1", "v-2"} <= set(lab.public_tags("app")) and "works passed" in log
    assert len({line.rpartition(" ")[2] for line in log.splitlines() if "building on nightly/" in line}) == 2
