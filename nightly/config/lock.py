"""The lock: all that one night takes from the outside world."""

import base64
import operator
import re
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import unquote, urlsplit

from pydantic import (
    AliasChoices,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from nightly.config.yamlfile import read_text
from nightly.support.errors import NightlyError, Unreadable, UsageError
from nightly.support.text import fingerprint, short_id

T = TypeVar("T")

FORMAT = 1
VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+!-]{0,99}")

CommitId = Annotated[str, Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")]
Digest = Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]
IfUsed = Annotated[T, Field(exclude_if=operator.not_)]  # it is not written while it is empty


class Stored(BaseModel):
    """Anything written for a later run to read. Unknown fields are ignored, so that a format can grow."""

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def parse(cls, data: str | bytes, what: str) -> Self:
        """Reads JSON. `what` names the document in the error."""
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"][-1:] == ("format",):
                raise Unreadable(f"{what} has format {first['input']!r}; upgrade nightly to read it") from None
            raise Unreadable(f"{what} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}") from None


class Versioned(Stored):
    """A stored document that says which format it has."""

    format: int = Field(FORMAT, ge=1, le=FORMAT)


class LockedPatch(Stored):
    """A patch file, pick or revert, with all that a replay needs to make the same change again."""

    kind: Literal["file", "pick", "revert"]
    name: str  # the file's name, or the ref as the configuration has it
    id: CommitId  # a file's SHA-256; the last commit of a pick; the commit to revert
    base: IfUsed[CommitId | None] = None  # a pick or revert is the change between this commit and `id`
    content: IfUsed[str | None] = Field(None, pattern="^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")
    applied: bool = True  # false if the locked commit does not need it

    def __str__(self) -> str:
        return self.name if self.kind == "file" else f"{self.kind} {self.name}"

    @property
    def diff(self) -> bytes:
        """The bytes of a patch file. They are stored in base64, since a patch need not be UTF-8."""
        return base64.b64decode(self.content or "")


class LockedWheel(Stored):
    """What a wheel was chosen for, and what it says of itself."""

    python: str
    platform: str
    requires: dict[str, str] = {}  # the versions that it needs of the wheels that were chosen with it
    commit: str | None = Field(None, pattern="^[0-9a-f]{7,40}$")  # that it was built from
    repository: str | None = None
    stalled: str | None = None  # why newer wheels no longer arrive, though no version was asked for


class LockedSource(Stored):
    """One source at one commit, or one sdist or wheel."""

    git: IfUsed[str | None] = None
    pypi: IfUsed[str | None] = None
    # The name of the sdist or wheel. Its link is never stored, since a token can be anywhere in it.
    file: IfUsed[str] = Field("", validation_alias=AliasChoices("file", "url"))
    commit: CommitId  # for an sdist or wheel, its SHA-256
    version: str | None = Field(None, pattern=f"^{VERSION.pattern}$")
    index: IfUsed[str | None] = None  # as the configuration names it, for a wheel or a template
    wheel: IfUsed[LockedWheel | None] = None
    patches: IfUsed[tuple[LockedPatch, ...]] = ()
    keep_git: IfUsed[bool] = False
    tag: IfUsed[str | None] = Field(None, pattern=r"^\w")  # with keep_git, the tag that the commit was asked for by
    unpinned: IfUsed[bool] = False  # it has a pin, but the `ref` of its cells took the pin's place

    @field_validator("file", mode="before")
    @classmethod
    def _only_the_name(cls, link: Any) -> str:
        """Earlier releases stored the whole link."""
        return file_name(str(link or ""))

    @property
    def short(self) -> str:
        """The commit's first seven digits."""
        return self.commit[:7]

    @property
    def upstream_commit(self) -> str | None:
        """The git commit, also of a wheel that names one."""
        return self.wheel.commit if self.wheel else self.git and self.commit

    @property
    def revision(self) -> str:
        """The git commit, or else the hash of the file."""
        return self.upstream_commit or self.commit

    @property
    def origin(self) -> str:
        """The repository's URL, or the project on a package index."""
        return self.git or f"pypi:{self.pypi}"

    @property
    def stalled(self) -> str | None:
        """Why a wheel has stopped moving, if it has."""
        return self.wheel.stalled if self.wheel else None

    @property
    def label(self) -> str:
        """What a message calls this state of the source: a package's version, else the short commit."""
        return self.version if self.pypi and self.version else self.short

    @property
    def applied_patches(self) -> list[LockedPatch]:
        """The patches that change the source, which leaves out those that upstream has taken."""
        return [patch for patch in self.patches if patch.applied]

    @property
    def content_id(self) -> str:
        """Equal for two sources that give a build the same files. With no patch and no .git, it is the commit."""
        changes = [(patch.kind, patch.id, patch.base) for patch in self.applied_patches]
        if not changes and not self.keep_git:
            return self.commit
        return f"{self.commit}+{fingerprint([changes, self.keep_git, self.tag], 24)}"

    @property
    def patch_label(self) -> str:
        """The applied patches in one line, each with the start of its id. Empty if there are none."""
        return ", ".join(f"{patch} ({patch.id[:12]})" for patch in self.applied_patches)

    def without_patch_contents(self) -> Self:
        """A copy for an image's result, which should not repeat the patch files that the night's lock holds."""
        copy = self.model_copy(deep=True)
        for patch in copy.patches:
            patch.content = None
        return copy


