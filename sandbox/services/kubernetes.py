"""A real Kubernetes. Its two nodes have eight GPUs each, which are only numbers."""

import json
import os
import secrets
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandbox.box import Sandbox
from sandbox.host import containers, debian, programs
from sandbox.host.process import run
from sandbox.images import bases
from sandbox.services.namespace import Namespace

GATEWAY = "10.220.0.9"  # where a pod finds what `Namespace.let_in` has let in
_API = "10.221.0.1"  # the address that pods are told; with no kube-proxy, the server itself has it
_NODES = ("node0", "node1")
_PROGRAMS = (*(f"kubernetes-{part}=1.34.3" for part in ("server", "node", "client")), "etcd")
# The kubelet sets these for the whole machine, so it is shown copies.
_KERNEL_OPTIONS = (
    *("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"),
    *("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"),
)


@dataclass(frozen=True)
class Kubernetes:
    inside: Namespace
    env: dict[str, str]
    """Variables with which a program that runs `inside.in_network` is the administrator."""

    def kubectl(self, *arguments: str | Path) -> str:
        return run(*self.inside.in_network, "kubectl", *arguments, env=os.environ | self.env)

    def get(self, *arguments: str) -> list[Any]:
        return list(json.loads(self.kubectl("get", *arguments, "--output=json"))["items"])

    def login(self, namespace: str, account: str) -> Path:
        """Writes a kubeconfig of a service account."""
        token = self.kubectl("create", "token", account, f"--namespace={namespace}").strip()
        return _write_kubeconfig(self.inside.folder, namespace, token)


@contextmanager
def serve(folder: Path, box: Sandbox) -> Iterator[Kubernetes]:
    """Yields a cluster whose nodes reach the sandbox's registry and git server."""
    tools = programs.from_conda(*_PROGRAMS)
    plugins = debian.unpacked("containernetworking-plugins") / "usr/lib/cni"
    cgroup = containers.new_name()
    remove = f"find /sys/fs/cgroup/{cgroup} /sys/fs/cgroup/*/{cgroup} -depth -type d -delete 2>/dev/null"
    env = {
        "PATH": f"{tools}:{box.env['PATH']}",
        "KUBECONFIG": f"{folder}/default.json",
        "KUBECACHEDIR": f"{folder}/cache",
    }
    images = shlex.join(f"{folder}/{node}/containerd" for node in _NODES)
    with Namespace(folder, env, f"{remove}; sleep 1; {remove}; rm -rf {images}") as inside:
        inside.let_in(box.registry)
        inside.let_in(box.git)
        inside.sh(f"""
            for path in /var/lib /var/log; do
                mkdir -p .$path.upper .$path.work
                mount -t overlay none -o lowerdir=$path,upperdir=.$path.upper,workdir=.$path.work $path
            done
            mkdir -p /var/lib/kubelet /run/options
            for option in {" ".join(_KERNEL_OPTIONS)}; do
                cp /proc/sys/$option /run/options && mount --bind /run/options/${{option##*/}} /proc/sys/$option
            done
            ip address add {GATEWAY}/32 dev lo && ip address add {_API}/32 dev lo
        """)
        _start_control_plane(inside)
        pause = _pause_image(box)
        for number, node in enumerate(_NODES):
            _start_node(inside, number, node, f"{cgroup}/{node}", plugins, pause)
        for node in _NODES:
            gpus = shlex.quote(
                json.dumps({"status": {key: {"nvidia.com/gpu": 8} for key in ("capacity", "allocatable")}})
            )
            inside.wait_until(f"kubectl patch node {node} --subresource=status --patch={gpus}")
        inside.wait_until("kubectl wait nodes --all --for=condition=Ready && kubectl get serviceaccount default")
        yield Kubernetes(inside, env)


def _pause_image(box: Sandbox) -> str:
    """Each pod needs an image that does nothing."""
    with tempfile.TemporaryDirectory() as empty:
        return bases.extend(box, "base/pause:1", box.busybox(), 'ENTRYPOINT ["sleep", "1000000"]', Path(empty))


