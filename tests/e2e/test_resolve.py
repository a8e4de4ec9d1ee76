import functools
import hashlib
import http.server
import io
import json
import tarfile
import threading

import pytest

from nightly.config.lock import Lock
from nightly.config.model import Source
from nightly.resolve.lock import with_sources
from nightly.support.clock import now
from sandbox.fakes import httpd


def resolved(refs=None, **sources):
    models = {name: Source.model_validate(source) for name, source in sources.items()}
    return with_sources(Lock.at(now()), models, refs or {})


def pinned(lab, dependency):
    pin = {"source": "up", "file": "ci/pin.txt"}
    return {"up": lab.config["sources"]["up"], "dep": {"git": dependency.url, "pinned-by": pin}}


def test_the_lock_and_githubs_outputs(lab):
    dependency = lab.repo("dep")
    pin = dependency.commit({"a": "1"})
    dependency.commit({"a": "2"})
    head = lab.up.commit({"ci/pin.txt": f"{pin}\r\n"})
    lab.config["sources"] = pinned(lab, dependency)
    # git reaches the sandbox under GitHub's name, so that there is something to link to.
    lab.config["sources"]["up"]["git"] = "https://github.test/acme/up"
    lab.config["vars"] = {"version-string": "up${{ sources.up.version }}", "lines": "a\nb=c"}
    lab.cells(1, 2)
    lab.app["bases"]["base"] = f"{lab.registry}/base:${{{{ matrix.n }}}}"
    lab.write("out", "")
    lab.write("summary", "")
    env = {"GITHUB_OUTPUT": "out", "GITHUB_STEP_SUMMARY": "summary", "GIT_CONFIG_COUNT": "1"}
    env |= {"GIT_CONFIG_KEY_0": f"url.{lab.up.url}.insteadOf", "GIT_CONFIG_VALUE_0": "https://github.test/acme/up"}
    done = lab.run("resolve", "-o", "lock.json", "--date", "2026-12-25T05:10", env=env)
    lock = json.loads((lab.folder / "lock.json").read_text())
    assert (lock["format"], lock["date"], lock["vars"]["version-string"]) == (1, "26122505", "up1.0")
    assert lock["sources"] == {
        "up": {"git": "https://github.test/acme/up", "commit": head, "version": "1.0"},
        "dep": {"git": dependency.url, "commit": pin, "version": None},
    }
    assert lock["bases"] == {lab.base: lab.digest("base", "1")}
    assert f"warning: cannot look up the base {lab.registry}/base:2" in done.stderr
    assert head in done.stdout
    outputs = (lab.folder / "out").read_text().splitlines()
    assert {f"up-commit={head}", f"dep-commit={pin}", "version-string=up1.0", "date=26122505"} <= set(outputs)
    assert outputs[1:5] == [f"lines<<{outputs[4]}", "a", "b=c", outputs[4]]
    assert f"(https://github.test/acme/up/commit/{head})" in (lab.folder / "summary").read_text()


def test_a_ref_is_a_branch_a_tag_or_a_commit(lab):
    old = lab.up.commit({"version.txt": "0.9"})
    lab.up.git("tag", "-a", "v0.9", "-m", "release")
    lab.up.git("branch", "release/0.9")
    lab.up.git("branch", "x/main")
    head = lab.up.commit({"version.txt": "1.1"})
    source = lab.config["sources"]["up"]
    refs = {"tag": "v0.9", "branch": "release/0.9", "full": old, "short": old[:8], "main": "main", "none": "nope"}
    lock = resolved(refs, **dict.fromkeys(refs, source), path={"git": str(lab.up.path)})
    assert {name: found.commit for name, found in lock.sources.items()} == {
        **dict.fromkeys(["tag", "branch", "full", "short"], old),
        **dict.fromkeys(["main", "path"], head),
    }
    assert lock.sources["short"].version == "0.9"
    assert "no branch, tag or single commit 'nope'" in lock.errors["none"]


