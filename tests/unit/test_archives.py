"""Cache archives, and the comparison of two builds' files."""

import io
import tarfile
import time
import zipfile

from nightly.build.reproducible import differing_files
from nightly.engine.mounts import ccache_counts
from nightly.store import caches
from nightly.store.caches import Archive, Caches, KernelCache, best, pack
from nightly.store.documents import FolderDocuments
from nightly.support.stop import in_parallel


def tar(path, files):
    with tarfile.open(path, "w") as archive:
        for time_, (name, content) in enumerate(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), time_
            archive.addfile(member, io.BytesIO(content))
    return path


def names(path):
    with tarfile.open(path) as archive:
        return sorted(archive.getnames())


def test_the_exact_key_comes_first_then_the_newest_of_the_prefix():
    exact, newer = Archive("", "p", "k", 1), Archive("", "p", "other", 2)
    stored = [exact, newer, Archive("", "q", "k", 3), Archive("pr-1", "p", "k", 4)]
    assert [best(stored, "", "p", key) for key in ("k", "new")] == [exact, newer]
    assert best(stored, "pr-1", "p", "k") == stored[-1]
    assert best(stored, "pr-2", "p", "k") == exact
    assert [Archive.parse(archive.name) for archive in stored] == stored


def test_the_cap_takes_whole_kernels_and_no_path_leads_outside(tmp_path):
    files = {f"top/{name}": bytes(10) for name in ("old/a", "old/b", "new/a", "new/b", "../../etc/x")}
    part = tar(tmp_path / "part", files)
    pack([part], tmp_path / "kernels", 35, whole_folders=True)
    assert names(tmp_path / "kernels") == ["cache/new/a", "cache/new/b"]
    pack([part], tmp_path / "objects", 35, whole_folders=False)
    assert names(tmp_path / "objects") == ["cache/new/a", "cache/new/b", "cache/old/b"]


def test_a_kernel_cache_has_one_writer_at_a_time_and_loses_nobodys_entries(tmp_path, monkeypatch):
    writing, most = [], []

    def slow_pack(*arguments, **options):
        writing.append(1)
        time.sleep(0.02)
        most.append(len(writing))
        pack(*arguments, **options)
        writing.pop()

    monkeypatch.setattr(caches, "pack", slow_pack)
    store = FolderDocuments(tmp_path / "store")
    cache = KernelCache(Caches(store, ""), "p", "k", 10**6, tmp_path)

    def check(number):
        cache.merge(tar(tmp_path / f"copy{number}", {f"top/{number}/kernel": b"x"}))
        cache.save()

    in_parallel(check, range(8))
    assert max(most) == 1
    assert len(store.names()) == 1
    tomorrow = KernelCache(Caches(store, ""), "p", "next", 10**6, tmp_path)
    assert names(tomorrow.current()) == [f"cache/{number}/kernel" for number in range(8)]


def test_ccaches_counters_survive_being_zeroed():
    before = "a/stats:5:10\na/stats:23:7\na/stats:32:0\n"
    assert ccache_counts(before, "a/stats:5:11\na/stats:23:9\na/stats:32:0\nb/stats:9:1\n") == (3, 1)
    assert ccache_counts(before, "a/stats:5:1\na/stats:23:9\na/stats:32:99\n") == (9, 1)
    assert ccache_counts("", "") is None


def test_differences_are_named_inside_wheels(tmp_path):
    def wheel(content, year):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for name, text in (("same.py", "same"), ("lib.so", content)):
                archive.writestr(zipfile.ZipInfo(name, (year, 1, 1, 0, 0, 0)), text)
        return data.getvalue()

    first = {"same": b"", "a.whl": wheel("1", 2020), "b.whl": wheel("1", 2020), "file": b"1", "only": b""}
    second = {"a.whl": wheel("2", 2020), "b.whl": wheel("1", 2021), "file": b"2", "same": b""}
    assert differing_files(tar(tmp_path / "1", first), tar(tmp_path / "2", second)) == [
        "/a.whl!lib.so",
        "/b.whl (only in times, order or mode)",
        "/file",
        "/only (in one build only)",
    ]
