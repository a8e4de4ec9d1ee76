"""What moves between a folder and a stored cache. Folders are dictionaries here, and layers have no bytes."""

import itertools
import random
import uuid
from datetime import timedelta

import pytest

from nightly.cache import index, sync
from nightly.cache.blobs import FolderBlobs
from nightly.cache.catalog import CCACHE_ENTRY, CacheFile
from nightly.cache.stored import CacheSpec, CacheTag, StoredCaches
from nightly.cache.sync import CacheSync
from nightly.records.documents import FolderDocuments
from nightly.support.clock import now
from nightly.support.state import State

MB = 1 << 20
clock = itertools.count(1)


class Run:
    """One run on one builder. It counts the bytes that would travel."""

    def __init__(self, folder, files=None, key="all", scope="", max_size=10**12):
        self.files = {} if files is None else files
        self.scratch = folder / uuid.uuid4().hex
        self.scratch.mkdir()
        self.caches = StoredCaches(FolderDocuments(folder / "nightly-cache"), scope)
        spec = CacheSpec("objects", "app", "linux/amd64", key, max_size)
        self.sync = CacheSync(self.caches, spec, State(self.scratch), self.scratch)
        self.sync.note_new_folder(self.scratch.name if files is None else f"kept-{id(files)}")
        self.up = self.down = 0

    def restore(self):
        self.sync.index.observe(self.files.values())
        self.sync.start()
        for layer in self.sync.index.layers_to_restore():
            self.down += layer.file_bytes
            skipped = set(self.sync.not_to_restore(layer))
            self.files.update({file.path: file for file in self.sync.files_of(layer) if file.path not in skipped})
        self.sync.index.observe(self.files.values())
        for path, mtime in self.sync.index.times_to_restore().items():
            self.files[path] = self.files[path]._replace(mtime=mtime)
        self.sync.index.observe(self.files.values())
        return self

    def compile(self, names, cell="a", full=True, checksum=CCACHE_ENTRY, deletes=(), mtime=None):
        """Touches or makes a file for each name, and gives the number of misses."""
        number, misses = self.sync.begin_build(cell), 0
        for name in map(str.encode, map(str, names)):
            misses += name not in self.files
            self.files[name] = CacheFile(name, MB, mtime or next(clock), checksum)
        for name in deletes:
            del self.files[name.encode()]
        self.sync.index.observe(self.files.values(), number)
        if full:
            self.sync.note_full_build(cell)
        return misses

    def plan(self):
        return self.sync.plan_save(self.scratch)

    def save(self, plan=None):
        plan, contents = plan or self.plan(), []
        for new in plan.new_layers:
            self.up += new.file_bytes
            (self.scratch / "layer.tar").write_text(new.id)
            contents.append(self.caches.blobs.put(self.scratch / "layer.tar"))
        self.sync.commit(plan, contents)
        return self

    def build(self, names, **options):
        self.restore()
        self.misses = self.compile(names, **options)
        return self.save()


def stored(folder, **options):
    return sorted(path.decode() for path in Run(folder, **options).restore().files)


def catalogs(folder):
    return [path.stem for path in (folder / "nightly-cache").glob("*.json")]


@pytest.mark.parametrize("seed", range(3))
def test_over_many_nights_downloads_and_uploads_stay_near_what_is_needed(tmp_path, seed):
    chance, revisions = random.Random(seed), [0] * 200
    uploaded = new = 0
    for share in [0, *chance.choices([0.02, 0.02, 0.2, 0.2, 0.6], k=20)]:
        start = chance.randrange(200)
        changed = {(start + offset) % 200 for offset in range(round(share * 200))}
        revisions = [revision + (unit in changed) for unit, revision in enumerate(revisions)]
        run = Run(tmp_path).build(f"{unit}-{revision}" for unit, revision in enumerate(revisions))
        assert run.misses == (len(changed) or 200)
        assert run.down <= 1.5 * 200 * MB
        uploaded, new = uploaded + run.up, new + run.misses * MB
    assert uploaded <= 1.2 * new
    assert len(catalogs(tmp_path)) == 1
    assert len(list((tmp_path / "nightly-cache/blobs").iterdir())) < 4 * index.MAX_LAYERS


