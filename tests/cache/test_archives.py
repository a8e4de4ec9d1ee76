from nightly.cache.archives import best_archive
from nightly.cache.stored import CacheName, CacheTag


def test_of_format_1_the_exact_key_comes_first_then_the_newest_of_the_prefix():
    stored = [CacheTag.parse(name) for name in ("files-p.k.1", "files-p.other.10", "files-p.k.2", "files-q.k.30")]
    assert [best_archive(stored, CacheName("p", key)).name for key in ("k", "new")] == [
        "files-p.k.2",
        "files-p.other.10",
    ]
