"""Wheels as sources: chosen as pip would, held and bisected by version, and the quick start on real torch."""

import json
import subprocess
import sys
import zipfile

import pytest
import yaml

from nightly.config.model import Source
from nightly.resolve.checkout import check_out
from sandbox import bases, prebuilt, wheel_index
from tests.forge import resolved
from tests.lab import statuses

TARGET = {"python": "3.12", "platform": "manylinux_2_28_x86_64"}
TAG = "cp312-cp312-manylinux_2_28_x86_64"


@pytest.fixture
def index():
    with wheel_index.serve() as served:
        yield served


@pytest.fixture
def publish(index, tmp_path):
    def publish(project, version, *requires, tag=TAG, channel="cu130", commit=None):
        path = tmp_path / "wheels" / channel / f"{project}-{version}-{tag}.whl"
        path.parent.mkdir(parents=True, exist_ok=True)
        fields = ["Metadata-Version: 2.1", f"Name: {project}", f"Version: {version}"]
        fields += [f"Project-URL: Repository, https://github.com/acme/{project}"]
        with zipfile.ZipFile(path, "w") as archive:
            info = f"{project}-{version}.dist-info"
            archive.writestr(f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {one}" for one in requires]))
            archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
            archive.writestr(f"{project}/version.py", f"git_version = '{commit}'\n" if commit else "")
        index.add(path, channel)

    return publish


def publish_day(publish, day, *, vision=True, channel="cu130"):
    triton = f"3.9.0+git{day // 10:08}"
    torch = f"2.15.0.dev202601{day:02}"
    needs_triton = f'triton=={triton}; platform_system == "Linux" and platform_machine == "x86_64"'
    publish("triton", triton, channel=channel)
    publish("torch", f"{torch}+{channel}", needs_triton, channel=channel, commit=f"{day:02}" * 20)
    if vision:
        publish("torchvision", f"0.30.0.dev202601{day:02}+{channel}", f"torch=={torch}", channel=channel)


def sources(index, *names, **more):
    return {name: {"pypi": name, "index": index, "pre": True, "wheel": TARGET, **more} for name in names}


def versions(lock):
    assert not lock.errors
    return {name: source.version for name, source in lock.sources.items()}


def pip_takes(index, tmp_path, *projects):
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(28, 16, -1)]
    platforms += ["--platform=manylinux2014_x86_64", "--platform=linux_x86_64"]
    command = ["--isolated", "download", "-q", "--pre", "--only-binary=:all:", "--python-version=3.12", *platforms]
    command += ["--index-url", index.url(), "--dest", tmp_path / "pip", "--disable-pip-version-check", *projects]
    subprocess.run([sys.executable, "-m", "pip", *command], env={"PIP_CONFIG_FILE": "/dev/null"}, check=True)
    return {path.name for path in (tmp_path / "pip").iterdir()}


def test_wheels_of_one_day_are_chosen_together_as_pip_chooses_them(index, publish, tmp_path):
    publish_day(publish, 9)
    publish_day(publish, 10, vision=False)
    lock = resolved(**sources(index.url(), "torch", "triton", "torchvision"))
    ours = {source.file for source in lock.sources.values()}
    assert ours == pip_takes(index, tmp_path, "torch", "triton", "torchvision")
    assert versions(lock)["torch"] == "2.15.0.dev20260109+cu130"
    assert "cannot go with 2.15.0.dev20260110+cu130" in lock.warnings[0]
    assert lock.sources["torch"].upstream_commit == "09" * 20
    assert lock.sources["triton"].upstream_commit == "00000000"


def test_the_file_for_the_images_python_and_platform_is_taken(index, publish, tmp_path):
    for tag in ("py3-none-any", "cp39-abi3-manylinux2014_x86_64", "cp312-cp312-manylinux_2_24_x86_64"):
        publish("lib", "1", tag=tag)
    for tag in ("cp313-cp313-linux_x86_64", "cp312-cp312-manylinux_2_34_x86_64", "cp312-cp312-manylinux_2_28_aarch64"):
        publish("lib", "2", tag=tag)
    index.takes_ranges = False
    source = sources(index.url(), "lib")["lib"]
    folder = check_out(Source.model_validate(source), resolved(lib=source).sources["lib"], tmp_path / "ours")
    assert {path.name for path in folder.glob("*.whl")} == pip_takes(index, tmp_path, "lib")


def test_an_ancient_wheel_that_pins_nothing_does_not_pass_for_a_match(index, publish):
    publish("torchvision", "0.2.0", "torch", tag="py3-none-any")
    publish_day(publish, 1)
    publish_day(publish, 2, vision=False)
    lock = resolved(**sources(index.url(), "torch", "torchvision"))
    assert versions(lock) == {"torch": "2.15.0.dev20260101+cu130", "torchvision": "0.30.0.dev20260101+cu130"}


def test_wheels_that_cannot_fit_fail_with_what_they_require(index, publish):
    publish_day(publish, 1)
    publish_day(publish, 2, vision=False)
    lock = resolved({"torch": "2.15.0.dev20260102"}, **sources(index.url(), "torch", "torchvision"))
    assert "which requires torch==2.15.0.dev20260101" in lock.errors["torch"]
    lock = resolved(**sources(index.url(), "torch", wheel=TARGET | {"python": "3.13"}))
    assert "no wheel of torch for Python 3.13 on manylinux_2_28_x86_64" in lock.errors["torch"]


