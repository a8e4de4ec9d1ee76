"""Compares a folder's files with a stored cache's: what to restore, what to save, and which layers to compact.

The two lists are SQLite tables in a scratch file, so memory does not grow with the number of files.
"""

import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.cache.catalog import DELETED, UNCHANGED, CacheFile, Layer, new_folders, pack_numbers, write_index

# Compaction keeps the layers' bytes within this multiple of the bytes that are still needed.
MAX_BLOAT = 1.45
MAX_LAYERS = 100
# A large save is cut into layers. Files that were compiled together tend to go stale together, and then their layer
# is dropped without uploading anything again.
_LAYERS_PER_CACHE, _MIN_LAYER, _MAX_LAYER = 24, 4 << 20, 512 << 20
# A layer's paths, with their folders, must fit on one command line of tar.
_MAX_PATH_BYTES, _BYTES_PER_ARGUMENT = 1 << 20, 12
_FEW_FILES = 2000

# `used` is the number of a build. `listing` is that of the last listing which had the file, and `changed` that of the
# last in which a build had changed it. `ours` is set if the stored version was packed from this very folder.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE local (path PRIMARY KEY, size, mtime, checksum, inode, used, changed, listing) WITHOUT ROWID;
CREATE TABLE stored (path PRIMARY KEY, size, mtime, checksum, used, layer, line, ours, later_mtime) WITHOUT ROWID;
"""
_EQUAL = "(local.size = stored.size AND local.checksum = stored.checksum)"
_UNSAVED = "(local.changed > :saved)"
# A file's time cannot tell which version is newer, since a build may set any. ccache's files only grow.
_LOCAL_IS_NEWER = f"({_UNSAVED} OR iif(local.checksum = '', local.size > stored.size, stored.ours))"
_MISSING = f"(local.path IS NULL OR local.listing = :listing AND NOT {_EQUAL} AND NOT {_LOCAL_IS_NEWER})"
_OTHER_TIME = f"({_EQUAL} AND local.mtime != stored.mtime AND local.checksum NOT IN ('', 'folder'))"
_NEEDED = "(stored.checksum != '' OR stored.used >= :since)"


@dataclass(frozen=True)
class NewLayer:
    """A layer that is yet to be packed, from the files that its index lists."""

    id: str
    index: Path
    file_bytes: int
    last_used: str


class CacheIndex:
    """The folder's side is called local. A file that was there and is gone keeps its row, with an older listing."""

    def __init__(self, file: Path) -> None:
        self.listing = 0  # the number of the last one
        self.saved_listing = 0  # of the last one that has been stored
        self._db = sqlite3.connect(file, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._layers: list[Layer] = []

    def _sql(self, statement: str, **values: object) -> sqlite3.Cursor:
        return self._db.execute(statement, {"listing": self.listing, "saved": self.saved_listing, **values})

    def close(self) -> None:
        """Lets go of the scratch file."""
        self._db.close()

    def load(self, layers: Sequence[Layer], files_of: Callable[[Layer], Iterable[CacheFile]], folder_id: str) -> None:
        """Takes these layers, oldest first, for the stored cache."""

        def rows() -> Iterator[tuple[object, ...]]:
            for number, layer in enumerate(layers):
                ours = bool(folder_id) and layer.packed_from == folder_id
                for line, (file, (used, later)) in enumerate(zip(files_of(layer), layer.lines(), strict=True)):
                    if used != DELETED:
                        mtime = file.mtime if later == UNCHANGED else later
                        yield file.path, file.size, mtime, file.checksum, used, number, line, ours, later

        self._layers = list(layers)
        # A deletion that has been stored is over, and another builder may have made the file again.
        self._sql("DELETE FROM local WHERE listing < :saved")
        self._sql("DELETE FROM stored")
        self._db.executemany("REPLACE INTO stored VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows())

    def forget_folder(self) -> None:
        """Starts over with another folder, whose lack of a file does not mean that it was deleted."""
        self._sql("DELETE FROM local")

    def observe(self, files: Iterable[CacheFile], build: int = 0, started: float = float("inf")) -> None:
        """Takes a complete listing of the folder.

        During a build, give its number and its start on the folder's clock: what is new or touched was used by it.
        """
        self.listing += 1
        changed = self.listing if build else 0
        differs = "size != excluded.size OR checksum != excluded.checksum"
        touched = "mtime != excluded.mtime"
        try:
            self._db.executemany(
                f"""INSERT INTO local VALUES (?, ?, ?, ?, ?, {build}, {changed}, {self.listing})
                ON CONFLICT (path) DO UPDATE SET
                    used = max(used, iif({differs} OR {touched} OR mtime >= ?, {build}, 0)),
                    changed = max(changed, iif({differs} OR {touched} AND checksum != '', {changed}, 0)),
                    (size, mtime, checksum) = (excluded.size, excluded.mtime, excluded.checksum),
                    (inode, listing) = (excluded.inode, excluded.listing)""",
                ((*file, started) for file in files),
            )
        except BaseException:
            self.forget_folder()  # half a listing would pass for deletions
            raise

    def used_bytes(self, build: int) -> int:
        """Returns the size of the ccache entries that a build used."""
        query = "SELECT total(size) FROM local WHERE checksum = '' AND used = :build AND listing = :listing"
        return int(self._sql(query, build=build).fetchone()[0])

    def layers_to_restore(self) -> list[Layer]:
        """Returns the layers with a file that the folder lacks, or has in an older version."""
        query = f"SELECT DISTINCT layer FROM stored LEFT JOIN local USING (path) WHERE {_MISSING} ORDER BY layer"
        return [self._layers[number] for (number,) in self._sql(query)]

    def not_to_restore(self, layer: Layer, index: Iterable[CacheFile]) -> Iterator[bytes]:
        """Yields the paths in a layer that were deleted or replaced since, or that the folder has already."""
        query = f"SELECT line FROM stored LEFT JOIN local USING (path) WHERE layer = :layer AND {_MISSING}"
        wanted = {line for (line,) in self._sql(query, layer=self._layers.index(layer))}
        return (file.path for line, file in enumerate(index) if line not in wanted)

    def times_to_restore(self) -> dict[bytes, int]:
        """Returns the right time of each file that the folder has with the right content but with another time."""
        query = f"SELECT path, stored.mtime FROM stored JOIN local USING (path) WHERE {_OTHER_TIME} AND NOT {_UNSAVED}"
        return dict(self._sql(query))

    def note_restored(self, layer: Layer) -> None:
        """Counts as deleted what a restored layer did not bring: it vanished while the layer was packed."""
        self._sql(
            "INSERT OR IGNORE INTO local SELECT path, 0, 0, '', 0, 0, 0, :listing - 1 FROM stored WHERE layer = :layer",
            layer=self._layers.index(layer),
        )

    def changes(
        self, max_size: int, needed_since: int, folder: Path, *, also_unused: bool
    ) -> tuple[list[Layer], list[NewLayer]]:
        """Returns the layers that a save keeps and those that it adds, whose indexes it writes into the folder.

        A ccache entry that no build has used is saved only with `also_unused`: compaction may have just dropped it.
        Call `load` before the next comparison.
        """
        self._sql("DELETE FROM stored WHERE path IN (SELECT path FROM local WHERE listing != :listing)")
        self._sql(
            "UPDATE stored SET used = local.used FROM local WHERE local.path = stored.path AND local.used > stored.used"
        )
        self._sql(
            f"""UPDATE stored SET (mtime, later_mtime) = (local.mtime, local.mtime) FROM local
            WHERE local.path = stored.path AND {_OTHER_TIME} AND {_UNSAVED}"""
        )
        is_new = f"(stored.path IS NULL OR NOT {_EQUAL} AND {_LOCAL_IS_NEWER})"
        self._take(f"{is_new} AND (local.checksum != '' OR local.used OR :all)", all=also_unused)
        self._cap(max_size)
        for number in self._layers_to_compact(needed_since):
            self._take(f"layer = :layer AND {_NEEDED}", layer=number, since=needed_since)
            self._sql("DELETE FROM stored WHERE layer = :layer", layer=number)
        # tar keeps hard links only among the files of one archive.
        self._take("inode AND inode IN (SELECT inode FROM local JOIN stored USING (path) WHERE layer IS NULL)")
        return self._kept_layers(), list(self._new_layers(folder))

    def _take(self, condition: str, **values: object) -> None:
        """Marks local files for a new layer. `line` tells those that only move from those that are new."""
        self._sql(
            f"""REPLACE INTO stored SELECT path, local.size, local.mtime, local.checksum,
                max(local.used, ifnull(stored.used, 0)), NULL, ifnull({_EQUAL} AND (layer NOTNULL OR line), 0), 1, NULL
            FROM local LEFT JOIN stored USING (path) WHERE listing = :listing AND {condition}""",
            **values,
        )

    def _cap(self, max_size: int) -> None:
        """Deletes the least recently used files past the cap. One that could never fit pushes no other out."""
        self._sql("DELETE FROM stored WHERE size > :cap", cap=max_size)
        if self._stored_bytes() > max_size:
            running = "SELECT path, sum(size) OVER (ORDER BY used DESC, mtime DESC, path) AS running FROM stored"
            self._sql(
                f"DELETE FROM stored WHERE path IN (SELECT path FROM ({running}) WHERE running > :cap)", cap=max_size
            )

    def _stored_bytes(self) -> float:
        return float(self._sql("SELECT total(size) FROM stored").fetchone()[0])

    def _layers_to_compact(self, since: int) -> list[int]:
        """Chooses the emptiest layers while there is too much bloat, and the smallest while there are too many."""
        rows = self._sql(
            f"""SELECT layer, total(iif({_NEEDED}, stored.size, 0)), count(*),
                total({_NEEDED} AND NOT ifnull(listing = :listing AND {_EQUAL}, 0))
            FROM stored LEFT JOIN local USING (path) GROUP BY layer""",
            since=since,
        ).fetchall()
        needed = {number: size for number, size, _, _ in rows}
        excess = needed.get(None, 0) - MAX_BLOAT * sum(needed.values())  # the files for new layers have no number
        size, movable = {}, {}
        for number, _, files, lacking in rows:
            if number is not None:
                size[number] = self._layers[number].file_bytes
                excess += size[number]
                if not lacking:  # a layer can go only if the folder has all that is still needed of it
                    movable[number] = files
        chosen = []
        small = []
        for number in sorted(movable, key=lambda number: needed[number] / (size[number] or 1)):
            if excess > 0 and needed[number] * MAX_BLOAT < size[number]:
                chosen.append(number)
                excess -= size[number] - needed[number]
            elif movable[number] < _FEW_FILES and size[number] < _MAX_LAYER / 4:
                small.append(number)
        if len(size) - len(chosen) > MAX_LAYERS:
            chosen += sorted(small, key=lambda number: (needed[number], number))[: MAX_LAYERS // 4]
        return chosen

    def _kept_layers(self) -> list[Layer]:
        lines: dict[int, list[tuple[int, int]]] = {}
        rows = self._sql("SELECT layer, line, used, later_mtime FROM stored WHERE layer NOTNULL")
        for number, line, used, later_mtime in rows:
            if number not in lines:
                lines[number] = [(DELETED, UNCHANGED)] * len(self._layers[number].lines())
            lines[number][line] = used, later_mtime
        return [self._layers[number].with_lines(lines[number]) for number in sorted(lines)]

    def _new_layers(self, folder: Path) -> Iterator[NewLayer]:
        limit = min(max(self._stored_bytes() / _LAYERS_PER_CACHE, _MIN_LAYER), _MAX_LAYER)
        rows = self._sql(
            """SELECT path, stored.size, stored.mtime, stored.checksum, inode, stored.used
            FROM stored JOIN local USING (path) WHERE layer IS NULL
            ORDER BY line AND NOT inode, stored.mtime, inode, path"""
        )
        row = rows.fetchone()

        def fill(sizes: list[int], last_used: list[int]) -> Iterator[CacheFile]:
            nonlocal row
            total = inode = path_bytes = 0
            folders: set[bytes] = set()
            while row and path_bytes < _MAX_PATH_BYTES:
                file = CacheFile(*row[:5])
                is_hard_link_to_last = inode and file.inode == inode
                if total >= limit and not is_hard_link_to_last:
                    return
                for path in (*new_folders(file.path, folders), file.path):
                    path_bytes += len(path) + _BYTES_PER_ARGUMENT
                total, inode = total + file.size, file.inode
                sizes.append(file.size)
                last_used.append(row[5])
                yield file
                row = rows.fetchone()

        while row:
            name = uuid.uuid4().hex[:16]
            sizes: list[int] = []
            last_used: list[int] = []
            write_index(fill(sizes, last_used), folder / f"{name}.index")
            yield NewLayer(name, folder / f"{name}.index", sum(sizes), pack_numbers(last_used))
