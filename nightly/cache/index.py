"""Compares a folder's files with a stored cache's: what to restore, what to save, and which layers to compact.

The two lists are SQLite tables in a scratch file, so memory does not grow with the number of files.
"""

import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.cache.catalog import DELETED, Layer, pack_numbers, unpack_numbers, write_index
from nightly.cache.files import CacheFile, new_folders

# Compaction keeps the layers' bytes within this multiple of the bytes that are still needed.
MAX_BLOAT = 1.45
MAX_LAYERS = 100
# A large save is cut into layers. Files that were compiled together tend to go stale together, and then their layer
# is dropped without uploading anything again.
_LAYERS_PER_CACHE, _MIN_LAYER, _MAX_LAYER = 24, 4 << 20, 512 << 20
# A layer's paths, with their folders, must fit on one command line of tar.
_MAX_PATH_BYTES, _BYTES_PER_ARGUMENT = 1 << 20, 12
_FEW_FILES = 2000

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE local (path PRIMARY KEY, size, mtime, checksum, inode, used, changed, look) WITHOUT ROWID;
CREATE TABLE stored (path PRIMARY KEY, size, mtime, checksum, used, layer, line) WITHOUT ROWID;
"""
_EQUAL = "(local.size = stored.size AND local.checksum = stored.checksum)"
# Of two versions of a file that nobody has just changed, the newer counts. ccache's files only grow.
_LOCAL_IS_NEWER = "(local.changed OR iif(local.checksum = '', local.size > stored.size, local.mtime >= stored.mtime))"
_MISSING = f"""(local.path IS NULL OR local.look = :look AND NOT {_EQUAL} AND NOT {_LOCAL_IS_NEWER})"""
_NEEDED = "(stored.checksum != '' OR stored.used >= :since)"


@dataclass(frozen=True)
class NewLayer:
    """A layer that is yet to be packed, from the files that its index lists."""

    id: str
    index: Path
    file_bytes: int
    last_used: str


@dataclass(frozen=True)
class Changes:
    """What a save makes of a cache's layers. One that is not kept is dropped."""

    kept: list[Layer]
    new: list[NewLayer]


