"""Patch files, picks and reverts; refs that differ by cell; and a lock with one source changed."""

import json
import subprocess
from pathlib import Path

import pytest

from nightly.config.lock import Hold, Lock
from nightly.resolve.checkout import Checkouts
from nightly.resolve.lock import differences_from_configuration, with_commit, with_ref, with_sources
from nightly.support.clock import now
from tests.helpers.forge import files_in, models, resolved, serve


def text(**changed):
    """Thirty lines, some of them replaced: text(n5="five")."""
    return "".join(f"{changed.get(f'n{number}', f'line {number}')}\n" for number in range(30))


@pytest.fixture
def forge(tmp_path):
    with serve(tmp_path) as served:
        yield served


@pytest.fixture
def up(forge):
    repo = forge.repo("up")
    repo.commit({"src/a.c": text(), "b.c": text()})
    return repo


def patch_file(repo, files, name="fix.patch"):
    """Writes what `git format-patch` makes of this change, and leaves the repository as it was."""
    repo.commit(files)
    path = repo.path.parent.parent / name
    repo.git("format-patch", "-1", f"--output={path}")
    repo.git("reset", "--hard", "HEAD^")
    return str(path)


def pull_request(repo, *changes):
    repo.git("checkout", "--quiet", "--detach")
    commits = [repo.commit(files) for files in changes]
    repo.git("update-ref", "refs/pull/7/head", "HEAD")
    repo.git("checkout", "--quiet", "main")
    return commits


def content(files, name):
    return files[name][0].decode()


def test_files_picks_and_reverts_give_what_git_gives(forge, up):
    moved = {"b.c": None, "moved [1].c": text(n1="moved"), "new.c": "new\n", "src/a.c": text(n5="file")}
    file = patch_file(up, moved)
    commits = pull_request(up, {"src/a.c": text(n15="draft")}, {"src/a.c": text(n15="picked"), "c.c": "c\n"})
    bad = up.commit({"src/a.c": text(n25="bad")})
    up.commit({"later": "1"})
    ours = forge.ours({"git": up.url, "patches": [file, {"pick": "refs/pull/7/head"}, {"revert": bad[:8]}]})
    up.git("am", file)
    up.git("cherry-pick", *commits)
    up.git("revert", "--no-edit", bad)
    assert ours == files_in(up.path)
    up.git("reset", "--hard", "HEAD~4")
    assert forge.ours({"git": up.url}) == files_in(up.path)


def test_a_pick_is_one_commit_or_a_refs_own_commits(forge, up):
    up.git("tag", "v1")
    up.commit({"only-on-main": "1"})
    _, second = pull_request(up, {"first": "1"}, {"second": "2"})
    release = {"git": up.url, "ref": "v1"}
    others = {"src", "src/a.c", "b.c"}
    assert forge.ours(release | {"patches": {"pick": second}}).keys() - others == {"second"}
    for _ in ("open", "merged"):
        assert forge.ours(release | {"patches": {"pick": "refs/pull/7/head"}}).keys() - others == {"first", "second"}
        up.git("merge", "--no-ff", "--no-edit", second)


@pytest.mark.parametrize("how", ["--squash", "--no-ff", "--ff-only"])
def test_a_pick_that_upstream_has_taken_is_passed_over(up, how):
    before = up.git("rev-parse", "HEAD")
    pull_request(up, {"b.c": text(n5="draft")}, {"b.c": text(n5="final")})
    up.git("merge", "--no-edit", how, "refs/pull/7/head")
    head = up.commit({} if how == "--squash" else {"b.c": text(n5="changed again")})
    source = {"git": up.url, "patches": [{"pick": "refs/pull/7/head"}]}
    lock = resolved(up=source)
    assert lock.sources["up"].content_id == head
    assert lock.warnings == ["up: upstream has taken the patch pick refs/pull/7/head, so it is passed over and can go"]
    if how != "--ff-only":  # which leaves no trace of where the ref began
        assert with_commit(lock, models(up=source), "up", before).sources["up"].applied_patches


