"""Packages and files read from layers, compared with pip and dpkg."""

import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tracemalloc
from pathlib import Path

import pytest
import zstandard

from nightly.contents.export import export
from nightly.contents.layers import Layer
from nightly.contents.packages import packages_in
from nightly.support.errors import NightlyError, UsageError
from nightly.support.state import State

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


class Link(str):
    kind = tarfile.SYMTYPE


class HardLink(str):
    kind = tarfile.LNKTYPE


def layer(files, media_type="tar+gzip", reads=None):
    """None stands for a folder."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member, data = tarfile.TarInfo(name), b""
            if content is None:
                member.type = tarfile.DIRTYPE
            elif isinstance(content, Link | HardLink):
                member.type, member.linkname = content.kind, str(content)
            else:
                data = content if isinstance(content, bytes) else content.encode()
                member.size, member.mode = len(data), 0o4755 if name.endswith(".sh") else 0o644
            archive.addfile(member, io.BytesIO(data))
    data = {"tar+gzip": gzip.compress, "tar+zstd": zstandard.compress, "tar": bytes}[media_type](packed.getvalue())

    def pieces():
        if reads is not None:
            reads.append(next(iter(files)))
        return (data[start : start + 1000] for start in range(0, len(data), 1000))

    return Layer(hashlib.sha256(data).hexdigest(), len(data), media_type, pieces)


def dist(name, version, folder=SITE):
    return {f"{folder}/{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n\nVersion: 0\n"}


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / "state")


def listed(state, *layers):
    return [f"{package.name}={package.version}" for package in packages_in(layers, state)]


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


@pytest.fixture
def exported(state, tmp_path):
    def run(path, *layers):
        files = export(layers, path, tmp_path / "out", state)
        found = {file.path: (tmp_path / "out" / file.path).read_text() for file in files}
        assert not list(tmp_path.glob("out/.nightly-*"))
        return found

    return run


def test_export_gives_the_folder_as_a_container_sees_it(exported, tmp_path):
    lower = {"w/kept": "1", "w/gone": "1", "w/sub/old": "1", "w/was-folder/a": "1", "w/was-file": "1", "wx/other": "1"}
    upper = {"w/.wh.gone": "", "w/sub/+new": "2", "w/sub/.wh..wh..opq": "", "w/was-folder": "2", "w/was-file/b": "2"}
    upper |= {"build/big": "3", "w/hard": HardLink("build/big"), "w/again": HardLink("build/big"), "w/run.sh": "4"}
    upper |= {"w/twin": HardLink("w/run.sh"), "w/sub/link": Link("/w/kept")}
    assert exported("/w/", layer(lower), layer(upper)) == {
        "kept": "1",
        "sub/link": "1",
        "sub/+new": "2",
        "was-folder": "2",
        "was-file/b": "2",
        "hard": "3",
        "again": "3",
        "run.sh": "4",
        "twin": "4",
    }
    assert (tmp_path / "out/run.sh").stat().st_mode & 0o7777 == 0o755


def test_export_follows_links_inside_the_image(exported):
    image = layer({"wheels": Link("/lib/w"), "lib": Link("usr/lib"), "usr/lib/w/a.whl": "a", "loop": Link("loop")})
    assert exported("/wheels", image) == exported("wheels/a.whl", image) == {"a.whl": "a"}
    with pytest.raises(UsageError, match="too many links"):
        exported("/loop", image)


def test_export_never_reaches_outside_its_folder(exported, tmp_path, caplog):
    (mine := tmp_path / "mine").mkdir()
    (mine / "file").write_text("mine")
    links = {"w/abs": Link(mine / "file"), "w/up": Link("../../mine/file"), "w/d": Link(mine), "w/e": Link(mine)}
    through = {"w/d/file": "theirs", "w/e/.wh.file": "", "w/../../../mine/file": "theirs", "w/.wh...": ""}
    (tmp_path / "out/d").mkdir(parents=True)
    (tmp_path / "out/d/file").symlink_to(mine / "file")
    assert exported("/w", layer(links), layer(through))["d/file"] == "theirs"
    assert (mine / "file").read_text() == "mine"
    assert len(caplog.messages) == 3 and "/w/abs links to" in caplog.messages[0]


def test_a_refused_export_changes_nothing(exported, tmp_path):
    image = layer({"w/a": "new", "w/b": "new", "old/a": "1"})
    for path in ("/absent", "/old", "/w/a/below"):
        with pytest.raises(UsageError, match=f"the image has no {path}"):
            exported(path, image, layer({".wh.old": ""}))
    assert not (tmp_path / "out").exists()
    (tmp_path / "out/b").mkdir(parents=True)
    (tmp_path / "out/a").write_text("mine")
    with pytest.raises(UsageError, match="is in the way"):
        exported("/w", image)
    assert (tmp_path / "out/a").read_text() == "mine"


def test_export_passes_over_layers_that_are_known_to_lack_the_path(exported, state):
    reads = []
    layers = [layer({name: "1"}, reads=reads) for name in ("usr/big", "wheels/a")]
    listed(state, *layers)
    reads.clear()
    assert exported("/wheels", *layers) == {"a": "1"} and reads == ["wheels/a"]


@pytest.mark.parametrize("media_type", ["tar+gzip", "tar+zstd"])
def test_memory_does_not_grow_with_a_layer(state, tmp_path, media_type):
    big = layer({"w/big": bytes(40 << 20)}, media_type)
    tracemalloc.start()
    listed(state, big)
    [file] = export([big], "/w", tmp_path / "out", state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert file.size == 40 << 20 and peak < 10 << 20
