"""Names the GPUs that a lane's job got, so that a project can compile for those alone."""

from collections import Counter
from pathlib import Path

_FILE = "gpus.csv"
# NVIDIA's hooks put nvidia-smi into a container that has GPUs. A lane works without it, so its failure is none.
LIST_GPUS = f'nvidia-smi --query-gpu=name,compute_cap --format=csv,noheader >"$NIGHTLY_OUT/{_FILE}" || :'


def describe_gpus(lane: str, out: Path) -> list[str]:
    """A line for each model, from what `LIST_GPUS` has left in a job's folder, on all its nodes."""
    models: Counter[tuple[str, str]] = Counter()
    for file in sorted(out.rglob(_FILE)):
        for line in file.read_text(errors="replace").splitlines():
            name, _, capability = line.rpartition(", ")
            if capability.replace(".", "", 1).isdigit():  # nvidia-smi prints its errors in the same place
                models[name, capability] += 1
    if not models:
        return [f"{lane} gave it GPUs that it cannot name, since nvidia-smi did not work there"]
    return [
        f"{lane} gave it {count} x {name}, compute capability {capability}"
        for (name, capability), count in models.items()
    ]
