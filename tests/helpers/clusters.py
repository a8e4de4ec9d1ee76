"""Points a lab's lane `there` at a Docker engine, at Kubernetes or at Slurm."""

from sandbox.host.process import run
from tests.helpers import ROOT

ROLE = ROOT / "kubernetes/role.yml"


class OnDocker:
    def __init__(self, lab):
        self.lab = lab
        self.lane = lab.config.setdefault("lanes", {}).setdefault("there", {})

    def check(self, run, name="works", kind="checks", **settings):
        self.lab.app.setdefault(kind, {})[name] = {"run": run, "lane": "there", **settings}

    def log(self, name="works"):
        return "".join(path.read_text() for path in self.lab.folder.glob(f".nightly/logs/*/*/*-{name}.log"))

    def jobs(self):
        return self.lab.box.docker("ps", "--quiet", "--filter=label=nightly.owner").split()


class OnKubernetes(OnDocker):
    """In a namespace of its own, with no more than the shipped Role."""

    def __init__(self, lab, cluster):
        super().__init__(lab)
        self.cluster, self.lane["kubernetes"] = cluster, {}
        cluster.kubectl("create", "namespace", lab.name)
        self.kubectl("apply", "--filename", ROLE)
        lab.env |= cluster.env | {"KUBECONFIG": str(cluster.login(lab.name, "nightly"))}
        lab.prefix = cluster.inside.in_network

    def kubectl(self, *arguments):
        return self.cluster.kubectl(f"--namespace={self.lab.name}", *arguments)

    def get(self, kinds):
        return self.cluster.get(kinds, f"--namespace={self.lab.name}")

    def jobs(self):
        return [job["metadata"]["name"] for job in self.get("jobs")]

    def disturb(self, node):
        (pod,) = [pod["metadata"]["name"] for pod in self.get("pods") if pod["spec"]["hostname"].endswith(f"-{node}")]
        self.kubectl("delete", "pod", pod, "--wait=false")

    def fill_the_queue(self):
        self.lab.write("job.yml", "spec: {template: {spec: {nodeSelector: {pool: none}}}}")
        self.lane["kubernetes"]["template"] = "job.yml"
        return "didn't match Pod's node affinity"


class OnSlurm(OnDocker):
    def __init__(self, lab, cluster):
        super().__init__(lab)
        self.lane["slurm"] = {"folder": "shared", "options": [f"--comment={lab.name}"]}
        lab.env |= cluster.env

    def slurm(self, *command):
        return run(*command, env=self.lab.env)

    def jobs(self):
        rows = self.slurm("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%A %k").splitlines()
        return [row.split()[0] for row in rows if row.endswith(self.lab.name)]

    def disturb(self, node):
        self.slurm("scontrol", "update", f"NodeName=node{node}", "State=DOWN", "Reason=test")
        self.slurm("scontrol", "update", f"NodeName=node{node}", "State=IDLE")

    def fill_the_queue(self):
        self.lane["slurm"]["options"].append("--hold")
        return "JobHeldUser"
