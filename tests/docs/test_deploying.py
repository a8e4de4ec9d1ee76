"""Follows docs/deploying.md on real clusters, with a small image in place of torch."""

import pytest
import yaml

from tests.helpers.clusters import OnKubernetes, OnSlurm
from tests.helpers.guides import blocks, follow, page, readers_env, section

GUIDE = page("deploying.md")


@pytest.fixture
def trainer(lab):
    """The result of a night that has published the guide's image."""
    lab.write("trainer/python", '#!/bin/sh\ncat "$1"\n')
    lab.write("trainer/Dockerfile", "FROM base\nCOPY --chmod=755 python /bin/\nRUN echo 'tensor(42)' > /train.py\n")
    lab.config["variants"] = {"wheels": {"matrix": {"cuda": ["cu132"]}}}
    lab.config["images"] = {"trainer": {"context": "trainer", "bases": lab.app["bases"], "tags": lab.app["tags"]}}
    return lab.night()["images"][0]


def with_image(text):
    """A reader's shell keeps the variable that the page's first command sets."""
    return text.replace("```sh\n", f"```sh\n{blocks(GUIDE, 'sh')[0].content}")


def test_a_deployment_runs_the_digest_and_prune_hears_of_it(lab, trainer, kubernetes):
    cluster = OnKubernetes(lab, kubernetes)
    cluster.kubectl(
        "create", "rolebinding", "owner", "--clusterrole=cluster-admin", f"--serviceaccount={lab.name}:nightly"
    )
    text = section(GUIDE, "Kubernetes")
    shown = follow(with_image(text), lab.folder, readers_env(lab.env), lab.prefix)
    assert "wheels-cu132-26010105" in shown
    in_use = yaml.safe_load(blocks(text, "yaml")[0].content)["retention"]["in-use"].replace(" -A", "")
    assert trainer["digest"] in follow(f"```sh\n{in_use}\n```", lab.folder, lab.env, lab.prefix)
    cluster.kubectl("delete", "namespace", lab.name, "--wait=false")


def test_a_slurm_job_runs_it(lab, trainer, slurm):
    OnSlurm(lab, slurm)
    env = readers_env(lab.env) | {"APPTAINER_NO_HTTPS": "1"}
    assert "tensor(42)" in follow(with_image(section(GUIDE, "Slurm")), lab.folder, env)