def use_wheels(lab, index, *channels):
    lab.config["vars"] = {"nightly-index": index.url("${{ matrix.n }}")}
    lab.config["sources"] = sources("${{ vars.nightly-index }}", "torch", "triton", "torchvision")
    lab.cells(*channels)
    lab.app["sources"] = list(lab.config["sources"])
    copies = "".join(f"COPY --from={name} / /wheels/\n" for name in lab.app["sources"])
    lab.write("app/Dockerfile", f"FROM base\n{copies}")


def test_each_cell_takes_its_own_index_and_a_repair_keeps_to_it(lab, index, publish):
    for channel in ("cu130", "cpu"):
        publish_day(publish, 1, channel=channel)
        publish_day(publish, 2, channel=channel)
    use_wheels(lab, index, "cu130", "cpu")
    lab.app["tags"] = ["${{ cell }}-${{ date }}-${{ sources.torch.short }}"]

    def built(record, name):
        return sorted(image["inputs"]["sources"][name]["version"] for image in record["images"])

    assert built(lab.night(), "torch") == ["2.15.0.dev20260102+cpu", "2.15.0.dev20260102+cu130"]
    repaired = lab.json("build", "--night", "26010105", "--ref", "torch=2.15.0.dev20260101")
    assert built(repaired, "torchvision") == ["0.30.0.dev20260101+cpu", "0.30.0.dev20260101+cu130"]

    helpers = json.loads(lab.run("bake", "--cell", "v-cpu").stdout)["target"].values()
    assert sum("ADD --checksum=sha256:" in target.get("dockerfile-inline", "") for target in helpers) == 3


def test_a_broken_wheel_is_held_and_named_with_its_commits(lab, index, publish):
    use_wheels(lab, index, "cu130")
    lab.config["recover"] = {"hold": "7d", "bisect": True}
    lab.app["checks"] = {"works": {"run": "! ls /wheels/torch-*dev2026011[4-9]*"}}
    publish_day(publish, 9)
    lab.night()
    for day in range(12, 17):
        publish_day(publish, day)
    night = lab.night()
    (image,) = night["images"]
    assert image["inputs"]["sources"]["torchvision"]["version"] == "0.30.0.dev20260109+cu130"
    assert image["culprit"]["message"].startswith(
        "torch broke with the wheel 2.15.0.dev20260114+cu130, after 2.15.0.dev20260113+cu130 (commits 1313131..1414141)"
    )
    assert image["culprit"]["link"] == f"https://github.com/acme/torch/compare/{'13' * 20}...{'14' * 20}"
    assert any("torch is held at 2.15.0.dev20260109+cu130" in warning for warning in night["warnings"])

    (image,) = lab.night()["images"]  # the hold moves up to the last good wheel
    assert image["inputs"]["sources"]["torchvision"]["version"] == "0.30.0.dev20260113+cu130"
    moved = {source["source"]: source for source in lab.json("diff", "26010105", "26010305")["sources"]}
    assert moved["torch"]["compare"].endswith(f"{'09' * 20}...{'13' * 20}")


@pytest.mark.slow
def test_real_wheels_are_matched_by_reading_a_small_part_of_each(index):
    for wanted in ("torch==2.12.0", "torch==2.11.0", "torchvision==0.26.0", "triton==3.6.0", "triton==3.7.0"):
        (wheel,) = bases.wheels("--no-deps", wanted).glob("*.whl")
        index.add(wheel)
    target = TARGET | {"python": "{}.{}".format(*sys.version_info)}
    lock = resolved(**sources(index.url(), "torch", "triton", "torchvision", wheel=target))
    assert versions(lock) == {"torch": "2.11.0", "triton": "3.6.0", "torchvision": "0.26.0"}
    assert lock.sources["torch"].wheel.repository == "https://github.com/pytorch/pytorch"
    assert all(len(lock.sources[name].upstream_commit) == 40 for name in ("torch", "torchvision"))
    assert index.sent < 10e6


@pytest.mark.slow
def test_the_quick_start_goes_from_init_to_a_tagged_deepspeed_on_real_torch(box, index, tmp_path):
    (wheel,) = bases.wheels("--no-deps", "torch==2.13.0").glob("*.whl")
    index.add(wheel)
    here = prebuilt.settings(box)
    del here["variants"]
    here["vars"] |= {"nightly-index": index.url("${{ matrix.cuda }}"), "python": "3.11"}
    here["images"] = {"nightly-torch": {"sources": ["torch"]}}
    folder = tmp_path / "empty"
    folder.mkdir()

    def nightly(*arguments):
        command = [sys.executable, "-m", "nightly", *arguments]
        return subprocess.run(command, cwd=folder, env=box.env, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert "nightly build -c configurations/wheels.yml" in nightly("init")
    (folder / "here.yml").write_text(yaml.safe_dump(here))
    files = ["-c", "configurations/wheels.yml", "-c", "configurations/no-gpu.yml", "-c", "here.yml"]
    record = json.loads(nightly("build", *files, "--json"))
    assert set(statuses(record).values()) == {"built"}
    extras = record["images"][1]
    assert [check["status"] for check in extras["checks"]] == ["passed", "passed", "skipped"]
    commit = box.docker(
        "run", "--rm", extras["tags"][-1], "python", "-c", "import torch; print(torch.version.git_version)"
    )
    assert commit.strip() == record["lock"]["sources"]["torch"]["wheel"]["commit"]
