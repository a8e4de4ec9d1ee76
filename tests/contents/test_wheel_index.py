"""`export --index`, with real pip as the reader."""

import io
import re
import subprocess
import sys
import zipfile

import pytest

from nightly.contents.wheel_index import add_to_index
from nightly.support.errors import UsageError
from nightly.support.state import State
from tests.helpers.layers import layer


def wheel(name, version, content="", requires=()):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        metadata = [
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
            *map("Requires-Dist: {}".format, requires),
        ]
        texts = {"METADATA": "\n".join(metadata), "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", "RECORD": ""}
        for file, text in texts.items():
            archive.writestr(zipfile.ZipInfo(f"{name}-{version}.dist-info/{file}"), text)
        archive.writestr(zipfile.ZipInfo(f"{name}.py"), content)
    return {f"wheels/{name}/{name}-{version}-py3-none-any.whl": packed.getvalue()}


@pytest.fixture
def add(tmp_path):
    def add(night, files):
        added = add_to_index([layer(files)], "/wheels", night, tmp_path / "index", State(tmp_path / "state"))
        return [file.path for file in added]

    return add


@pytest.fixture
def pip_takes(tmp_path):
    def pip_takes(requirement):
        target = tmp_path / f"pip-{len(list(tmp_path.glob('pip-*')))}"
        command = ["install", "--quiet", "--disable-pip-version-check", "--no-compile", "--target", target]
        command += ["--index-url", (tmp_path / "index").as_uri(), requirement]
        subprocess.run([sys.executable, "-m", "pip", *command], env={"PIP_CONFIG_FILE": "/dev/null"}, check=True)
        return {file.stem: file.read_text() for file in target.glob("*.py")}

    return pip_takes


def test_pip_installs_the_newest_nights_wheel_with_what_it_requires(add, pip_takes):
    first = wheel("Fast_Ops", "1+gitf00", "old", ["dep==1"]) | wheel("dep", "1", "dep") | {"wheels/notes.txt": b""}
    assert add("26010105", first) == ["fast-ops/Fast_Ops-1+gitf00-py3-none-any.whl", "dep/dep-1-py3-none-any.whl"]
    assert len(add("26010305", wheel("Fast_Ops", "1+git0aa", "new", ["dep==1"]) | wheel("dep", "1", "dep"))) == 1
    add("26010205", wheel("Fast_Ops", "1+gitfff", "between"))
    assert pip_takes("fast-ops") == {"Fast_Ops": "new", "dep": "dep"}
    assert pip_takes("fast-ops==1+gitfff") == {"Fast_Ops": "between"}
    assert add("26010405", first) == []  # as after a revert
    assert pip_takes("fast-ops")["Fast_Ops"] == "old"


def test_another_build_of_a_version_is_preferred_and_replaces_no_file(add, pip_takes, tmp_path):
    (first,) = add("26010105", wheel("lib", "1", "first"))
    content = (tmp_path / "index" / first).read_bytes()
    assert add("26010805", wheel("lib", "1", "refreshed")) == ["lib/lib-1-2601080501-py3-none-any.whl"]
    assert add("26010905", wheel("lib", "1", "refreshed")) == []
    assert (tmp_path / "index" / first).read_bytes() == content
    assert pip_takes("lib") == {"lib": "refreshed"}


def test_an_index_that_is_there_loses_nothing(add, pip_takes, tmp_path):
    (tmp_path / "index/lib").mkdir(parents=True)
    (tmp_path / "index/lib/lib-0.9-py3-none-any.whl").write_bytes(*wheel("lib", "0.9", "theirs").values())
    (tmp_path / "index/lib/index.html").write_text('<a href="lib-0.8.tar.gz">lib-0.8.tar.gz</a>')
    with pytest.raises(UsageError, match=r"links to lib-0\.8\.tar\.gz, which a new page would lose"):
        add("26010105", wheel("lib", "1"))
    (tmp_path / "index/lib/index.html").unlink()
    add("26010105", wheel("lib", "1"))
    add("26010105", wheel("other", "1"))
    assert pip_takes("lib<1") == {"lib": "theirs"}
    assert re.findall('href="(.*?)"', (tmp_path / "index/index.html").read_text()) == ["lib/", "other/"]


def test_an_image_without_wheels_is_an_error_and_leaves_no_folder(add, tmp_path):
    with pytest.raises(UsageError, match="has no wheel in /wheels"):
        add("26010105", {"wheels/notes.txt": b""})
    assert not (tmp_path / "index").exists()