def _write_kubeconfig(folder: Path, namespace: str, token: str) -> Path:
    settings = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "me", "namespace": namespace}}],
        "clusters": [{"name": "sandbox", "cluster": {"server": f"https://{_API}", "certificate-authority": "tls.crt"}}],
        "users": [{"name": "me", "user": {"token": token}}],
    }
    path = folder / f"{namespace}.json"
    path.touch(0o600)
    path.write_text(json.dumps(settings))
    return path


def _start_control_plane(inside: Namespace) -> None:
    token = secrets.token_hex()
    (inside.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    _write_kubeconfig(inside.folder, "default", token)
    inside.sh(
        f"openssl req -x509 -noenc -subj /CN=sandbox -addext subjectAltName=IP:{_API} -keyout tls.key -out tls.crt"
    )
    inside.start("etcd", "etcd --data-dir=etcd --unsafe-no-fsync")
    options = [
        *("--etcd-servers=http://127.0.0.1:2379", "--secure-port=443", f"--advertise-address={GATEWAY}"),
        *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--service-cluster-ip-range=10.221.0.0/24"),
        *(
            "--allow-privileged",
            "--authorization-mode=RBAC",
            "--token-auth-file=tokens",
            "--kubelet-preferred-address-types=InternalIP",
        ),
        *(f"--service-account-{key}" for key in ("issuer=sandbox", "key-file=tls.key", "signing-key-file=tls.key")),
    ]
    inside.start("apiserver", f"kube-apiserver {' '.join(options)}")
    inside.wait_until("kubectl get --raw=/readyz")
    alone = "--kubeconfig=default.json --leader-elect=false --secure-port=0"
    inside.start("scheduler", f"kube-scheduler {alone}")
    inside.start(
        "controllers", f"kube-controller-manager {alone} --root-ca-file=tls.crt --flex-volume-plugin-dir=/run/flex"
    )


def _start_node(inside: Namespace, number: int, node: str, cgroup: str, plugins: Path, pause: str) -> None:
    folder, address = inside.folder / node, f"10.220.0.{10 + number}"
    (folder / "cni").mkdir(parents=True)
    addresses = {"type": "host-local", "subnet": f"10.222.{number}.0/24"}
    bridge = {"type": "bridge", "bridge": node, "isDefaultGateway": True, "ipam": addresses}
    (folder / "cni/net.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": node, "plugins": [bridge]}))
    runtime = [
        *("version = 2", f'root = "{folder}/containerd"', f'state = "/run/{node}"'),
        *('disabled_plugins = ["io.containerd.internal.v1.opt"]', "[grpc]", f'address = "/run/{node}.sock"'),
        *('[plugins."io.containerd.grpc.v1.cri"]', f'sandbox_image = "{pause}"', "restrict_oom_score_adj = true"),
        *('[plugins."io.containerd.grpc.v1.cri".cni]', f'bin_dir = "{plugins}"', f'conf_dir = "{folder}/cni"'),
    ]
    (folder / "containerd.toml").write_text("\n".join(runtime))
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": address,
        "containerRuntimeEndpoint": f"unix:///run/{node}.sock",
        "cgroupRoot": f"/{cgroup}",
        "podLogsDir": f"{folder}/logs",
        "volumePluginDir": "/run/flex",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "evictionHard": {"memory.available": "50Mi"},
        "imageGCHighThresholdPercent": 100,
        "healthzPort": 0,
        "resolvConf": "",
        **dict.fromkeys(("failSwapOn", "makeIPTablesUtilChains"), False),
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))
    inside.sh(f"""
        ip address add {address}/32 dev lo
        for root in $(findmnt -nl --types cgroup,cgroup2 --output TARGET); do mkdir -p $root/{cgroup}; done
    """)
    inside.start(f"{node}/containerd", f"containerd --config={folder}/containerd.toml")
    inside.wait_until(f"test -S /run/{node}.sock")
    places = f"--config={folder}/kubelet.json --root-dir={folder}/kubelet --cert-dir={folder}/pki"
    inside.start(
        f"{node}/kubelet", f"kubelet --kubeconfig=default.json {places} --hostname-override={node} --node-ip={address}"
    )
