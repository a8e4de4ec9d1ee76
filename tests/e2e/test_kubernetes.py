"""Templates, quotas, builders in pods and the CronJob, on a real cluster."""

import json
import shutil
import time
from pathlib import Path

import pytest
import yaml

from sandbox import bases, builder_pod, prebuilt
from sandbox.faults import FaultyRegistry
from sandbox.process import run
from tests.clusters import OnKubernetes
from tests.lab import NO_ENGINE, statuses, wait_until
from tests.sharded import use_shards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
ROOT = Path(__file__).parents[2]


@pytest.fixture
def lane(lab, kubernetes):
    made = OnKubernetes(lab, kubernetes)
    yield made
    made.kubectl("delete", "namespace", lab.name, "--wait=false")


def use_template(lab, lane, text):
    lab.write("job.yml", text)
    lane.lane["kubernetes"]["template"] = "job.yml"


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
    (job,) = wait_until(lambda: lane.get("jobs"))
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

    def create(replicas, delay=0):
        options = f"--driver-opt=image={builder_pod.image(lab.box, delay)},replicas={replicas},namespace={lab.name}"
        command = ["docker", "buildx", "create", "--name=pods", "--driver=kubernetes", options]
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
