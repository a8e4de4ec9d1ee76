"""The table of every kind of stored document, after the models of the small ones.

A document's tag is `KIND-ID`, and in a scope `SCOPE___KIND-ID`, so KIND has no dash. To add a kind, give it a model and
a row above `KINDS`, its tag in docs/architecture.md, and a sample in tests/stored/unreleased/, as the README there
says. `Records.read` and `Records.write` then take it, and `nightly prune` deletes it by its row's rule. See `Pruned`
for the id that each rule needs.
"""

import functools
import re
import textwrap
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, Literal, TypeVar

from pydantic import AwareDatetime, ConfigDict

from nightly.config.lock import Lock, Stored, Versioned
from nightly.config.model import DEFAULT_LANE
from nightly.records.record import CheckResult, Culprit, JobId, LastGood, Record, Result
from nightly.support.errors import Cause
from nightly.support.text import fingerprint, slug

Verdict = Literal["good", "bad", "skip"]
_ERROR_WIDTH = 300
V = TypeVar("V", bound=Versioned)

SCOPE = re.compile(r"[a-z0-9][a-z0-9-]{0,19}")
BISECT_SCOPE = "bisect"


class StoredVerdict(Versioned):
    """A check's verdict for one digest: a pass, or a failure."""

    outcome: CheckResult


class TestList(Versioned):
    """Which of a check's tests passed and failed in one image."""

    image: str | None  # the digest in which they ran, which is an earlier one if this image is untested
    definition: str
    passed: str  # ids, one to a line, compressed by zlib, in base64
    failed: str


class CellState(Versioned):
    """What the webhooks were last told of a cell."""

    failing: bool
    date: str
    held: list[str] = []
    culprits: list[str] = []
    untested: bool = False
    stalled: list[str] = []  # the sources whose wheels have stopped arriving
    paused: str | None = None  # at that night
    failing_tags: list[str] = []  # the images whose moving tags name one that fails a check now
    published: dict[str, str] = {}  # by image, its digest and dated tags
    tests: str = ""  # a hash of the tests that newly failed or were fixed
    behind: dict[int, "CellState"] = {}  # what those that were down know instead, by their place in `notify`


class Forced(Versioned):
    """A job's generation, as earlier releases noted it. Only `legacy` reads it."""

    cache_bust: str
    date: str
    digest: str
    written: AwareDatetime


class Withdrawal(Versioned):
    """Says that `nightly rollback` took a digest or a build back."""

    written: AwareDatetime


class Pause(Versioned):
    """A cell's newest rollback. Until it has ended, the cell's moving tags stay with the restored images."""

    cell: str
    night: str  # that it went back to
    written: AwareDatetime
    ended: AwareDatetime | None = None
    restored: list[LastGood]  # one for each image of the cell
    left: list[LastGood]  # what those that moved had before
    withdrawn: list[str]  # see `Result.marks`
    commits: list[str] = []  # that only the withdrawn images had
    refresh_from: str = ""  # the last night of a withdrawn generation, from which the next refresh is counted

    def restored_for(self, job_id: JobId) -> LastGood | None:
        """The image that a job stays at."""
        return next((good for good in self.restored if good.result.job_id == job_id), None)

    def last_withdrawn_refresh(self) -> str:
        """The last night in which the cell had a generation that this rollback or an earlier one withdrew."""
        kept = {(good.result.image, good.result.cache_bust) for good in self.restored}
        nights = [good.date for good in self.left if (good.result.image, good.result.cache_bust) not in kept]
        return max([self.refresh_from, *nights])


class Retag(Record):
    """The tags that a promotion, a rollback or --force gives to a night's images."""

    to: str = ""  # the registry that has them, if it is not the main one
    dated_tags: list[str] = []  # those among them that name their images for good


class Home(Versioned):
    """Pairs a registry with the namespace of its records. Each of the two has a copy."""

    registry: str
    storage: str


class NightBundle(Versioned):
    """A copy of a finished night's lock and runs, which saves a request for each run."""

    lock: Lock
    runs: dict[str, Record]


class DoomedImage(Stored):
    """An image that a prune is about to delete or untag."""

    model_config = ConfigDict(frozen=True)

    image: str
    digest: str
    keys: frozenset[str] = frozenset()
    own_tags: tuple[str, ...] = ()

    def is_used_by(self, result: Result) -> bool:
        """Whether the result names this image, may yet come to, or is built on it."""
        parent = result.parents.get(self.image)
        if parent:
            return parent.digest == self.digest
        if result.image != self.image:
            return result.inputs.needs.get(self.image) in self.keys
        return result.digest == self.digest or result.key in self.keys


