"""The caches of checks, ccache's counters, and the comparison of two builds' files."""

import io
import random
import shutil
import tarfile
import uuid
import zipfile
from types import SimpleNamespace

import pytest

from nightly.build.reproducible import differing_files
from nightly.cache.archives import best_archive
from nightly.cache.kernels import KernelCache
from nightly.cache.mounts import Listing, ccache_counts
from nightly.cache.stored import CacheName, CacheSpec, CacheTag, StoredCaches
from nightly.cache.sync import CacheSync
from nightly.records.documents import FolderDocuments
from nightly.support.errors import NightlyError
from nightly.support.state import State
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


def kernel_cache(folder, max_size=10**6):
    """As a new run on a new machine opens it."""
    scratch = folder / uuid.uuid4().hex
    scratch.mkdir()
    caches = StoredCaches(FolderDocuments(folder / "store"), "")
    sync = CacheSync(caches, CacheSpec("kernels", "app", "checks", "cell", 10**12), State(scratch), scratch)
    cache = KernelCache(sync, max_size, scratch)
    return cache, cache.current("cell", CacheName("old", "key"))


def test_of_format_1_the_exact_key_comes_first_then_the_newest_of_the_prefix():
    stored = [CacheTag.parse(name) for name in ("files-p.k.1", "files-p.other.10", "files-p.k.2", "files-q.k.30")]
    assert [best_archive(stored, CacheName("p", key)).name for key in ("k", "new")] == [
        "files-p.k.2",
        "files-p.other.10",
    ]


def test_the_cap_takes_whole_kernels_and_no_path_leads_outside(tmp_path):
    files = {f"top/{name}": bytes(10) for name in ("old/a", "old/b", "new/a", "new/b", "../../etc/x")}
    cache, _ = kernel_cache(tmp_path, max_size=35)
    cache.merge(tar(tmp_path / "part", files))
    cache.save()
    assert names(kernel_cache(tmp_path)[1]) == ["cache/new/a", "cache/new/b"]


def test_a_kernel_cache_loses_nobodys_entries_and_stores_each_once(tmp_path):
    kernels = {f"top/{number}/kernel": random.randbytes(50_000) for number in range(8)}
    StoredCaches(FolderDocuments(tmp_path / "store"), "").documents.put(
        "files-old.key.1", b"{}", tar(tmp_path / "archive", {"cache/archived": b"x"})
    )
    cache, _ = kernel_cache(tmp_path)

    def check(number):
        cache.merge(tar(tmp_path / f"copy{number}", dict(list(kernels.items())[: number + 1])))
        cache.save()

    in_parallel(check, range(8))
    FolderDocuments(tmp_path / "store").delete("files-old.key.1")
    assert names(kernel_cache(tmp_path)[1]) == [*(f"cache/{number}/kernel" for number in range(8)), "cache/archived"]
    assert sum(blob.stat().st_size for blob in (tmp_path / "store/blobs").iterdir()) < 1.1 * 8 * 50_000


def test_a_kernels_new_time_travels(tmp_path):
    for files in ({"top/a": b"a"}, {"top/b": b"b", "top/a": b"a"}):  # `tar` gives each its place for a time
        cache, _ = kernel_cache(tmp_path)
        cache.merge(tar(tmp_path / "part", files))
        cache.save()
    with tarfile.open(kernel_cache(tmp_path)[1]) as restored:
        assert restored.getmember("cache/a").mtime == 1


def test_a_cache_does_not_take_the_last_of_the_disk(tmp_path, monkeypatch):
    cache, _ = kernel_cache(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1500))
    with pytest.raises(NightlyError, match=r"it needs 1 kB in .*, where only 1\.5 kB are free"):
        cache.merge(tar(tmp_path / "copy", {"top/kernel": bytes(1000)}))


@pytest.mark.parametrize("root", ["./", "./ccache/"])
def test_ccaches_temporary_files_stay_behind(tmp_path, root):
    lines = [f"81a4 1 1 1 1 {root}{name}\n" for name in ("tmp/inode-cache-64.v2", "a/b/stats", "ccache.conf")]
    listed = {"id": "1", "clock": "1", "checksums": "", "counters": f"{root}a/b/stats:1:0\n", "files": "".join(lines)}
    for name, text in listed.items():
        (tmp_path / name).write_text(text)
    assert [file.path.decode() for file in Listing(tmp_path).files()] == [f"{root[2:]}ccache.conf"]


def test_ccaches_counters_survive_being_zeroed():
    before = "a/stats:5:10\na/stats:23:7\na/stats:32:0\n"
    counted_on = ccache_counts(before, "a/stats:5:11\na/stats:23:9\na/stats:32:0\nb/stats:9:1\n")
    zeroed = ccache_counts(before, "a/stats:5:1\na/stats:23:9\na/stats:32:99\n")
    assert [(counts.hits, counts.misses) for counts in (counted_on, zeroed)] == [(3, 1), (9, 1)]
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
