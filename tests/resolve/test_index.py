"""A `pypi` source is the sdist that pip takes."""

import functools
import hashlib
import http.server
import io
import os
import subprocess
import sys
import tarfile
import threading
import zipfile

import pytest

from nightly.config.lock import Lock, LockedSource
from nightly.config.model import Source
from nightly.resolve.checkout import check_out
from nightly.support.errors import NightlyError
from sandbox.fakes import httpd
from tests.helpers.forge import files_in, resolved

# A backend with no requirements, so that pip needs nothing else. It keeps the tree that pip has unpacked.
BACKEND = """\
import os, shutil
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    shutil.copytree(".", os.environ["UNPACKED"], ignore=shutil.ignore_patterns("__pycache__"))
    os.mkdir(f"{folder}/my_lib.dist-info")
    shutil.copy("PKG-INFO", f"{folder}/my_lib.dist-info/METADATA")
    return "my_lib.dist-info"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Index:
    def __init__(self, folder, address):
        self.folder, self.address = folder, address

    def url(self, name="main"):
        return f"http://{self.address}/{name}"

    def add(self, version, ending=".tar.gz", attributes="", to="main", top=None, project="my_lib"):
        path = self.folder / to / "my-lib" / f"{project}-{version}{ending}"
        path.parent.mkdir(parents=True, exist_ok=True)
        top = f"{project}-{version}/" if top is None else top
        texts = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "tools/run.sh": "true\n"}
        texts["PKG-INFO"] = f"Metadata-Version: 2.1\nName: my-lib\nVersion: {version}\n"
        zipped = ending.endswith((".zip", ".whl"))
        with zipfile.ZipFile(path, "w") if zipped else tarfile.open(path, f"w:{ending.rpartition('.')[2]}") as archive:
            for name, text in texts.items():
                mode = 0o755 if name.endswith(".sh") else 0o644
                if zipped:
                    entry = zipfile.ZipInfo(top + name)
                    entry.external_attr = (0o100000 | mode) << 16
                    archive.writestr(entry, text)
                else:
                    member = tarfile.TarInfo(top + name)
                    member.size, member.mode = len(text), mode
                    archive.addfile(member, io.BytesIO(text.encode()))
        href = f"{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"
        with (path.parent / "index.html").open("a") as page:
            page.write(f'<a href="{href}" {attributes}>{path.name}</a>\n')

    def agrees_with_pip(self, version=""):
        """Compares the unpacked files, and gives the version with nightly's warnings."""
        unpacked = self.folder / f"pip-{len(list(self.folder.glob('pip-*')))}"
        command = ["download", "-q", "--no-deps", "--no-binary=:all:", "--no-build-isolation", "--no-cache-dir"]
        command += ["--disable-pip-version-check", "--dest", f"{unpacked}-files", f"my-lib{version}"]
        subprocess.run([sys.executable, "-m", "pip", *command], env=os.environ | {"UNPACKED": unpacked}, check=True)
        source = {"pypi": "my-lib", **({"version": version} if version else {})}
        lock = resolved(lib=source)
        assert not lock.errors
        ours = check_out(Source.model_validate(source), lock.sources["lib"], self.folder / "ours")
        assert files_in(ours) == files_in(unpacked)
        return lock.sources["lib"].version, lock.warnings


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    handler = functools.partial(QuietHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        served = Index(tmp_path, f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", served.url())
        served.add("1.0")
        yield served
        server.shutdown()


@pytest.mark.parametrize(("ending", "top"), [(".zip", None), (".zip", ""), (".tar.bz2", "")])
def test_an_sdist_is_any_archive_that_pip_takes(index, ending, top):
    index.add("1.1", ending, top=top)
    index.add("9.0", project="another")
    assert index.agrees_with_pip() == ("1.1", [])


def test_an_older_release_is_never_taken_in_silence(index):
    index.add("1.1", attributes='data-yanked="it eats data"')
    assert index.agrees_with_pip("==1.*") == ("1.0", ["lib: 1.1 is yanked, so the older release 1.0 is taken"])
    version, [warning] = index.agrees_with_pip("==1.1")
    assert version == "1.1" and "yanked (it eats data)" in warning
    index.add("2.0", "-py3-none-any.whl")
    assert index.agrees_with_pip() == ("1.0", ["lib: 2.0 has no sdist, so the older release 1.0 is taken"])
    index.add("1.2rc1")
    assert resolved(lib={"pypi": "my-lib", "version": "1.*"}).sources["lib"].version == "1.0"


def test_pre_releases_count_when_pip_counts_them(index):
    index.add("2.0rc1")
    assert index.agrees_with_pip(">=1.0rc1") == ("2.0rc1", [])
    lock = resolved(plain={"pypi": "my-lib"}, only={"pypi": "my-lib", "version": ">1"})
    assert [source.version for source in lock.sources.values()] == ["1.0", "2.0rc1"]
    assert lock.warnings == ["only: no final release has an sdist that fits, so the pre-release 2.0rc1 is taken"]


def test_the_lock_does_not_depend_on_this_machines_python_and_says_so(index):
    index.add("2.0", attributes='data-requires-python="&gt;=3.99"')
    lock = resolved(lib={"pypi": "my-lib"})
    assert lock.sources["lib"].version == "2.0"
    assert "2.0 needs Python >=3.99, so pip would pass it over" in lock.warnings[0]


def test_pips_own_settings_say_where_to_look(index, monkeypatch):
    for version, name in (("2.0", "extra"), ("3.0", "folder"), ("0.5", "section")):
        index.add(version, to=name)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{index.url('absent')} {(index.folder / 'extra').as_uri()}")
    assert index.agrees_with_pip()[0] == "2.0"
    assert resolved(lib={"pypi": "my-lib", "index": index.url()}).sources["lib"].version == "1.0"

    (index.folder / "pip.conf").write_text(
        f"[download]\nindex_url = {index.url('section')}\n"
        f"[global]\nindex-url = {index.url()}\nextra-index-url =\n    {index.url('absent')}\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(index.folder / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL")
    assert index.agrees_with_pip()[0] == "0.5"

    (index.folder / "folder/my-lib/index.html").unlink()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index.folder / "folder/my-lib"))
    assert index.agrees_with_pip()[0] == "3.0"

    (index.folder / "pip.conf").write_text("index-url = no section\n")
    assert "cannot read pip's configuration" in resolved(lib={"pypi": "my-lib"}).errors["lib"]