class PruneNotice(Versioned):
    """What a prune is about to delete, with all that it takes to undo that for a run that it did not know of."""

    known_runs: set[str]
    images: list[DoomedImage]
    backups: dict[str, list[str]]  # by reference; an index's children come first


class Symptom(Stored):
    """One way in which an image fails: its build, or one of its checks or benchmarks."""

    job_id: JobId
    check: str | None = None  # None for a failed build
    is_benchmark: bool = False
    status: str = "failed"
    platform: str | None = None  # of the check, if the image has several
    step: str = ""  # where the build failed
    cause: Cause | None = None  # `memory` or `timeout`, if it failed for lack of that
    error: str = ""  # its words differ from commit to commit, so they do not tell failures apart
    tests: list[str] = []  # that newly fail, if the check is judged by its tests
    seen: str = ""  # when; verdicts are kept for this failure, and are not trusted for a later one

    def __str__(self) -> str:
        """The failure without its error. Stored cases are named by a hash of this, so a new wording loses them."""
        image = self.job_id.image
        if not self.check:
            return f"the build of {image} failed" + (f" at [{self.step}]" if self.step else "")
        kind = "benchmark" if self.is_benchmark else "check"
        return f"{kind} {self.check} of {image} {self.status}" + (f" on {self.platform}" if self.platform else "")

    @property
    def with_error(self) -> str:
        """The symptom and its error in one line, which is a hold's reason."""
        return f"{self}: {textwrap.shorten(self.error, _ERROR_WIDTH)}" if self.error else str(self)

    def outcome(self, result: Result) -> CheckResult | None:
        """The result's verdict for the check in question, on the platform in question if it has that."""
        outcomes = result.benchmarks if self.is_benchmark else result.checks
        named = [outcome for outcome in outcomes if outcome.name == self.check]
        for outcome in named:
            if outcome.platform == self.platform:
                return outcome
        # The image's platforms have changed, so the same failure on any of them counts.
        for outcome in named:
            if outcome.status == self.status:
                return outcome
        return named[0] if named else None

    def is_absent_from(self, result: Result) -> bool:
        """Whether the result passed and does not show this failure."""
        outcome = self.outcome(result)
        return result.good and (not outcome or outcome.status != self.status)


class Case(Versioned):
    """The two ends of a bisection, which stay as they are from night to night, and in the end its finding."""

    night: str  # each night that uses a case stores it anew, so that prune can drop it with the nights
    symptom: Symptom
    good: Lock
    good_result: Result
    good_was_built: bool = False  # in the night of the failure, which clears what the build downloads
    bad: Lock
    bad_digest: str | None = None
    taken_by: str | None = None  # the cell whose run bisects in that night
    culprit: Culprit | None = None
    first_bad: dict[str, str] = {}  # the commit of each source
    last_good: dict[str, str] = {}


class Trial(Versioned):
    """What came of building and checking one image. A bisection stores a `verdict`, and a search for holds `passed`."""

    verdict: Verdict = "skip"
    step: str = ""  # where the build failed
    reference: str | None = None
    digest: str | None = None
    tests: list[str] = []  # those of the symptom's that failed
    witnessed: bool = False  # it was built for this verdict, and not taken from an earlier night

    passed: bool = False
    symptom: Symptom | None = None  # how it failed, if it did not pass


class Pruned(Enum):
    """When `nightly prune` deletes a document. All go when their scope is over."""

    WITH_NIGHT = "when nothing of its night is kept"  # the id must be its date, perhaps with dashes and hex digits
    AFTER_NIGHT = "likewise, but not while the report page shows the night"
    WITH_IMAGE = "when its image goes"  # the id must be `digest_id`, a dash and one more word
    AFTER_IMAGE = "when its image is gone, and no record names it"  # likewise
    WITH_JOB = "when its job is retired, by `retention.retired-days`"  # the id must be `job_id`
    WITH_SCOPE = "when its scope is over"
    WITH_CELL = "when its cell is retired"  # the id must be `cell_id`
    WITH_TAGS = "when its tags have moved on"  # only for RETAG
    AFTER_A_WEEK = "after a week"  # the id must start with the hour of writing
    AS_CACHE = "when no later night would use it"  # only in the cache repository; cache/prune.py decides
    NEVER = "never"


