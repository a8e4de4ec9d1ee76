"""The table of every kind of stored document. A document's tag is `KIND-ID`, and in a scope `SCOPE___KIND-ID`.

To add a kind, give it a model in notes.py, a row here, its tag in docs/architecture.md, and a sample in
tests/stored/, whose README says how. `Records.read` and `Records.write` then take it. `nightly prune` deletes it as its
row says, provided that its id has the form which that rule names.
"""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, TypeVar

from nightly.config.lock import Lock, Versioned
from nightly.records import notes
from nightly.records.record import JobId, LastGood, Record
from nightly.support.text import fingerprint, slug

V = TypeVar("V", bound=Versioned)

SCOPE = re.compile(r"[a-z0-9][a-z0-9-]{0,19}")
BISECT_SCOPE = "bisect"


class Format(Enum):
    """How a document is stored. The JSON has its model's `format` number in it."""

    JSON = "a JSON document"
    ATTACHMENT = "a JSON document with a gzipped file"
    IMAGE = "an OCI image in the cache repository"


class Pruned(Enum):
    """When `nightly prune` deletes a document. The first five also go when their scope is over."""

    WITH_NIGHT = "when nothing of its night is kept"  # the id must start with the night's date
    WITH_IMAGE = "when its image goes"  # the id must be `digest_id`, a dash and one more word
    WITH_JOB = "when its job is retired"  # the id must be `job_id`
    WITH_SCOPE = "when its scope is over"
    WITH_CELL = "when its cell is retired"  # the id must be `cell_id`
    WITH_TAGS = "when its tags have moved on"
    AFTER_A_WEEK = "after a week"  # the id must start with the hour of writing
    AS_CACHE = "when no later night would use it"  # cache/prune.py decides
    NEVER = "never"


@dataclass(frozen=True)
class Kind(Generic[V]):
    """One kind of document."""

    prefix: str
    model: type[V]
    format: Format
    pruned: Pruned

    def name(self, document_id: str) -> str:
        """The tag of the document with this id, outside any scope."""
        return f"{self.prefix}-{document_id}"


LOCK = Kind("lock", Lock, Format.JSON, Pruned.WITH_NIGHT)
RUN = Kind("run", Record, Format.JSON, Pruned.WITH_NIGHT)
NIGHT = Kind("night", notes.NightBundle, Format.JSON, Pruned.WITH_NIGHT)
LOG = Kind("log", Versioned, Format.ATTACHMENT, Pruned.WITH_NIGHT)
CASE = Kind("case", notes.Case, Format.JSON, Pruned.WITH_NIGHT)
SPENT = Kind("spent", Versioned, Format.JSON, Pruned.WITH_NIGHT)
GOOD = Kind("good", LastGood, Format.JSON, Pruned.WITH_JOB)
FORCED = Kind("forced", notes.Forced, Format.JSON, Pruned.WITH_JOB)
PASS = Kind("pass", notes.Pass, Format.JSON, Pruned.WITH_IMAGE)
FAIL = Kind("fail", notes.Pass, Format.JSON, Pruned.WITH_IMAGE)
TRIAL = Kind("trial", notes.Trial, Format.JSON, Pruned.WITH_SCOPE)
CELL = Kind("cell", notes.CellState, Format.JSON, Pruned.WITH_CELL)
PAUSE = Kind("pause", notes.Pause, Format.JSON, Pruned.WITH_CELL)
RETAG = Kind("retag", notes.Retag, Format.JSON, Pruned.WITH_TAGS)
PRUNE = Kind("prune", notes.PruneNotice, Format.JSON, Pruned.AFTER_A_WEEK)
WITHDRAWN = Kind("withdrawn", notes.Withdrawal, Format.JSON, Pruned.NEVER)
# The cache package reads these four itself. A catalog's JSON, cache.catalog.Catalog, is an annotation of its image.
CATALOG = Kind("catalog", Versioned, Format.IMAGE, Pruned.AS_CACHE)
UPLOAD = Kind("upload", Versioned, Format.IMAGE, Pruned.AS_CACHE)
LAYERS = Kind("layers", Versioned, Format.IMAGE, Pruned.AS_CACHE)
FILES = Kind("files", Versioned, Format.ATTACHMENT, Pruned.AS_CACHE)

KINDS: dict[str, Kind[Any]] = {row.prefix: row for row in list(globals().values()) if isinstance(row, Kind)}


def in_scope(scope: str, name: str) -> str:
    """A document's name as a scope writes it."""
    return f"{scope}___{name}" if scope else name


def split_scope(name: str) -> tuple[str, str]:
    """The scope of a document's name, and the rest of it."""
    found = re.fullmatch(rf"({SCOPE.pattern})___(.*)", name)
    return (found[1], found[2]) if found else ("", name)


def parse(name: str) -> tuple[str, Kind[Any] | None, str]:
    """Splits a stored name into its scope, kind and id. A later release may have written a kind that is unknown."""
    scope, rest = split_scope(name)
    prefix, _, document_id = rest.partition("-")
    return scope, KINDS.get(prefix), document_id


def night_of(name: str) -> str | None:
    """The date of the night that a document is pruned with, if it has one."""
    _, kind, document_id = parse(name)
    found = re.fullmatch(r"(\d{8})(-[0-9a-f-]+)?", document_id)
    return found[1] if found and kind and kind.pruned is Pruned.WITH_NIGHT else None


def job_id(job: JobId) -> str:
    """The id of a document about one job."""
    return slug(*job)


def cell_id(cell: str) -> str:
    """The id of a document about one cell."""
    return slug(cell)


def verdict_id(digest: str, check: str, platform: str | None, *, is_benchmark: bool) -> str:
    """The id of a check's last failure in one image. It goes by the check's name, and so outlives an edit."""
    return f"{digest_id(digest)}-{fingerprint([is_benchmark, check, platform], 16)}"


def digest_id(digest: str) -> str:
    """The id of a document about one image, given its digest, or about one build, given its own tag."""
    return digest.removeprefix("sha256:")[:32] if digest.startswith("sha256:") else fingerprint(digest)