@pytest.mark.parametrize(
    "change",
    [text(n5="fixed"), text() + "appended\n", text().replace("line 29\n", ""), "first\n" + text()],
    ids=["changed", "appended", "cut", "prepended"],
)
def test_a_file_is_applied_once_however_its_surroundings_change(forge, up, change):
    source = {"git": up.url, "patches": [patch_file(up, {"b.c": change})]}
    up.commit({"b.c": f"top\n{text()}bottom\n"})
    assert sorted(content(forge.ours(source), "b.c").split()) == sorted(f"top\n{change}bottom\n".split())
    head = up.commit({"b.c": f"top\n{change}bottom\n"})
    lock = resolved(up=source)
    if "line 29" in change:
        assert lock.sources["up"].content_id == head and "can go" in lock.warnings[0]
    else:  # the last line may as well have been rewritten
        assert "b.c" in lock.errors["up"]


def test_a_revert_applies_only_while_the_commit_is_in_effect(up):
    good = up.git("rev-parse", "HEAD")
    up.commit({"b.c": text(n5="worse")})
    bad = up.commit({"b.c": text(n5="bad")})
    source = {"git": up.url, "patches": [{"revert": bad}]}
    lock = resolved(up=source)
    assert lock.sources["up"].patch_label == f"revert {bad} ({bad[:12]})"
    earlier = with_commit(lock, models(up=source), "up", good)
    assert earlier.sources["up"].content_id == good and "nothing to revert" in earlier.warnings[0]
    up.git("revert", "--no-edit", bad)
    assert "can go" in resolved(up=source).warnings[0]


def test_a_conflict_names_the_patch_and_the_file(forge, up):
    file = patch_file(up, {"src/a.c": text(n5="mine"), "b.c": text(n5="fits")})
    pull_request(up, {"src/a.c": text(n5="mine")})
    bad = up.commit({"src/a.c": text(n5="bad")})
    up.commit({"src/a.c": text(n5="theirs")})
    (forge.folder / "notes.txt").write_text("no patch\n")
    patches = {"file": file, "pick": {"pick": "refs/pull/7/head"}, "revert": {"revert": bad}}
    patches |= {"absent": file + "x", "text": str(forge.folder / "notes.txt"), "ref": {"pick": "nope"}}
    lock = resolved(fine={"git": up.url}, **{name: {"git": up.url, "patches": [p]} for name, p in patches.items()})
    assert list(lock.sources) == ["fine"]
    for name, said in {"file": "fix.patch", "pick": "pick refs/pull/7/head", "revert": f"revert {bad}"}.items():
        assert f"the patch {said} conflicts in src/a.c; refresh" in lock.errors[name]
    assert "cannot read the patch" in lock.errors["absent"]
    assert "notes.txt is not a patch" in lock.errors["text"]
    assert "cannot pick nope" in lock.errors["ref"]


def test_a_patch_is_the_same_however_it_was_saved(forge, up):
    up.commit({"b.c": text(n5="fixed")})
    diff = up.git("diff", "HEAD^") + "\n"
    up.git("reset", "--hard", "HEAD^")
    saved = {"plain": diff.encode(), "windows": diff.replace("\n", "\r\n").encode("utf-16"), "cut": diff[:-1].encode()}
    saved["marked"] = diff.encode("utf-8-sig")
    for name, data in saved.items():
        (forge.folder / name).write_bytes(data)
    lock = resolved(**{name: {"git": up.url, "patches": str(forge.folder / name)} for name in saved})
    assert not lock.errors and len({source.content_id for source in lock.sources.values()}) == 1

    (up.path / "old.c").write_bytes(b"caf\xe9\r\n")
    up.commit({})
    (up.path / "old.c").write_bytes(b"th\xe9\r\n")
    assert forge.ours({"git": up.url, "patches": patch_file(up, {})})["old.c"][0] == b"th\xe9\r\n"