@dataclass(frozen=True)
class Kind(Generic[V]):
    """One kind of document."""

    prefix: str
    model: type[V]
    pruned: Pruned

    def name(self, document_id: str) -> str:
        """The tag of the document with this id, outside any scope."""
        return f"{self.prefix}-{document_id}"


LOCK = Kind("lock", Lock, Pruned.AFTER_NIGHT)
RUN = Kind("run", Record, Pruned.AFTER_NIGHT)
NIGHT = Kind("night", NightBundle, Pruned.AFTER_NIGHT)
LOG = Kind("log", Versioned, Pruned.WITH_NIGHT)  # with a gzipped file
CASE = Kind("case", Case, Pruned.AFTER_NIGHT)
SPENT = Kind("spent", Versioned, Pruned.WITH_NIGHT)
GOOD = Kind("good", LastGood, Pruned.WITH_JOB)
FORCED = Kind("forced", Forced, Pruned.WITH_JOB)
PASS = Kind("pass", StoredVerdict, Pruned.WITH_IMAGE)
TESTS = Kind("tests", TestList, Pruned.WITH_IMAGE)
FAIL = Kind("fail", StoredVerdict, Pruned.AFTER_IMAGE)  # a pruned image can be built again
TRIAL = Kind("trial", Trial, Pruned.WITH_SCOPE)
CELL = Kind("cell", CellState, Pruned.WITH_CELL)
PAUSE = Kind("pause", Pause, Pruned.WITH_CELL)
RETAG = Kind("retag", Retag, Pruned.WITH_TAGS)
PRUNE = Kind("prune", PruneNotice, Pruned.AFTER_A_WEEK)
WITHDRAWN = Kind("withdrawn", Withdrawal, Pruned.NEVER)
HOME = Kind("home", Home, Pruned.NEVER)
# The cache package reads these four itself. The first three are OCI images, and a catalog's JSON is an annotation.
CATALOG = Kind("catalog", Versioned, Pruned.AS_CACHE)
UPLOAD = Kind("upload", Versioned, Pruned.AS_CACHE)
LAYERS = Kind("layers", Versioned, Pruned.AS_CACHE)
FILES = Kind("files", Versioned, Pruned.AS_CACHE)  # with a gzipped file

KINDS: dict[str, Kind[Any]] = {row.prefix: row for row in list(globals().values()) if isinstance(row, Kind)}


def in_scope(scope: str, name: str) -> str:
    """A document's name as a scope writes it."""
    return f"{scope}___{name}" if scope else name


def split_scope(name: str) -> tuple[str, str]:
    """The scope of a document's name, and the rest of it."""
    scope, found, rest = name.partition("___")
    return (scope, rest) if found and SCOPE.fullmatch(scope) else ("", name)


def parse(name: str) -> tuple[str, Kind[Any] | None, str]:
    """Splits a stored name into its scope, kind and id. A later release may have written a kind that is unknown."""
    scope, rest = split_scope(name)
    prefix, _, document_id = rest.partition("-")
    return scope, KINDS.get(prefix), document_id


def night_of(name: str) -> str | None:
    """The date of the night that a document is pruned with, if it has one."""
    _, kind, document_id = parse(name)
    found = re.fullmatch(r"(\d{8})(-[0-9a-f-]+)?", document_id)
    return found[1] if found and kind and kind.pruned in (Pruned.WITH_NIGHT, Pruned.AFTER_NIGHT) else None


def job_id(job: JobId) -> str:
    """The id of a document about one job."""
    return slug(*job)


def cell_id(cell: str) -> str:
    """The id of a document about one cell."""
    return slug(cell)


@functools.lru_cache(4096)
def withdrawal(mark: str) -> str:
    """The name of the document which says that a rollback has withdrawn this."""
    return WITHDRAWN.name(digest_id(mark))


def pass_id(digest: str, definition: str) -> str:
    """The id of a check's pass in one image. It goes by the check's definition, so an edited check runs again."""
    return f"{digest_id(digest)}-{definition}"


def verdict_id(digest: str, check: str, platform: str | None, *, is_benchmark: bool, lane: str = DEFAULT_LANE) -> str:
    """The id of a check's last failure in one image. It goes by the check's name, and so outlives an edit."""
    where = [platform] if lane == DEFAULT_LANE else [platform, lane]
    return f"{digest_id(digest)}-{fingerprint([is_benchmark, check, *where], 16)}"


def digest_id(digest: str) -> str:
    """The id of a document about one image, given its digest, or about another of its marks."""
    return digest.removeprefix("sha256:")[:32] if digest.startswith("sha256:") else fingerprint(digest)
