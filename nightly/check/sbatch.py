"""Joins a lane's `options` with what a check needs of sbatch. People copy those from the header of a batch script."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from nightly.support.errors import UsageError

_SHORT = {
    "N": "nodes",
    "n": "ntasks",
    "G": "gpus",
    "M": "clusters",
    "t": "time",
    "J": "job-name",
    "a": "array",
    "o": "output",
    "e": "error",
    "i": "input",
    "D": "chdir",
    "W": "wait",
    "Q": "quiet",
}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "workdir": "chdir"}
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_ONE_TASK = "the command runs once on each node, so start further processes from it, as torchrun does"
_OWNED = {
    "nodes": "give the check `nodes` instead",
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu", "array"), _ONE_TASK),
    **dict.fromkeys(("export", "export-file", "get-user-env"), "give the check `env` instead"),
    **dict.fromkeys(("output", "error", "input"), "`nightly logs` shows a check's output"),
    **dict.fromkeys(("job-name", "chdir"), "nightly finds a job again by its name and folder"),
    **dict.fromkeys(("wait", "wrap", "quiet", "test-only", "requeue"), "nightly follows and repeats its jobs itself"),
}
_READ = {*_OWNED, *_GPU_COUNTS, "gres", "clusters", "time"}
# sbatch takes these variables for options, and so do we.
VARIABLES = {
    **{f"SBATCH_{name.upper().replace('-', '_')}": name for name in ("gres", *_GPU_COUNTS, "clusters")},
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_WAIT": "wait",
    "SBATCH_ERROR": "error",
    "SBATCH_REQUEUE": "requeue",
}


class _Option(NamedTuple):
    name: str  # the long one, if it is among those that we read
    value: str
    words: list[str]


class Options:
    """A lane's options. A check's own `nodes` and `gpus` decide the counts, as in every lane."""

    def __init__(self, written: Sequence[str]) -> None:
        inherited = [f"--{name}={os.environ[key]}" for key, name in VARIABLES.items() if key in os.environ]
        self._options = _parsed([*inherited, *written])

    def _values(self, *names: str) -> list[str]:
        return [option.value for option in self._options if option.name in names]

    @property
    def limits_time(self) -> bool:
        """Whether the user has chosen the job's time limit."""
        return bool(self._values("time"))

    @property
    def cluster(self) -> list[str]:
        """The option with which squeue and scancel ask the cluster that sbatch was sent to."""
        return [f"--clusters={name}" for name in self._values("clusters")[-1:]]

    def refuse_conflicts(self, lane: str, nodes: int) -> None:
        """Raises UsageError for an option that would change what a check on so many nodes means."""
        agreeing = {"nodes": str(nodes), "ntasks": str(nodes), "ntasks-per-node": "1"}
        for name, value, words in self._options:
            refusal = f"the lane {lane} cannot give sbatch {' '.join(words)}"
            if name in _OWNED and agreeing.get(name) != value:
                raise UsageError(f"{refusal}: {_OWNED[name]}. Take that option out")
            if name == "clusters" and (value == "all" or "," in value):
                raise UsageError(f"{refusal}: name one cluster, whose nodes share the lane's `folder`")

    def for_job(self, nodes: int, gpus: int) -> list[str]:
        """All the options that ask for nodes and GPUs, and then the user's others."""
        resources = []
        kinds = [_kind(value) for value in self._values(*_GPU_COUNTS)]
        for resource in ",".join(self._values("gres")).split(","):
            name, _, rest = re.sub("^gres[:/]", "", resource).partition(":")
            if name == "gpu":
                kinds.append(_kind(rest))
            elif name.lower() not in ("", "none"):
                resources.append(resource)
        if gpus:
            resources.append(":".join(["gpu", *[kind for kind in kinds if kind][-1:], str(gpus)]))
        words = [f"--nodes={nodes}", "--ntasks-per-node=1"]
        if resources:
            words.append(f"--gres={','.join(resources)}")
        for option in self._options:
            if option.name not in (*_OWNED, *_GPU_COUNTS, "gres"):
                words += option.words
        return words


def _kind(request: str) -> str:
    """The type of GPU in `a100:2` or `a100`. A bare count has none."""
    first = request.partition(":")[0]
    return "" if first.isdigit() else first


def _parsed(written: Sequence[str]) -> list[_Option]:
    """Reads `--nodes=2`, `--nodes 2`, `-N2` and `-N 2` alike, whether as one entry of the list or as two."""
    groups: list[list[str]] = []
    for entry in written:
        for word in _words(entry):
            if word.startswith("-") or not groups:
                groups.append([])
            groups[-1].append(word)
    options = []
    for words in groups:
        if words[0].startswith("--"):
            name, _, value = words[0][2:].partition("=")
        else:
            name, value = _SHORT.get(words[0][1:2], ""), words[0][2:]
        options.append(_Option(_spelt_out(name), value or " ".join(words[1:]), words))
    return options


def _words(entry: str) -> list[str]:
    """An entry is one word, as in `--comment=two words`, unless a space follows the option's name."""
    try:
        return shlex.split(entry) if re.match(r"-[\w-]+\s", entry) else [entry]
    except ValueError:
        raise UsageError(f"a quote is left open in the Slurm option {entry}") from None


def _spelt_out(name: str) -> str:
    """sbatch takes the start of a name for the whole."""
    longer = [known for known in _READ if known.startswith(name)]
    return longer[0] if len(longer) == 1 else _ALIASES.get(name, name)
