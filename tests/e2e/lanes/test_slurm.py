"""A lane's options and its converted images, on a real Slurm with Apptainer."""

import pytest

from tests.helpers.clusters import OnSlurm
from tests.helpers.lab import wait_until


@pytest.fixture
def lane(lab, slurm):
    return OnSlurm(lab, slurm)


@pytest.mark.parametrize(
    ("options", "resources", "devices"),
    [
        (["--gres=lscratch:10"], ["lscratch:10", "gpu:2"], "0,1"),
        (["--gres=gpu:h100:1,lscratch:5", "--ntasks-per-node=1", "-N", "1"], ["lscratch:5", "gpu:h100:2"], "2,3"),
        (["--gpus-per-node h100:1"], ["gpu:h100:2"], "2,3"),
    ],
)
def test_options_choose_the_kind_of_gpu_and_the_check_their_count(lab, lane, options, resources, devices):
    lane.lane["slurm"]["options"] += options
    lane.check('echo "has [$CUDA_VISIBLE_DEVICES]"; sleep 2', gpus=2)
    night = lab.start("build")
    (job,) = wait_until(lane.jobs)
    asked = lane.slurm("squeue", "--noheader", f"--jobs={job}", "--format=%b")
    assert asked.strip().replace("gres:", "").split(",") == resources
    assert night.wait() == 0 and f"has [{devices}]" in lane.log()


@pytest.mark.parametrize("option", ["--ntasks-per-node=4", "--nodes=2"])
def test_an_option_that_changes_the_checks_meaning_is_refused_before_the_compile(lab, lane, option):
    lane.lane["slurm"]["options"].append(option)
    lane.check("true", **{"allow-skip": True})
    assert f"the lane there cannot give sbatch {option}" in lab.run("build", code=2).stderr
    assert f"cannot give sbatch {option}" in lab.run("doctor", code=2).stdout
    assert not lab.tags("app")


def test_an_image_is_converted_once_and_in_the_lanes_folder_which_prune_clears(lab, lane, slurm):
    for name in ("one", "two"):
        lane.check("true", name)
    digest = lab.night()["images"][0]["digest"]
    (converted,) = lab.folder.glob("shared/images-*/*.sif")
    made = converted.stat()
    lane.check("true", "three")
    lab.night()
    assert converted.stem == digest.partition(":")[2]
    assert (converted.stat().st_ino, converted.stat().st_mtime) == (made.st_ino, made.st_mtime)
    assert not [path for path in slurm.inside.folder.glob(".apptainer/cache/**/*") if path.is_file()]

    lab.app["checks"] = {"one": lab.app["checks"]["one"]}
    lab.up.commit({"version.txt": "2.0"})
    newest = lab.night()["images"][0]["digest"].partition(":")[2]
    lab.run("prune", "--keep-last", "5", "--yes")
    assert sorted(path.name for path in converted.parent.iterdir()) == [f"{newest}.sif", f"{newest}.sif.lock"]
