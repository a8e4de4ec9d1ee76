"""gzip against zstd, on an image of the real torch wheel."""

import json
import os
import re
import shutil
from pathlib import Path

from nightly.registry.repository import Repository
from sandbox import Sandbox
from sandbox.bench import cli
from sandbox.bench.report import megabytes, table
from sandbox.host.process import run
from sandbox.images import bases
from sandbox.services.engine import Engine

_DOCKERFILE = """\
FROM base
ARG COMPRESSION
ENV PYTHONPATH=/site
RUN --mount=source=wheels,target=/wheels for wheel in /wheels/*.whl; do python3 -m zipfile -e $wheel /site; done
"""


def measure(box: Sandbox, requirement: str) -> str:
    """Returns a table. The base image is on the pulling engine already, as it is on a cluster's nodes."""
    base, folder = bases.plain(box), box.folder / "compression"
    shutil.copytree(bases.wheels(requirement), folder / "context/wheels")
    (folder / "context/Dockerfile").write_text(_DOCKERFILE)
    rows = []
    with Engine(box.folder / "engines/cluster") as cluster:
        cluster.docker("pull", base)
        for day, compression in enumerate(("gzip", "zstd"), 1):
            config = {
                "registry": f"{box.registry}/compression",
                "images": {
                    "torch": {"context": "context", "bases": {"base": base}, "args": {"COMPRESSION": compression}}
                },
                "build": {"network": "none", "compression": compression},
            }
            os.sync()
            command = cli.command("build", folder, config, "--date", f"2026-01-0{day}T05:00:00Z")
            (image,) = json.loads(run(*command, env=box.env))["images"]
            log = Path(image["log"]).read_text()
            step = re.findall(r"^(#\d+) exporting to image", log, re.M)[0]
            push = float(re.findall(rf"^{step} DONE ([\d.]+)s", log, re.M)[-1])
            repository, _, digest = image["reference"].partition("@")
            layer = Repository(repository).existing(digest).fields["layers"][-1]["size"]
            times = (push, *_pull_and_run(cluster, image["reference"]))
            rows.append([compression, megabytes(layer), *(f"{seconds:.1f} s" for seconds in times)])
    wheel = next(file.name for file in (folder / "context/wheels").glob("torch-*"))
    return table([f"`{wheel}`", "layer", "compress and push", "pull and unpack", "pull to `import torch`"], rows)


def _pull_and_run(cluster: Engine, reference: str) -> tuple[float, float]:
    os.sync()
    pull = cli.timed(lambda: cluster.docker("pull", reference))
    start = cli.timed(
        lambda: cluster.docker("run", "--rm", "--network=none", reference, "python3", "-c", "import torch")
    )
    cluster.docker("image", "rm", reference)
    return pull, pull + start
