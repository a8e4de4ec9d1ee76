import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from nightly.contents.layers import Layer
from nightly.support.errors import NightlyError
from nightly.support.state import State
from tests.helpers.layers import HardLink, Link, layer, listed

SITE = "opt/venv/lib/python3.12/site-packages"
STATUS = """\
Package: libc6
Status: install ok installed
Architecture: amd64
Multi-Arch: same
Version: 2.39-0ubuntu8
Description: GNU C Library
 Version: 0
 .
 Package: none

Package: libnccl2
Status: hold ok installed
Architecture: amd64
Version: 2.28.3-1+cuda13.0

Package: removed
Status: deinstall ok config-files
Architecture: all
Version: 1:1.0
"""


def dist(name, version, folder=SITE):
    return {f"{folder}/{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n\nVersion: 0\n"}


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / "state")


def test_python_packages_are_those_that_pip_lists(state):
    site = Path(sysconfig.get_path("purelib"))
    records = [path for name in ("METADATA", "PKG-INFO") for path in site.rglob(name)]
    files = {f"{SITE}/{path.relative_to(site)}": path.read_bytes() for path in records}
    command = [sys.executable, "-m", "pip", "list", "--format=json", "--disable-pip-version-check", "--path", site]
    expected = {f"{row['name']}={row['version']}" for row in json.loads(subprocess.check_output(command))}
    assert len(expected) > 20 and set(listed(state, layer(files))) == expected


def test_develop_installs_eggs_and_linked_records_count_as_they_do_for_pip(state):
    files = {f"{SITE}/tree.egg-link": "/src\n.", "src/tree.egg-info/PKG-INFO": "Name: tree\nVersion: 1\n"}
    files |= {f"{SITE}/zipped-2-py3.12.egg": b"PK", f"{SITE}/linked-3.dist-info": Link("/nix/store/linked")}
    files |= dist("deep", "4", "opt/pkgs/venv/lib/site-packages")
    assert listed(state, layer(files)) == ["deep=4", "linked=3", "tree=1", "zipped=2"]


def test_debian_packages_are_those_that_dpkg_lists(state):
    assert listed(state, layer({"./var/lib/dpkg/status": STATUS})) == [
        "libc6=2.39-0ubuntu8",
        "libnccl2=2.28.3-1+cuda13.0",
    ]
    if shutil.which("dpkg-query"):  # this machine's own, as a larger sample
        rows = subprocess.check_output(["dpkg-query", "-Wf=${db:Status-Status} ${Package}=${Version}\n"], text=True)
        expected = [row.split()[1] for row in rows.splitlines() if not row.startswith(("config-files", "not-inst"))]
        found = listed(state, layer({"var/lib/dpkg/status": Path("/var/lib/dpkg/status").read_bytes()}))
        assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("media_type", ["tar", "tar+gzip", "tar+zstd"])
def test_upper_layers_hide_packages_and_each_is_read_once(state, media_type):
    base = dist("numpy", "1") | dist("kept", "1") | {"var/lib/dpkg/status": STATUS}
    base |= dist("emptied", "1", "a/site-packages") | dist("replaced", "1", "b/site-packages")
    upper = dist("numpy", "2") | {f"{SITE}/.wh.numpy-1.dist-info": "", "var/lib/dpkg/status": STATUS.split("\n\n")[0]}
    upper |= dist("new", "1", "a/site-packages") | {"a/.wh..wh..opq": "", "b": Link("a")}
    reads = []
    layers = [layer(files, media_type, reads) for files in (base, upper)]
    for _ in range(2):
        assert listed(state, *layers) == ["libc6=2.39-0ubuntu8", "kept=1", "new=1", "numpy=2"]
    assert len(reads) == 2
    for file in (state.folder / "contents").glob("*.json"):
        file.write_text("damaged")
    assert "numpy=2" in listed(state, *layers)


def test_only_installed_python_packages_count(state):
    cached = dist("linked", "1", "root/.cache/uv/archive-v0/abc")
    files = cached | {f"{SITE}/linked-1.dist-info/METADATA": HardLink(*cached)} | dist("target", "1", "app")
    files |= dist("vendored", "1", f"{SITE}/setuptools/_vendor") | dist(
        "conda", "1", "opt/conda/pkgs/conda-1-py_0/site-packages"
    )
    files |= {"src/tree.egg-info/PKG-INFO": "Name: tree\nVersion: 1\n"}
    files |= {"usr/lib/python3/dist-packages/apt.egg-info": b"Name: apt\nVersion: 1\nAuthor: Ren\xe9\n"}
    assert listed(state, layer(files)) == ["apt=1", "linked=1", "target=1"]


def test_a_damaged_layer_is_an_error_and_is_not_remembered(state):
    whole = layer({"a": os.urandom(5000)})
    cut = Layer(whole.digest, 1000, whole.media_type, lambda: iter([next(whole.pieces())]))
    with pytest.raises(NightlyError, match="cannot read the layer"):
        listed(state, cut)
    assert not state.folder.exists()