def test_patches_reach_into_submodules_and_move_them(forge, up):
    lib = forge.repo("lib")
    up.add_submodule("vendor/lib", "../lib", lib.commit({"l.c": "old\n", "v": "1"}))
    up.commit({})
    file = forge.folder / "lib.patch"
    file.write_text("--- a/vendor/lib/l.c\n+++ b/vendor/lib/l.c\n@@ -1 +1 @@\n-old\n+patched\n")
    up.add_submodule("vendor/lib", "../lib", lib.commit({"v": "2"}))
    bump = up.commit({})
    ours = forge.ours({"git": up.url, "patches": [str(file), {"revert": bump}], "keep-git": True})
    assert (content(ours, "vendor/lib/l.c"), content(ours, "vendor/lib/v")) == ("patched\n", "1")
    assert subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=forge.checkout, text=True).strip() == bump
    assert forge.ours({"git": up.url}) == forge.cloned(up.url)


@pytest.fixture
def pinned(forge, up):
    """`up` pins `dep`: its tag v1 at the first of `deps`, and its head at the second."""
    dep = forge.repo("dep")
    deps = [dep.commit({"d": str(number)}) for number in range(3)]
    ups = [up.commit({"pin": deps[0]})]
    up.git("tag", "v1")
    ups.append(up.commit({"pin": deps[1]}))
    return {"up": {"git": up.url}, "dep": {"git": dep.url, "pinned-by": {"source": "up", "file": "pin"}}}, ups, deps


def commits(lock, cell):
    view = lock.for_cell(cell)
    return view.sources["up"].commit, view.sources["dep"].commit


def test_pins_follow_a_revert_and_another_commit(up, pinned):
    sources, ups, deps = pinned
    reverted = sources | {"up": {"git": up.url, "patches": [{"revert": ups[1]}]}}
    assert commits(resolved(**reverted), "any") == (ups[1], deps[0])
    sources["up"]["patches"] = [patch_file(up, {"b.c": text(n5="fixed")})]
    lock = resolved(**sources)
    (up.path.parent.parent / "fix.patch").unlink()
    older = with_commit(lock, models(**sources), "up", ups[0])
    assert commits(older, "any") == (ups[0], deps[0])
    assert older.sources["up"].patches == lock.sources["up"].patches
    conflicting = with_commit(lock, models(**sources), "up", up.commit({"b.c": "rewritten"}))
    assert not conflicting.sources and "conflicts in b.c" in conflicting.errors["up"]
    assert "the lock's patches are used" in next(differences_from_configuration(lock, models(**sources), {}))


def by_cell(sources, name, refs):
    return {name: {cell: sources[name].model_copy(update={"ref": ref}) for cell, ref in refs.items()}}


def test_a_ref_may_differ_by_cell(forge, up, pinned):
    sources, ups, deps = pinned
    sources["up"]["ref"] = "${{ matrix.ref }}"
    sources = models(**sources)
    same = with_sources(Lock.at(now()), sources, {}, by_cell(sources, "up", {"a": "v1", "b": "v1"}))
    assert list(same.sources) == ["up", "dep"] and not same.cells

    refs = by_cell(sources, "up", {"head": "", "one": "v1", "also-one": "v1", "two": "v2"})
    lock = with_sources(Lock.at(now()), sources, {}, refs)
    assert list(lock.sources) == ["up@HEAD", "up@v1", "dep@HEAD", "dep@v1"]
    assert (commits(lock, "head"), commits(lock, "also-one")) == ((ups[1], deps[1]), (ups[0], deps[0]))
    assert "no branch, tag or single commit 'v2'" in lock.for_cell("two").errors["up"]
    assert not lock.for_cell("one").errors

    later = up.commit({"pin": deps[2]})
    up.git("tag", "v2")
    replayed = with_sources(Lock.parse(lock.model_dump_json(), "it"), sources, {}, refs)
    assert (commits(replayed, "head"), commits(replayed, "two")) == ((ups[1], deps[1]), (later, deps[2]))
    assert not replayed.errors
    assert not list(differences_from_configuration(lock, sources, refs))
    overridden = with_sources(Lock.at(now()), sources, {"up": "v1"}, refs)
    assert list(overridden.sources) == ["up", "dep"]
    assert "all cells take" in next(differences_from_configuration(overridden, sources, refs))

    folders = []
    for cells in (["head", "one"], ["one", "head"]):
        checkouts = Checkouts(forge.folder / "state", sources)
        checkouts.prefetch(("up", lock.for_cell(cell).sources["up"]) for cell in cells)
        folders.append([checkouts.folder("up", lock.sources[key]) for key in ("up@v1", "up@HEAD")])
        assert [(folder / "pin").read_text() for folder in folders[-1]] == deps[:2]
    assert folders[0] == folders[1]