def test_a_kept_builder_downloads_nothing_and_does_not_upload_again_what_compaction_dropped(tmp_path):
    files = {}
    for night in range(4):
        run = Run(tmp_path, files).build(range(night * 50, night * 50 + 50))
        assert (run.down, run.up) == (0, 50 * MB)
    assert len(stored(tmp_path)) <= 75


@pytest.mark.parametrize(
    "night",
    [
        {"names": range(100, 110)},  # upstream builds far less than usual
        {"names": range(100, 200), "full": False},  # it fails, or a step is cached
        {"names": range(100, 200), "cell": "b"},  # only another cell is built
        {"names": range(100, 200), "checksum": "of-no-ccache"},  # nothing shows what is used
    ],
)
def test_a_night_that_is_not_like_the_others_drops_nothing(tmp_path, night):
    Run(tmp_path).build(range(100), checksum=night.get("checksum", CCACHE_ENTRY))
    for _ in range(2):
        Run(tmp_path).build(**night)
    assert Run(tmp_path).build(range(100), checksum=night.get("checksum", CCACHE_ENTRY)).misses == 0


def test_a_build_that_was_saved_while_it_ran_still_counts_as_a_full_one(tmp_path):
    Run(tmp_path).build(range(100))
    run = Run(tmp_path).restore()
    run.compile(range(100, 200), full=False)
    run.save()
    run.sync.note_full_build("a")
    run.save()
    assert len(stored(tmp_path)) <= 145


def test_the_files_of_a_cell_that_is_no_longer_built_leave_in_the_end(tmp_path, monkeypatch):
    Run(tmp_path).build(range(100), cell="old")
    monkeypatch.setattr(sync, "now", lambda: now() + timedelta(days=15))
    Run(tmp_path).build(range(100, 200), cell="new")
    assert 100 <= len(stored(tmp_path)) <= 145


def test_machines_that_save_at_once_lose_nothing_and_a_deletion_holds(tmp_path):
    Run(tmp_path).build(["old", "gone"], full=False)
    first, second = Run(tmp_path).restore(), Run(tmp_path).restore()
    first.compile(["first"], full=False, deletes=["gone"])
    second.compile(["second"], cell="b", full=False)
    plans = first.plan(), second.plan()
    seen_by_both = first.caches.read(first.sync.spec.name)
    for run, plan in zip((first, second), plans, strict=True):
        run.caches.read = lambda *_: seen_by_both
        run.save(plan)
    assert len(catalogs(tmp_path)) == 2
    assert stored(tmp_path) == ["first", "old", "second"]
    Run(tmp_path).build(["third"], full=False)
    assert (len(catalogs(tmp_path)), stored(tmp_path)) == (1, ["first", "old", "second", "third"])


def test_a_cell_that_starts_while_a_sibling_saves_finds_the_newer_catalog(tmp_path, monkeypatch):
    Run(tmp_path).build(["old"])
    sibling, read = Run(tmp_path).restore(), FolderBlobs.read

    def saved_meanwhile(shelf, name):
        monkeypatch.setattr(FolderBlobs, "read", read)
        sibling.compile(["new"], full=False)
        sibling.save()
        return read(shelf, name)

    monkeypatch.setattr(FolderBlobs, "read", saved_meanwhile)
    assert stored(tmp_path) == ["new", "old"]


def test_after_a_cuda_bump_a_cell_starts_from_the_newest_cache_without_uploading_it(tmp_path, monkeypatch):
    older, newer = Run(tmp_path, key="11").restore(), Run(tmp_path, key="12").restore()
    older.compile(["older"])
    monkeypatch.setattr(sync, "now", lambda: now() + timedelta(days=1))
    newer.compile(["newer"])
    newer.save()
    older.save()
    run = Run(tmp_path, key="13").build(["newer"])
    assert (list(run.files), run.misses, run.up) == ([b"newer"], 0, 0)


