"""A real Slurm with Apptainer. Its two nodes have four GPUs each, of two types, which are only names."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sandbox.box import Sandbox
from sandbox.host import debian, programs
from sandbox.services.namespace import Namespace

_PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "munge", "libmunge2")
_LIBRARIES = ("libhwloc15", "libnuma1")
_HOSTS = {"login": "10.210.0.9", "node0": "10.210.0.10", "node1": "10.210.0.11"}
_SETTINGS = """\
ClusterName=sandbox
SlurmctldHost=login
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile=/run/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
DefMemPerCPU=500
GresTypes=gpu,lscratch
NodeName=node[0-1] Port=[6900-6901] CPUs=8 RealMemory=8000 Gres=gpu:a100:2,gpu:h100:2,lscratch:100
PartitionName=main Nodes=ALL Default=YES MaxTime=120
"""
_RESOURCES = """\
Name=gpu Type=a100 File=/run/gpu[0-1]
Name=gpu Type=h100 File=/run/gpu[2-3]
Name=lscratch Count=100 Flags=CountOnly
"""


@dataclass(frozen=True)
class Slurm:
    inside: Namespace
    env: dict[str, str]
    """Variables with which Slurm's commands reach it from outside."""


@contextmanager
def serve(folder: Path, box: Sandbox) -> Iterator[Slurm]:
    """Yields a cluster whose nodes reach the sandbox's registry and share this machine's files."""
    packages = debian.unpacked(*_PACKAGES, *_LIBRARIES)
    path = f"{os.environ['PATH']}:{programs.from_conda('apptainer=1.4.5')}"
    with Namespace(folder, {"PATH": path}) as inside:
        for part in ("etc/slurm", "usr/sbin", "state", "bin", "spool-node0", "spool-node1"):
            (folder / part).mkdir(parents=True)
        (folder / "etc/slurm/slurm.conf").write_text(_SETTINGS.format(folder=folder))
        (folder / "etc/slurm/gres.conf").write_text(_RESOURCES)
        hosts = {"localhost": "127.0.0.1", **_HOSTS}
        (folder / "etc/hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        for daemon in ("slurmctld", "slurmd", "slurmstepd"):  # each acts by the name that it is called by
            (folder / "usr/sbin" / daemon).symlink_to(f"{daemon}-wlm")
        # Slurm has its paths compiled in. It names a GPU to a job only if that has a device file.
        inside.sh(f"""
            mount -t overlay none -o lowerdir={folder}/usr:{packages}/usr:/usr /usr
            mount -t overlay none -o lowerdir={folder}/etc:/etc /etc
            hostname login
            for address in {" ".join(_HOSTS.values())}; do ip address add $address/32 dev lo; done
            for gpu in 0 1 2 3; do mknod /run/gpu$gpu c 1 3; done
            mkdir /run/munge && mungekey --create --keyfile=/run/munge/key
        """)
        inside.start("munged", "munged --foreground --key-file=/run/munge/key --seed-file=/run/munge/seed")
        inside.wait_until("munge --no-input")
        inside.start("slurmctld", "slurmctld -D")
        for node in ("node0", "node1"):
            inside.start(node, f"unshare --uts sh -c 'hostname {node}; exec slurmd -D -N {node}'")
        inside.wait_until("test $(sinfo --noheader --Node --states=idle --responding | grep -c 'idle *$') = 2")
        inside.let_in(box.registry)

        for command in ("sbatch", "srun", "squeue", "scancel", "scontrol"):
            enter = f'{shlex.join(inside.inside)} env --chdir="$PWD" PATH={path}'
            (folder / "bin" / command).write_text(f'#!/bin/sh\nexec {enter} HOME={folder} {command} "$@"\n')
            (folder / "bin" / command).chmod(0o755)
        yield Slurm(inside, {"PATH": f"{folder}/bin:{box.env['PATH']}"})