def test_a_cell_with_its_own_ref_does_not_follow_the_pin(pinned):
    sources, ups, deps = pinned
    sources["dep"]["ref"] = "${{ matrix.dep }}"
    sources = models(**sources)
    lock = with_sources(Lock.at(now()), sources, {}, by_cell(sources, "dep", {"pin": "", "own": deps[2]}))
    for cell, dep in (("pin", deps[0]), ("own", deps[2])):
        assert commits(with_commit(lock.for_cell(cell), sources, "up", ups[0]), cell) == (ups[0], dep)
        assert commits(with_ref(lock, sources, "up", "v1", ["pin", "own"]), cell) == (ups[0], dep)


def test_a_nights_lock_with_one_ref_changed(pinned):
    sources, ups, deps = pinned
    lock = resolved(**sources)
    hold = {"up": Hold(commit=ups[1], head=ups[1], since="26010105")}
    lock = lock.with_cell("a", lock.model_copy(update={"held": hold}))
    repaired = with_ref(lock, models(**sources), "up", "v1", ["a"])
    assert (commits(repaired, "a"), commits(repaired, "b")) == ((ups[0], deps[0]), (ups[1], deps[1]))
    assert not repaired.for_cell("a").held
    assert with_sources(repaired, models(**sources), {}) == repaired
    everywhere = with_ref(repaired, models(**sources), "up", ups[1], ["a", "b"])
    assert list(everywhere.sources) == ["up", "dep"] and not everywhere.cells


def test_a_night_with_patches_and_two_refs(lab):
    lab.up.git("tag", "v1")
    lab.up.commit({"version.txt": "2.0\n"})
    lab.write("patches/fix.patch", "--- /dev/null\n+++ b/note\n@@ -0,0 +1 @@\n+patched\n")
    lab.write("app/Dockerfile", "FROM base\nRUN --mount=from=up,target=/s cd /s; cat version.txt note .git/HEAD >/out")
    lab.config["sources"]["up"] |= {"ref": "${{ matrix.n }}", "patches": ["patches/fix.patch"], "keep-git": True}
    lab.cells("v1", "main")
    night = lab.night()
    for image, ref, version in zip(night["images"], ("v1", "main"), ("1.0", "2.0"), strict=True):
        assert lab.read(image["reference"], "/out").split() == [version, "patched", lab.up.git("rev-parse", ref)]
    labels = json.loads(lab.box.docker("inspect", "--format={{json .Config.Labels}}", image["reference"]))
    assert labels["nightly.source.up.patches"].startswith("fix.patch (")
    assert "cannot apply the patches" in lab.run("bake", code=2).stderr

    lab.write("patches/fix.patch", "--- a/version.txt\n+++ b/version.txt\n@@ -1 +1 @@\n-2.0\n+2.1\n")
    replay = lab.json("plan", "--night", night["lock"]["date"])
    assert [image["status"] for image in replay["images"]] == ["reuse", "reuse"]
    release, head = lab.json("plan", code=1)["images"]
    assert "the patch fix.patch conflicts in version.txt" in release["reason"]
    assert (release["status"], head["status"]) == ("failed", "build")


def written(repo, tmp_path, files, *command):
    """A patch of this change, as this command writes it."""
    repo.commit(files)
    done = subprocess.run(command, cwd=repo.path, capture_output=True, check=False)
    (tmp_path / "own.patch").write_bytes(done.stdout)
    repo.git("reset", "--hard", "HEAD^")
    return str(tmp_path / "own.patch")


