"""Wheels as sources: chosen as pip would, held and bisected by version, and the quick start on real torch."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from datetime import UTC, datetime, timedelta

import pytest

from nightly.config.lock import Lock
from nightly.config.model import Source
from nightly.resolve.checkout import check_out
from nightly.resolve.lock import followers, with_sources
from sandbox.fakes import httpd, wheel_index
from sandbox.images import bases
from tests.helpers.forge import models

TARGET = {"python": "3.12", "platform": "manylinux_2_28_x86_64"}
TAG = "cp312-cp312-manylinux_2_28_x86_64"


@pytest.fixture
def index():
    with wheel_index.serve() as served:
        yield served


@pytest.fixture
def publish(index, tmp_path):
    def publish(project, version, *requires, tag=TAG, channel="cu130", commit=None, version_file=""):
        path = tmp_path / "wheels" / channel / f"{project}-{version}-{tag}.whl"
        path.parent.mkdir(parents=True, exist_ok=True)
        fields = ["Metadata-Version: 2.1", f"Name: {project}", f"Version: {version}"]
        fields += [f"Project-URL: Repository, https://github.com/acme/{project}"]
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            info = f"{project}-{version}.dist-info"
            archive.writestr(f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {one}" for one in requires]))
            archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
            archive.writestr(f"{project}/version.py", f"git_version = '{commit}'\n" if commit else version_file)
        index.add(path, channel)
        return path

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


def resolved(refs=None, day=3, checkouts=None, **sources):
    night = Lock.at(datetime(2026, 1, day, 5, tzinfo=UTC))
    return with_sources(night, models(**sources), refs or {}, checkouts=checkouts)


def files(lock):
    assert not lock.errors
    return {source.file for source in lock.sources.values()}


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


def test_a_listing_that_cuts_the_text_of_its_links_hides_no_wheel(index, publish, tmp_path):
    publish("torch", "1", tag="py3-none-any")
    publish_day(publish, 2)
    index.rewrite_page = lambda page: re.sub(">([^<]{47})[^<]{4,}</a>", r">\1..&gt;</a>", page)  # as nginx does
    lock = resolved(**sources(index.url(), "torch", "triton"))
    assert files(lock) == pip_takes(index, tmp_path, "torch")
    assert versions(lock)["torch"] == "2.15.0.dev20260102+cu130"


def test_a_bare_plus_in_a_link_is_sent_escaped(index, publish, tmp_path):
    publish("lib", "1+cu130")
    index.rewrite_page = lambda page: page.replace("%2B", "+")
    source = sources(index.url(), "lib")["lib"]
    folder = check_out(Source.model_validate(source), resolved(lib=source).sources["lib"], tmp_path / "ours")
    assert {path.name for path in folder.glob("*.whl")} == pip_takes(index, tmp_path, "lib")


@pytest.mark.parametrize("fault", ["no size", "only the first range", "ranges refused"])
def test_a_server_that_is_bad_at_ranges_gives_the_whole_file(index, publish, tmp_path, fault):
    path = publish("lib", "1", commit="ab" * 20)

    def spoil(request, answer):
        if answer.status == 206 and fault == "no size":
            answer.headers["Content-Range"] = re.sub(r"\d+$", "*", answer.headers["Content-Range"])
        elif answer.status == 206 and fault == "ranges refused":
            return httpd.Answer(416)
        elif answer.status == 206 and request.headers["Range"] != "bytes=0-0":
            return httpd.Answer(200, path.read_bytes())
        return answer

    index.rewrite_answer = spoil
    lock = resolved(**sources(index.url(), "lib"))
    assert files(lock) == pip_takes(index, tmp_path, "lib")
    assert lock.sources["lib"].upstream_commit == "ab" * 20


def test_only_the_wheels_that_can_matter_are_read(index, publish, tmp_path):
    for day in range(1, 7):
        publish_day(publish, day, vision=day < 6)
        publish("torchaudio", f"2.11.0.dev2026010{day}", "torch")
    names = ("torch", "triton", "torchaudio", "torchvision")
    expected = pip_takes(index, tmp_path, *names)
    next(tmp_path.glob("wheels/*/torchvision-*dev20260102*")).unlink()  # a dead link
    index.asked.clear()
    assert files(resolved(**sources(index.url(), *names))) == expected
    assert set(index.asked) - expected == {f"torch-2.15.0.dev20260106+cu130-{TAG}.whl"}


def test_an_old_file_with_an_invalid_name_is_passed_over(index, publish, tmp_path):
    for name in ("lib-0.1-first-py3-none-any.whl", "lib-0.2_x-py3-none-any.whl", "lib-latest-py3-none-any.whl"):
        (tmp_path / name).write_text("old")
        index.add(tmp_path / name)
    publish("lib", "1")
    assert files(resolved(**sources(index.url(), "lib"))) == pip_takes(index, tmp_path, "lib")


@pytest.mark.parametrize("marker", ['platform_machine ~= "x"', '"a" ~= "b"', '"gpu" in extras'])
def test_a_requirement_with_an_odd_marker_is_passed_over(index, publish, marker):
    publish("lib", "1", f"dep==1; {marker}", f"other; {marker}")
    publish("dep", "2")
    assert versions(resolved(**sources(index.url(), "lib", "dep"))) == {"lib": "1", "dep": "2"}


def test_a_wheel_with_an_invalid_requirement_is_passed_over_with_a_warning(index, publish):
    publish("lib", "2", "dep >= one")
    assert "a requirement in it is invalid" in resolved(**sources(index.url(), "lib")).errors["lib"]
    publish("lib", "1")
    lock = resolved(**sources(index.url(), "lib"))
    assert versions(lock) == {"lib": "1"}
    assert [warning.partition(",")[0] for warning in lock.warnings] == [f"lib: lib-2-{TAG}.whl is passed over"]


def test_a_huge_version_file_is_not_read(index, publish):
    publish("lib", "1", version_file="#" * 60_000_000)
    resolved(**sources(index.url(), "absent"))  # which imports what is needed
    tracemalloc.start()
    lock = resolved(**sources(index.url(), "lib"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert versions(lock) == {"lib": "1"} and peak < 20e6


def test_a_source_that_names_the_pinned_project_by_its_old_name_is_refused(index, publish, tmp_path):
    publish_day(publish, 1)
    publish("pytorch_triton", "3.5.0+git00000001")
    assert not any(name.startswith("pytorch_triton") for name in pip_takes(index, tmp_path, "torch"))
    error = resolved(**sources(index.url(), "torch", "pytorch-triton")).errors["pytorch-triton"]
    assert "requires triton==3.9.0+git00000000, and not pytorch-triton; write `pypi: triton`" in error
    assert versions(resolved(**sources(index.url(), "torch", "torchvision"))).keys() == {"torch", "torchvision"}


def test_a_slash_after_the_index_parts_no_wheels(index, publish, tmp_path):
    publish_day(publish, 1)
    publish_day(publish, 2, vision=False)
    both = sources(index.url(), "torch", "triton") | sources(index.url() + "/", "torchvision")
    assert files(resolved(**both)) == pip_takes(index, tmp_path, *both)
    assert followers(models(**both), "torch") == ["triton", "torchvision"]


def test_without_hashes_each_file_is_downloaded_once_unless_it_is_overwritten(index, publish, tmp_path):
    index.gives_hashes = False
    publish("lib", "1")
    path = publish("lib", "2")
    source = sources(index.url(), "lib")["lib"]

    def night():
        locked = resolved(lib=source, checkouts=tmp_path / "sources").sources["lib"]
        return (check_out(Source.model_validate(source), locked, tmp_path / "sources/lib") / path.name).read_bytes()

    assert night() == night() == path.read_bytes()
    assert index.downloaded == [path.name]
    publish("lib", "2", commit="ab" * 20)
    assert night() == path.read_bytes()
    assert index.downloaded == [path.name] * 2


def test_wheels_that_have_stopped_arriving_are_marked(index, publish, tmp_path):
    publish_day(publish, 1)
    wanted = sources(index.url(), "torch", "triton")
    assert not resolved(day=8, **wanted).warnings
    assert not resolved({"torch": "2.15.0.dev20260101"}, day=31, **wanted).warnings
    old = resolved(day=31, **wanted)
    assert "of 2026-01-01" in old.sources["torch"].stalled
    assert old.warnings == [f"torch: {old.sources['torch'].stalled}"]

    publish("torch", "2.16.0", tag="cp313-cp313-manylinux_2_28_x86_64")
    assert not resolved(**wanted).warnings
    publish("torch", "2.16.0", tag="cp312-cp312-manylinux_2_34_x86_64")
    behind = resolved(**wanted)
    assert files(behind) == pip_takes(index, tmp_path, "torch")
    assert "manylinux_2_34_x86_64.whl is too new for manylinux_2_28_x86_64" in behind.warnings[0]
    assert behind.sources["torch"].stalled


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


def test_a_hold_lasts_when_its_wheels_leave_the_index(lab, index, publish):
    use_wheels(lab, index, "cu130")
    lab.config["recover"] = {"hold": "7d"}
    lab.app["checks"] = {"works": {"run": "ls /wheels/torch-*dev20260101*"}}
    publish_day(publish, 1)
    (good,) = lab.night()["images"]
    publish_day(publish, 2)
    index.remove("*dev20260101*")
    for _ in range(2):
        shutil.rmtree(lab.folder / ".nightly")
        (image,) = lab.night()["images"]
        assert image["digest"] == good["digest"] and {"torch", "torchvision"} <= image["held"].keys()


def test_a_cell_whose_wheels_have_stopped_is_stale_and_the_webhook_hears_it_once(lab, index, publish):
    def night(days_ago):
        return lab.json("build", "--date", (datetime.now(UTC) - timedelta(days=days_ago)).isoformat())

    def hear(request):
        heard.extend(event["event"] for event in json.loads(request.body)["events"])
        return httpd.Answer()

    lab.config["sources"] = sources(index.url(), "up")
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up / /\n")
    publish("up", f"1.dev{datetime.now(UTC) - timedelta(days=9):%Y%m%d}")
    heard = []
    with httpd.serve(hear) as address:
        lab.config["notify"] = {"url": f"http://{address}"}
        assert not night(5)["warnings"]
        lab.run("status", "--max-age", "6d")
        for days_ago in (1, 0):
            assert "the newest wheel of up that fits is 1.dev" in night(days_ago)["warnings"][0]
    assert heard == ["stalled"]
    assert "v-1 no longer gets new wheels" in lab.run("status", "--max-age", "6d", code=1).stdout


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
