"""A git source is what `git clone --recursive` gives."""

import os
import shutil
import subprocess

import pytest

from nightly.config.model import Source
from nightly.resolve import upstream
from nightly.resolve.checkout import check_out
from nightly.support.errors import NightlyError
from sandbox.host import programs
from tests.helpers.forge import files_in, resolved, serve


@pytest.fixture
def forge(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with serve(tmp_path) as served:
        yield served


def with_submodules(forge):
    """`up` has `lib`, which has `deep`. Each is pinned behind its head, by a relative URL."""
    up, lib, deep = map(forge.repo, ("up", "lib", "deep"))
    lib.add_submodule("third party/deep", "../deep", deep.commit({"d": "pinned"}))
    up.add_submodule("lib", "../lib", lib.commit({"l": "pinned"}))
    up.commit({"version.txt": "1." + "0" * 90})
    for repo in (lib, deep):
        repo.commit({"later": "1"})
    return up, lib, deep


def test_a_name_that_is_both_a_branch_and_a_tag_is_refused(forge):
    up = forge.repo("up")
    old = up.commit({"a": "old"})
    up.git("tag", "-a", "main", "-m", "a mistake")
    up.git("tag", "-a", "v1", "-m", "release")
    up.commit({"a": "new"})
    assert forge.ours({"git": up.url, "ref": "refs/heads/main"}) == forge.cloned(up.url, "--branch=main")
    lock = resolved(
        {"both": "main", "tag": "refs/tags/main", "v": "v1"}, **{n: {"git": up.url} for n in ("both", "tag", "v")}
    )
    assert lock.sources["tag"].commit == lock.sources["v"].commit == old
    assert "write refs/tags/main or refs/heads/main" in lock.errors["both"]


def test_a_submodule_marked_update_none_is_skipped(forge):
    up, lib, _ = with_submodules(forge)
    lib.add_submodule("inner-private", "../absent", "2" * 40, update="none")
    up.add_submodule("lib", "../lib", lib.commit({}))
    up.add_submodule("private", "../absent", "1" * 40, update="none")
    up.commit({})
    assert forge.ours({"git": up.url}) == forge.cloned(up.url)


def test_a_submodule_that_cannot_be_fetched_is_named(forge):
    up = forge.repo("up")
    up.add_submodule("vendor/gone", "../absent", "1" * 40)
    up.commit({})
    with pytest.raises(NightlyError, match="its submodule vendor/gone"):
        forge.ours({"git": up.url})


@pytest.mark.parametrize("server", ["protocol_0", "plain_files"])
def test_wherever_git_can_clone_so_can_nightly(forge, server):
    up, lib, _ = repos = with_submodules(forge)
    first = up.git("rev-parse", "HEAD")

    def publish():
        for repo in repos:
            repo.git("config", "uploadpack.allowAnySHA1InWant", "false")
            repo.git("update-server-info")

    setattr(forge, server, True)
    publish()
    source = {"git": up.url, "version-file": "version.txt"}
    assert forge.ours(source) == (at_first := forge.cloned(up.url))
    up.add_submodule("lib", "../lib", lib.commit({"l": "moved"}))
    second = up.commit({})
    lib.commit({"later": "2"})
    publish()
    assert forge.ours(source) == forge.cloned(up.url)
    up.commit({"later": "1"})
    publish()
    assert forge.ours(source | {"ref": first}) == at_first
    assert [commit.id for commit in upstream.commits_between(up.url, first, second)] == [second]


def test_a_checkout_that_is_moved_forward_equals_a_new_clone(forge):
    up, lib, _ = with_submodules(forge)
    (up.path / "link").symlink_to("version.txt")
    (up.path / "run.sh").touch(0o755)
    up.commit({"a.bat": "1\n2\n", "id.txt": "$Id$\n", "gone/file": "x", ".gitignore": "*.o"})

    def is_like_a_clone():
        assert forge.ours({"git": up.url}) == forge.cloned(up.url)

    is_like_a_clone()
    (forge.checkout / "lib/left.o").touch()
    untouched = (forge.checkout / "a.bat").stat().st_mtime_ns
    up.commit({"gone/file": None})
    is_like_a_clone()
    assert (forge.checkout / "a.bat").stat().st_mtime_ns == untouched
    up.commit({".gitattributes": "*.bat eol=crlf\nid.txt ident\nrun.sh export-ignore\n"})
    is_like_a_clone()
    lib.commit({"l.bat": "1\n"})
    for files in ({}, {".gitattributes": "*.bat eol=crlf\n"}):
        up.add_submodule("lib", "../lib", lib.commit(files), update="rebase")
        up.commit({})
        is_like_a_clone()
    up.git("config", "--file=.gitmodules", "submodule.lib.update", "none")
    up.commit({})
    is_like_a_clone()


def test_a_later_night_and_a_pick_download_only_what_has_changed(forge):
    up = forge.repo("up")
    up.commit({"large": os.urandom(500_000).hex(), "a": "1"})
    forge.ours({"git": up.url})
    assert forge.bytes_sent > 500_000
    up.git("switch", "--create", "fix")
    fix = up.commit({"b": "1"})
    up.git("switch", "main")
    up.commit({"a": "2"})
    forge.bytes_sent = 0
    assert {"a", "b", "large"} == forge.ours({"git": up.url, "patches": [{"pick": fix}]}).keys()
    assert forge.bytes_sent < 50_000


def test_resolving_a_folder_copies_none_of_its_large_files(forge):
    up = forge.repo("up")
    up.git("config", "--unset", "uploadpack.allowFilter")
    up.commit({"large": "x" * 1000})

    def objects(git):
        upstream.fetch(git, "HEAD")
        return git.cat_file("--batch-all-objects", "--batch-check=%(objecttype)").split()

    assert sorted(upstream.in_clone(str(up.path), objects, 60)) == ["commit", "tree"]


def test_the_users_git_settings_do_not_change_the_files(forge, monkeypatch):
    up = forge.repo("up")
    up.commit({"a.txt": "1\n", "b.c": "2\n", ".gitattributes": "*.c text\n"})
    expected = forge.cloned(up.url)
    (forge.folder / "attributes").write_text("* eol=crlf\n")
    (forge.folder / "config").write_text(f"[core]\neol = crlf\nattributesFile = {forge.folder}/attributes\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(forge.folder / "config"))
    assert forge.ours({"git": up.url}) == expected


def test_odd_repositories(forge):
    modern = forge.repo("sha256", "--object-format=sha256")
    modern.commit({"a": "1"})
    assert forge.ours({"git": modern.url}) == forge.cloned(modern.url)
    spaced = forge.repo("50%41 off")
    spaced.commit({"b": "2"})
    assert forge.ours({"git": str(spaced.path)}) == forge.cloned(spaced.path)
    spaced.git("bundle", "create", "../all.bundle", "HEAD", "main")
    assert forge.ours({"git": str(spaced.path.parent / "all.bundle")}) == forge.cloned(spaced.path)
    modern.git("symbolic-ref", "HEAD", "refs/heads/master")
    assert "no default branch; name one with `ref`" in resolved(up={"git": modern.url}).errors["up"]


@pytest.fixture
def lfs(forge, monkeypatch, tmp_path):
    """A repository with a file in LFS. PATH then has git alone, and the fixture's value adds git-lfs."""
    program = programs.git_lfs()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git-lfs").symlink_to(program)
    for name in ("git", "sh", "sed", "basename", "uname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    repo = forge.repo("big")
    repo.git("lfs", "install", "--local", "--skip-repo")
    repo.git("lfs", "track", "*.bin")
    repo.commit({"data/weights.bin": "the real bytes"})
    assert "git-lfs" in repo.git("show", "HEAD:data/weights.bin")
    return repo


@pytest.mark.parametrize("installed", [False, True])
def test_an_lfs_file_is_fetched(forge, lfs, monkeypatch, installed):
    config = forge.folder / "config"
    config.write_text('[protocol "file"]\nallow = always\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    if installed:
        subprocess.run(["git", "lfs", "install", "--skip-repo"], check=True)
    assert forge.ours({"git": str(lfs.path)})["data/weights.bin"][0] == b"the real bytes"
    lfs.commit({"other": "1"})
    assert forge.ours({"git": str(lfs.path)})["data/weights.bin"][0] == b"the real bytes"
    up = forge.repo("up")
    up.add_submodule("big", lfs.path.as_uri(), lfs.git("rev-parse", "HEAD"))
    up.commit({})
    assert forge.ours({"git": str(up.path)})["big/data/weights.bin"][0] == b"the real bytes"


def test_without_git_lfs_a_pointer_is_never_taken_in_silence(forge, lfs, monkeypatch):
    (forge.folder / "bin/git-lfs").unlink()
    with pytest.raises(NightlyError, match=r"data/weights\.bin is stored with Git LFS, and git-lfs is not on PATH"):
        forge.ours({"git": str(lfs.path)})
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    assert forge.ours({"git": str(lfs.path)}) == forge.cloned(lfs.path)


def test_keep_git_gives_a_clean_shallow_repository_without_the_login(forge):
    up, _, _ = with_submodules(forge)
    commit = up.commit({".dockerignore": "*\n"})
    up.git("tag", "-a", "v1.0", "-m", "release")
    source = {"git": up.url.replace("//", "//user:hunter2-token@"), "ref": "v1.0", "keep-git": True}
    assert forge.ours(source) == forge.cloned(up.url)
    copy = shutil.copytree(forge.checkout, forge.folder / "as-sent", ignore=shutil.ignore_patterns(".dockerignore"))

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=copy, text=True).strip()

    assert (git("describe", "--dirty"), git("rev-list", "HEAD"), git("status", "--short")) == ("v1.0", commit, "")
    assert git("for-each-ref", "--format=%(refname)") == "refs/tags/v1.0"
    assert not any(b"hunter2" in path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert ".git" not in (forge.checkout / ".dockerignore").read_text()


def test_a_checkout_of_the_first_release_is_laid_out_again(forge):
    up = forge.repo("up")
    commit = up.commit({"a": "1"})
    expected = forge.ours({"git": up.url})
    (forge.checkout / "a").write_text("a pointer")
    forge.checkout.with_name("up.commit").write_text(commit)
    assert (
        files_in(check_out(Source(git=up.url), resolved(up={"git": up.url}).sources["up"], forge.checkout)) == expected
    )