@pytest.mark.parametrize("pin", ["f" * 40, "--upload-pack=touch x", "main\nother", "main:refs/heads/x", ""])
def test_a_pin_must_exist_and_is_never_an_option(lab, pin):
    dependency = lab.repo("dep")
    dependency.commit({"a": "1"})
    lab.up.commit({"ci/pin.txt": pin})
    lock = resolved(**pinned(lab, dependency))
    assert list(lock.sources) == ["up"]
    assert "cannot follow the pin ci/pin.txt in up" in lock.errors["dep"]


def test_a_version_file_is_untrusted(lab):
    files = {"lines": "1.0\nx=y", "dash": "-1", "markup": "<b>1</b>", "shell": "$(id)", "long": "1" * 5000}
    (lab.up.path / "link").symlink_to("/etc/hostname")
    lab.up.commit({**files, "saved": "\ufeff2.0a0 \r\n"})
    names = [*files, "link", "absent", "saved"]
    lock = resolved(**{name: {"git": lab.up.url, "version-file": name} for name in names})
    assert {name: source.version for name, source in lock.sources.items()} == {"saved": "2.0a0"}
    assert "is a link" in lock.errors["link"]
    assert "\n" not in lock.errors["lines"]


@pytest.fixture
def index(tmp_path):
    project = tmp_path / "index/simple/my-lib"
    project.mkdir(parents=True)
    links = ['<a href="my_lib-9.0-py3-none-any.whl">my_lib-9.0-py3-none-any.whl</a>']
    for version in ("1.9", "1.10", "1.11", "2.0rc1"):
        path = project / f"my_lib-{version}.tar.gz"
        with tarfile.open(path, "w:gz") as archive:
            for name, text in (("version.txt", version), ("build.sh", "true")):
                member = tarfile.TarInfo(f"my_lib-{version}/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        href = f"{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"
        links.append(f'<a href="{href}" {"data-yanked" if version == "1.11" else ""}>{path.name}</a>')
    (project / "index.html").write_text("\n".join(links))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/simple"
        server.shutdown()


def test_a_pypi_source_is_the_newest_sdist(lab, index):
    source = {"pypi": "My_Lib", "index": index}
    lock = resolved(
        newest=source,
        pre=source | {"pre": True},
        exact=source | {"version": "1.11"},
        below=source | {"version": "<1.10"},
        absent=source | {"pypi": "other"},
    )
    versions = {name: found.version for name, found in lock.sources.items()}
    assert versions == {"newest": "1.10", "pre": "2.0rc1", "exact": "1.11", "below": "1.9"}
    assert "404" in lock.errors["absent"]

    lab.config["sources"]["up"] = {"pypi": "my-lib"}
    only_index = {"PIP_INDEX_URL": index, "PIP_EXTRA_INDEX_URL": "", "PIP_CONFIG_FILE": "/dev/null"}
    assert lab.read(lab.night(env=only_index)["images"][0]["reference"], "/version.txt") == "1.10"
    (lab.folder / "index/simple/my-lib/my_lib-1.9.tar.gz").write_bytes(b"swapped")
    swapped = lab.night("--ref", "up=1.9", env=only_index, code=1)
    assert "does not have the locked SHA-256" in swapped["images"][0]["reason"]


def test_the_index_is_retried_while_it_stumbles(pauses):
    page = httpd.Answer(body=f'<a href="lib-1.0.tar.gz#sha256={"a" * 64}">lib-1.0.tar.gz</a>'.encode())
    answers = [httpd.Answer(429, headers={"Retry-After": "42"}), None, httpd.Answer(502), page]
    with httpd.serve(lambda _: answers.pop(0)) as address:
        lock = resolved(lib={"pypi": "lib", "index": f"http://{address}/simple"})
    assert lock.sources["lib"].version == "1.0"
    assert len(pauses) == 3 and pauses[0] >= 42
