"""The lock: all that one night takes from the outside world."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError, model_serializer

from nightly.config.yamlfile import read_text
from nightly.support.errors import NightlyError, UsageError

FORMAT = 1
VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+!-]{0,99}")


class Stored(BaseModel):
    """Anything written for a later run to read. Unknown fields are ignored, so that a format can grow."""

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def parse(cls, data: str | bytes, what: str) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"][-1:] == ("format",):
                raise NightlyError(f"{what} has format {first['input']!r}; upgrade nightly to read it") from None
            raise NightlyError(f"{what} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}") from None


class Versioned(Stored):
    format: int = Field(FORMAT, ge=1, le=FORMAT)


class LockedSource(Stored):
    git: str | None = None
    pypi: str | None = None
    url: str | None = None  # of the sdist
    commit: str = Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")  # for an sdist, its SHA-256
    version: str | None = Field(None, pattern=f"^{VERSION.pattern}$")

    @model_serializer
    def _fields_of_its_kind(self) -> dict[str, Any]:
        origin = {"git": self.git} if self.git else {"pypi": self.pypi, "url": self.url}
        return {**origin, "commit": self.commit, "version": self.version}

    @property
    def short(self) -> str:
        return self.commit[:7]

    @property
    def label(self) -> str:
        return self.version if self.pypi and self.version else self.short


class Lock(Versioned):
    date: str = Field(pattern=r"^[0-9]{8}$")
    time: AwareDatetime
    vars: dict[str, str] = {}
    sources: dict[str, LockedSource] = {}
    bases: dict[str, Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]] = {}
    errors: dict[str, str] = {}  # why a source or base is missing above

    @classmethod
    def at(cls, time: datetime) -> "Lock":
        time = time.astimezone(UTC).replace(microsecond=0)
        return cls(date=time.strftime("%y%m%d%H"), time=time)

    @classmethod
    def read(cls, path: Path) -> "Lock":
        try:
            return cls.parse(read_text(path), f"the lock {path}")
        except NightlyError as error:
            raise UsageError(f"{error}. `nightly resolve -o FILE` writes a lock") from None
