import random
import shutil
import tarfile
import uuid
from types import SimpleNamespace

import pytest

from nightly.cache.kernels import KernelCache
from nightly.cache.stored import CacheName, CacheSpec, StoredCaches
from nightly.cache.sync import CacheSync
from nightly.records.documents import FolderDocuments
from nightly.support.errors import NightlyError
from nightly.support.state import State
from nightly.support.stop import in_parallel
from tests.helpers.layers import tar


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