@pytest.mark.parametrize(
    "options",
    [
        "diff HEAD^",
        "diff HEAD^ --no-prefix",
        "diff HEAD^ -U0",
        "diff HEAD^ -U1",
        "diff HEAD^ --src-prefix=old/ --dst-prefix=new/",
        "diff HEAD^ --src-prefix=x/y/ --dst-prefix=x/z/",
        "diff HEAD^ --no-renames --full-index",
        "diff HEAD^ --function-context",
        "show",
        "log -1 -p --stat",
        "format-patch -1 --stdout --no-prefix",
    ],
)
def test_however_git_writes_a_patch_it_makes_its_authors_change_or_is_refused(forge, up, tmp_path, options):
    change = {"lib/new": "new\n", "src/a.c": text(n5="five")}
    file = written(up, tmp_path, change, "git", *options.split())
    source = {"git": up.url, "patches": [file]}
    if any(odd in options for odd in ("no-prefix", "-U0", "x/y/")):
        assert "write it with plain `git diff" in resolved(up=source).errors["up"]
    else:
        ours = forge.ours(source)
        up.commit(change)
        assert ours == forge.cloned(up.url)


def test_a_conflict_is_not_mistaken_for_a_patch_that_upstream_has_taken(up):
    file = patch_file(up, {"b.c": text(n5="mended")})
    up.commit({"b.c": text(n5="rewritten") + "line 4\nmended\nline 6\n"})
    assert "b.c" in resolved(up={"git": up.url, "patches": [file]}).errors["up"]


def test_of_two_commits_in_one_file_upstream_may_have_the_first(forge, up, tmp_path):
    up.commit({"b.c": text(n5="first")})
    file = written(up, tmp_path, {"b.c": text(n5="first", n20="second")}, "git", "format-patch", "-2", "--stdout")
    assert content(forge.ours({"git": up.url, "patches": [file]}), "b.c") == text(n5="first", n20="second")


def test_a_file_that_moves_a_submodule_is_refused(up, tmp_path):
    for commit in ("1" * 40, "2" * 40):
        up.git("update-index", "--add", "--cacheinfo", f"160000,{commit},third")
        up.git("commit", "-m", "Move the submodule")
    (tmp_path / "move.patch").write_text(up.git("diff", "HEAD^", "HEAD") + "\n")
    up.git("reset", "--hard", "HEAD^")
    assert "moves a submodule" in resolved(up={"git": up.url, "patches": [str(tmp_path / "move.patch")]}).errors["up"]


@pytest.mark.parametrize("own_commits", [0, 1])
def test_a_pick_that_was_fast_forwarded_into_main_does_not_bring_main_along(up, own_commits):
    up.git("branch", "release")
    up.commit({"unreleased.c": "1"})
    pull_request(up, {"b.c": text(n5="picked")})
    up.git("merge", "--ff-only", "refs/pull/7/head")
    up.git("checkout", "--quiet", "release")
    for _ in range(own_commits):
        up.commit({"release.txt": "1"})
    up.git("checkout", "--quiet", "main")
    lock = resolved(up={"git": up.url, "ref": "release", "patches": [{"pick": "refs/pull/7/head"}]})
    assert "pick each by its id" in lock.errors["up"]


@pytest.mark.parametrize("line_end", [None, b"\r\n", b"\n"], ids=["as git wrote it", "CRLF", "LF"])
def test_a_patch_applies_to_files_with_crlf_however_it_was_saved(forge, up, line_end):
    def windows(**changed):
        return {"run.bat": text(**changed).replace("\n", "\r\n"), "é.bat": text(**changed).replace("\n", "\r\n")[:-2]}

    up.commit(windows())
    change = windows(n5="five", n29="last") | {"b.c": text(n5="five")}
    file = Path(patch_file(up, change))
    if line_end:
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", line_end))
    source = {"git": up.url, "patches": [str(file)]}
    ours = forge.ours(source)
    up.commit(change)
    assert ours == forge.cloned(up.url)
    assert "can go" in resolved(up=source).warnings[0]