class Hold(Stored):
    """Says that a source or base is kept at an older commit or digest, because its newest one breaks an image."""

    commit: str  # the held commit, or a base's digest
    head: str  # what the night would have taken
    since: str  # the first night of the hold
    culprit: str | None = None  # the commit that broke it, once that is known
    symptom: str = ""  # which failure the hold is for; unlike `reason`, it stays the same from commit to commit
    reason: str = ""
    ahead: list[str] = []  # the cell's images that passed before the hold was made, and keep what they published
    versions: dict[str, str] = {}  # of a package, by the hashes above

    def label(self, position: str) -> str:
        """What a message calls `commit` or `head`."""
        return self.versions.get(position) or short_id(position)


class CellInputs(Stored):
    """What one cell takes in place of the lock's common sources and bases."""

    sources: dict[str, str] = {}  # a source's name, to its key in the lock's `sources` or `errors`
    bases: dict[str, Digest] = {}
    held: dict[str, Hold] = {}


class Lock(Versioned):
    """The commits, patches, base digests and environment values of one night.

    A source that differs between cells has several entries in `sources`, named like `pytorch@v2.14.1`, and `cells`
    says which cell takes which. `for_cell` hides that.
    """

    date: str = Field(pattern=r"^[0-9]{8}$")
    time: AwareDatetime
    vars: dict[str, str] = {}
    sources: dict[str, LockedSource] = {}
    bases: dict[str, Digest] = {}
    errors: dict[str, str] = {}  # why a source or base is missing above
    project: IfUsed[CommitId | None] = None  # of the user's own repository; it is in no key
    env: IfUsed[dict[str, str]] = {}  # the variables that templates read as env.NAME
    cells: IfUsed[dict[str, CellInputs]] = {}
    held: IfUsed[dict[str, Hold]] = {}  # in one cell's view: its holds, by source name or base reference
    warnings: IfUsed[list[str]] = []  # where something was taken that the user may not expect
    scope: IfUsed[str] = Field("", pattern="^(ref-[0-9a-f]{8})?$")  # of a trial, which --ref makes without --publish

    @model_validator(mode="after")
    def _cells_name_entries(self) -> Self:
        for cell, own in self.cells.items():
            for key in own.sources.values():
                if key not in self.sources and key not in self.errors:
                    raise ValueError(f"the cell {cell} takes {key}, which is not among the sources")
        return self

    @classmethod
    def at(cls, time: datetime) -> "Lock":
        """An empty lock for the night that starts at this time."""
        time = time.astimezone(UTC).replace(microsecond=0)
        return cls(date=night_name(time), time=time)

    @classmethod
    def read(cls, path: Path) -> "Lock":
        """Reads a file that `nightly resolve -o` wrote."""
        try:
            return cls.parse(read_text(path), f"the lock {path}")
        except NightlyError as error:
            raise UsageError(f"{error}. `nightly resolve -o FILE` writes a lock") from None

    def position(self, name: str) -> str | None:
        """The commit of a source, or the digest of a base."""
        return self.sources[name].commit if name in self.sources else self.bases.get(name)

    def source_errors(self, sources: Collection[str]) -> list[str]:
        """Why sources of these names are missing. The other errors are those of bases."""
        return [error for key, error in self.errors.items() if source_name(key) in sources]

    def for_cell(self, cell: str) -> "Lock":
        """The lock as one cell sees it: `sources`, `bases` and `errors` hold that cell's, under their plain names."""
        if not self.cells:
            return self
        own = self.cells.get(cell) or CellInputs()
        hidden = _keys_taken(self.cells) | own.sources.keys()
        view = self.model_copy()
        view.sources = {name: source for name, source in self.sources.items() if name not in hidden}
        view.errors = {name: text for name, text in self.errors.items() if name not in hidden and name not in own.bases}
        for name, key in own.sources.items():
            if key in self.sources:
                view.sources[name] = self.sources[key]
            else:
                view.errors[name] = self.errors[key]
        view.bases, view.held, view.cells = self.bases | own.bases, self.held | own.held, {}
        return view

    def with_cell(self, cell: str, wanted: "Lock") -> "Lock":
        """A copy in which this cell takes its sources, bases and holds from `wanted`. Other cells keep theirs."""
        now, wanted = self.for_cell(cell), wanted.for_cell(cell)
        changed = self.model_copy()
        changed.sources, changed.errors = dict(self.sources), dict(self.errors)
        own = (self.cells.get(cell) or CellInputs()).model_copy(deep=True)
        for name, source in wanted.sources.items():
            if source == self.sources.get(name):
                own.sources.pop(name, None)
            elif source != now.sources.get(name):
                equal = [key for key, other in self.sources.items() if source_name(key) == name and other == source]
                own.sources[name] = equal[0] if equal else self.free_key(name, source.label)
                changed.sources[own.sources[name]] = source
        for name, error in wanted.errors.items():
            # Bases are looked up for the whole night, so an error that only this cell has is a source's.
            if name not in wanted.sources and name not in now.bases and error != now.errors.get(name):
                own.sources[name] = f"{name}@failed-{fingerprint(error, 7)}"
                changed.errors[own.sources[name]] = error
        bases = own.bases | wanted.bases
        own.bases = {base: digest for base, digest in bases.items() if self.bases.get(base) != digest}
        own.held = dict(wanted.held)
        return changed.with_cell_inputs(self.cells | {cell: own})

    def with_cell_inputs(self, cells: dict[str, CellInputs]) -> "Lock":
        """A copy with these `cells`, less the entries of `sources` and `errors` that no cell takes any more."""
        unused = _keys_taken(self.cells) - _keys_taken(cells)
        changed = self.model_copy()
        changed.sources = {key: source for key, source in self.sources.items() if key not in unused}
        changed.errors = {key: error for key, error in self.errors.items() if key not in unused}
        changed.cells = {cell: own for cell, own in cells.items() if own.sources or own.bases or own.held}
        return changed

    def free_key(self, name: str, label: str) -> str:
        """A key such as `pytorch@v2.14.1` that no entry of `sources` has yet."""
        key, count = f"{name}@{label}", 0
        while key in self.sources:
            count += 1
            key = f"{name}@{label}~{count}"
        return key


def file_name(link: str) -> str:
    """The name of the file that a link leads to."""
    return PurePosixPath(unquote(urlsplit(link).path)).name


def night_name(time: datetime) -> str:
    """The name of the night that starts at this time."""
    return time.astimezone(UTC).strftime("%y%m%d%H")


def night_time(name: str) -> datetime:
    """The hour in which the night of that name started."""
    return datetime.strptime(f"20{name}+0000", "%Y%m%d%H%z")


def _keys_taken(cells: dict[str, CellInputs]) -> set[str]:
    return {key for own in cells.values() for key in own.sources.values()}


def source_name(key: str) -> str:
    """The name in the configuration of the source behind a key of `Lock.sources`."""
    return key.partition("@")[0]