def test_an_extra_index_that_is_down_fails_the_source(index, monkeypatch, pauses):
    with httpd.serve(lambda _: httpd.Answer(503)) as address:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"http://user:secret-token@{address}")
        lock = resolved(lib={"pypi": "my-lib"})
    assert "HTTP 503" in lock.errors["lib"] and "secret-token" not in lock.model_dump_json()


def test_patch_files_apply_to_an_sdist(index):
    def patched(old, new):
        (index.folder / "a.patch").write_text(f"--- a/tools/run.sh\n+++ b/tools/run.sh\n@@ -1 +1 @@\n-{old}\n+{new}\n")
        source = {"pypi": "my-lib", "patches": [str(index.folder / "a.patch")]}
        return Source.model_validate(source), resolved(lib=source)

    subprocess.run(["git", "init", "--quiet", index.folder], check=True)  # the state may lie in a repository
    source, lock = patched("true", "patched")
    ours = files_in(check_out(source, lock.sources["lib"], index.folder / "ours"))
    assert ours["tools/run.sh"] == (
        b"patched\n",
        True,
    )
    assert "upstream has taken the patch a.patch" in patched("false", "true")[1].warnings[0]
    assert "at 1.0, the patch a.patch conflicts in tools/run.sh" in patched("other", "new")[1].errors["lib"]


@pytest.mark.parametrize(("path", "query"), [("t0ken", ""), ("simple", "?key=t0ken")])
def test_a_token_in_a_url_is_neither_stored_nor_printed(index, lab, monkeypatch, path, query):
    index.add("2.0", to=path)
    page = index.folder / path / "my-lib/index.html"
    page.write_text(page.read_text().replace("#", f"{query}#"))
    lab.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": index.url(path), "PIP_EXTRA_INDEX_URL": ""}
    lab.config["sources"]["up"] = {"pypi": "my-lib"}
    said = [lab.run("resolve", "-o", "lock.json"), lab.run("bake", code=2)]
    stored = (lab.folder / "lock.json").read_text()

    monkeypatch.setenv("PIP_INDEX_URL", index.url(path))
    replayed = check_out(Source(pypi="my-lib"), Lock.parse(stored, "it").sources["up"], index.folder / "ours")
    assert "Version: 2.0" in (replayed / "PKG-INFO").read_text()

    (page.parent / "my_lib-2.0.tar.gz").unlink()
    with pytest.raises(NightlyError, match=r"my_lib-2\.0\.tar\.gz on 127\.0\.0\.1 answered HTTP 404") as gone:
        check_out(Source(pypi="my-lib"), Lock.parse(stored, "it").sources["up"], index.folder / "elsewhere/again")
    assert "t0ken" not in f"{stored} {gone.value} {[(one.stdout, one.stderr) for one in said]}"


def test_a_lock_with_a_whole_link_replays_and_loses_the_link(index):
    locked = resolved(lib={"pypi": "my-lib"}).sources["lib"]
    earlier = locked.model_dump() | {"url": f"{index.url('t0ken')}/{locked.file}?key=t0ken"}
    del earlier["file"]
    assert LockedSource.model_validate(earlier) == locked
