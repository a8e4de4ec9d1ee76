"""The examples of docs/cuda.md give the cells and the architectures that it says."""

import pytest
import yaml

from nightly.config.load import load
from nightly.plan.planner import Planner
from tests.helpers import ROOT
from tests.helpers.guides import blocks, follow, page, readers_env, section
from tests.helpers.lab import run

GUIDE = page("cuda.md")
WHEELS, SOURCE, ARCHITECTURES = (block.content for block in blocks(GUIDE, "yaml"))


@pytest.fixture
def plan(tmp_path):
    def of(text):
        (tmp_path / "nightly.yml").write_text(text)
        return Planner(load([tmp_path / "nightly.yml"]), tmp_path / "state").offline()

    return of


@pytest.mark.parametrize(
    ("text", "cell", "base"),
    [
        (WHEELS, "wheels-cu134", "nvidia/cuda:13.4.2-devel-ubuntu24.04"),
        (SOURCE, "base-cuda13.4.3-ubuntu24.04", "nvidia/cuda:13.4.3-cudnn-devel-ubuntu24.04"),
    ],
    ids=["wheels", "source"],
)
def test_a_new_version_is_one_more_cell_on_bases_of_its_own(plan, text, cell, base):
    before, after = plan(f"extends: {yaml.safe_load(text)['extends']}"), plan(text)
    assert after.cell_names == before.cell_names | {cell}
    assert any(reference.endswith(base) for reference in after.base_references)


def test_every_compile_gets_the_two_architectures(plan):
    builds = [job.build for job in plan(ARCHITECTURES).jobs.values()]
    (wanted,) = {build.image.args["CUDA_ARCHS"] for build in builds if "CUDA_ARCHS" in build.image.args}
    listed = run(ROOT / "dockerfiles/common/cuda-archs.sh", wanted, input="sm_75\nsm_80\nsm_90\nsm_100\n")
    assert listed == "8.0+PTX;9.0a\n"


def test_the_new_cell_is_tried_without_a_real_tag(lab):
    lab.config["variants"] = yaml.safe_load(WHEELS)["variants"]
    lab.app["args"] = {"N": "${{ matrix.cuda }}"}
    lab.save()
    follow(section(GUIDE, "Add a CUDA version"), lab.folder, readers_env(lab.env))
    assert "new-cuda-wheels-cu134" in lab.public_tags("app")
    assert all(tag.startswith("new-cuda-wheels-cu134") for tag in lab.public_tags("app"))