@pytest.mark.parametrize("mtime", [50, 100, 200])
def test_a_kept_builders_older_version_gives_way_whatever_its_time(tmp_path, mtime):
    kept = {}
    Run(tmp_path, kept).build(["file"], checksum="older", mtime=100)
    Run(tmp_path).build(["file"], checksum="newer", mtime=mtime)
    assert Run(tmp_path, kept).build([]).up == 0
    assert [files[b"file"].checksum for files in (kept, Run(tmp_path).restore().files)] == ["newer", "newer"]


def test_a_version_that_was_saved_earlier_in_the_run_gives_way_too(tmp_path):
    long_run = Run(tmp_path).build(["file"], checksum="older")
    Run(tmp_path).build(["file"], checksum="newer")
    assert long_run.build([]).files[b"file"].checksum == "newer"


def test_a_file_that_was_deleted_earlier_in_the_run_comes_back_if_another_builder_makes_it(tmp_path):
    long_run = Run(tmp_path).build(["file", "other"], checksum="x").build([], deletes=["file"])
    Run(tmp_path).build(["file"], checksum="x")
    assert b"file" in long_run.build([]).files
    assert stored(tmp_path) == ["file", "other"]


def test_a_version_that_a_kept_builder_could_not_save_is_saved_the_next_night(tmp_path):
    kept = {}
    Run(tmp_path, kept).build(["file"], checksum="older")
    Run(tmp_path, kept).restore().compile(["file"], checksum="newer")
    Run(tmp_path, kept).build([])
    assert Run(tmp_path).restore().files[b"file"].checksum == "newer"


@pytest.mark.parametrize("mtime", [50, 200])
def test_a_new_time_reaches_wiped_and_kept_builders_without_an_upload(tmp_path, mtime):
    kept = {}
    Run(tmp_path, kept).build(["file"], checksum="same", mtime=100)
    assert Run(tmp_path).build(["file"], checksum="same", mtime=mtime).up == 0
    assert Run(tmp_path, kept).build([]).down == 0
    assert [files[b"file"].mtime for files in (kept, Run(tmp_path).restore().files)] == [mtime, mtime]


def test_where_deletion_is_refused_the_names_run_out_but_nothing_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(FolderBlobs, "tidy", lambda *_: None)
    for night in range(15):
        run = Run(tmp_path).build(range(night * 20, night * 20 + 50))
        assert run.misses == (20 if night else 50)
        assert run.down <= 75 * MB
    assert len(catalogs(tmp_path)) == 8


def test_the_cap_drops_the_least_recently_used_and_a_kept_builder_does_not_bring_them_back(tmp_path):
    files = {}
    for names in ("abc", "a", "d"):
        Run(tmp_path, files, max_size=2 * MB).build(names, checksum="x")
    assert stored(tmp_path) == ["a", "d"]
    assert Run(tmp_path, files, max_size=2 * MB).build([], checksum="x").up == 0


def test_many_small_saves_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MAX_LAYERS", 8)
    run = Run(tmp_path).restore()
    for number in range(20):
        run.compile([number], full=False)
        run.save()
    assert len(run.caches.read(run.sync.spec.name)[0].catalog.layers) <= 10
    assert len(stored(tmp_path)) == 20


def test_a_catalog_that_cannot_be_read_is_a_warning_and_stays(tmp_path, caplog):
    run = Run(tmp_path).build(["old"])
    newer = tmp_path / "nightly-cache" / f"{CacheTag('', 'catalog', run.sync.spec.name, 'ff').name}.json"
    newer.write_text('{"format": 99}')
    run = Run(tmp_path).build(["old", "new"])
    assert (run.misses, newer.exists()) == (1, True)
    assert "upgrade nightly" in caplog.messages[0]
