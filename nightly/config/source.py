"""What a configuration may say about a source."""

from typing import Self

from pydantic import Field, model_validator

from nightly.config.section import Section
from nightly.config.values import GitRef, Name, Text


class Pin(Section):
    source: str = Field(description="The git source that holds the pin.")
    file: str = Field(description="The file in it that names a commit, tag or branch.")


class Source(Section):
    git: str | None = Field(None, description="The repository's URL or path.")
    ref: GitRef | None = Field(None, description="A branch, tag or commit. Default: the remote's HEAD.")
    version_file: str | None = Field(None, description="A file in the repository that holds its version.")
    pinned_by: Pin | None = Field(None, description="Take the commit from a file in another source.")
    pypi: Name | None = Field(None, description="A project on the package index; its sdist is the context.")
    index: str | None = Field(None, description="The simple index's URL. Default: pip's.")
    version: Text | None = Field(None, description="A version, or a range such as >=1,<2. Default: the newest.")
    pre: bool = Field(False, description="Admit pre-releases.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self._exactly_one("git", "pypi")
        foreign = {"index", "version", "pre"} if self.git else {"ref", "version_file", "pinned_by"}
        if wrong := sorted(foreign & self.model_fields_set):
            raise ValueError(f"{wrong[0].replace('_', '-')} does not go with {'git' if self.git else 'pypi'}")
        return self