class Ledger:
    """The folder's side is called local. A file that was there and is gone keeps its row, with an older `look`."""

    def __init__(self, file: Path) -> None:
        self._db = sqlite3.connect(file, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._layers: list[Layer] = []
        self._look = 0

    def _sql(self, statement: str, **values: object) -> sqlite3.Cursor:
        return self._db.execute(statement, {"look": self._look, **values})

    def close(self) -> None:
        """Lets go of the scratch file."""
        self._db.close()

    def load(self, layers: Sequence[Layer], index: Callable[[Layer], Iterable[CacheFile]]) -> None:
        """Takes these layers, oldest first, for the stored cache."""
        self._layers = list(layers)
        self._sql("DELETE FROM stored")
        for number, layer in enumerate(layers):
            lines = enumerate(zip(index(layer), unpack_numbers(layer.last_used), strict=True))
            rows = ((*file[:4], used, number, line) for line, (file, used) in lines if used != DELETED)
            self._db.executemany("REPLACE INTO stored VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def forget_folder(self) -> None:
        """Starts over with another folder, whose lack of a file does not mean that it was deleted."""
        self._sql("DELETE FROM local")

    def observe(self, files: Iterable[CacheFile], build: int = 0, started: float = float("inf")) -> None:
        """Takes a complete listing of the folder.

        During a build, give its number and its start on the folder's clock: what is new or touched was used by it.
        """
        self._look += 1
        differs = "size != excluded.size OR checksum != excluded.checksum"
        try:
            self._db.executemany(
                f"""INSERT INTO local VALUES (?, ?, ?, ?, ?, {build}, {build}, {self._look})
                ON CONFLICT (path) DO UPDATE SET
                    used = max(used, iif({differs} OR mtime != excluded.mtime OR mtime >= ?, {build}, 0)),
                    changed = max(changed, iif({differs}, {build}, 0)),
                    (size, mtime, checksum) = (excluded.size, excluded.mtime, excluded.checksum),
                    (inode, look) = (excluded.inode, excluded.look)""",
                ((*file, started) for file in files),
            )
        except BaseException:
            self.forget_folder()  # half a listing would pass for deletions
            raise

    def used_bytes(self, build: int) -> int:
        """Returns the size of the ccache entries that a build used."""
        query = "SELECT total(size) FROM local WHERE checksum = '' AND used = :build AND look = :look"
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

    def note_restored(self, layer: Layer) -> None:
        """Counts as deleted what a restored layer did not bring: it vanished while the layer was packed."""
        self._sql(
            "INSERT OR IGNORE INTO local SELECT path, 0, 0, '', 0, 0, 0, -1 FROM stored WHERE layer = :layer",
            layer=self._layers.index(layer),
        )

    def changes(self, max_size: int, needed_since: int, also_unused: bool, folder: Path) -> Changes:
        """Works out the next state of the stored cache, and writes the new layers' indexes into the folder.

        A ccache entry that no build has used is saved only with `also_unused`: compaction may have just dropped it.
        Call `load` before the next comparison.
        """
        self._sql("DELETE FROM stored WHERE path IN (SELECT path FROM local WHERE look != :look)")
        self._sql(
            "UPDATE stored SET used = local.used FROM local WHERE local.path = stored.path AND local.used > stored.used"
        )
        is_new = f"(stored.path IS NULL OR NOT {_EQUAL} AND {_LOCAL_IS_NEWER})"
        self._take(f"{is_new} AND (local.checksum != '' OR local.used OR :all)", all=also_unused)
        self._cap(max_size)
        for number in self._layers_to_compact(needed_since):
            self._take(f"layer = :layer AND {_NEEDED}", layer=number, since=needed_since)
            self._sql("DELETE FROM stored WHERE layer = :layer", layer=number)
        # tar keeps hard links only among the files of one archive.
        self._take("inode AND inode IN (SELECT inode FROM local JOIN stored USING (path) WHERE layer IS NULL)")
        return Changes(self._kept_layers(), list(self._new_layers(folder)))

    def _take(self, condition: str, **values: object) -> None:
        """Marks local files for a new layer. `line` tells those that only move from those that are new."""
        self._sql(
            f"""REPLACE INTO stored SELECT path, local.size, local.mtime, local.checksum,
                max(local.used, ifnull(stored.used, 0)), NULL, ifnull({_EQUAL} AND (layer NOTNULL OR line), 0)
            FROM local LEFT JOIN stored USING (path) WHERE look = :look AND {condition}""",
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
                total({_NEEDED} AND NOT ifnull(look = :look AND {_EQUAL}, 0))
            FROM stored LEFT JOIN local USING (path) GROUP BY layer""",
            since=since,
        ).fetchall()
        needed = {number: size for number, size, _, _ in rows}
        size = {number: self._layers[number].file_bytes for number in needed if number is not None}
        # A layer can go only if the folder has all that is still needed of it.
        movable = {number: files for number, _, files, lacking in rows if number is not None and not lacking}
        excess = sum(size.values()) + needed.get(None, 0) - MAX_BLOAT * sum(needed.values())
        chosen = []
        for number in sorted(movable, key=lambda number: needed[number] / (size[number] or 1)):
            if excess > 0 and needed[number] * MAX_BLOAT < size[number]:
                chosen.append(number)
                excess -= size[number] - needed[number]
        if len(size) - len(chosen) > MAX_LAYERS:
            small = [number for number, files in movable.items() if files < _FEW_FILES and number not in chosen]
            small = [number for number in small if size[number] < _MAX_LAYER / 4]
            chosen += sorted(small, key=needed.__getitem__)[: MAX_LAYERS // 4]
        return chosen

    def _kept_layers(self) -> list[Layer]:
        last_used: dict[int, list[int]] = {}
        for number, line, used in self._sql("SELECT layer, line, used FROM stored WHERE layer NOTNULL"):
            if number not in last_used:
                last_used[number] = [DELETED] * len(unpack_numbers(self._layers[number].last_used))
            last_used[number][line] = used
        return [
            self._layers[number].model_copy(update={"last_used": pack_numbers(last_used[number])})
            for number in sorted(last_used)
        ]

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
            while row and path_bytes < _MAX_PATH_BYTES and (total < limit or (inode and row[4] == inode)):
                file = CacheFile(*row[:5])
                path_bytes += sum(
                    len(path) + _BYTES_PER_ARGUMENT for path in (*new_folders(file.path, folders), file.path)
                )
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
