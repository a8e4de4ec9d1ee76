import pytest

from nightly.cache.mounts import Listing, ccache_counts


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
