"""What a configuration may say about a source."""

import hashlib
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from nightly.config.section import Section
from nightly.config.values import GitRef, Many, Name, Text, git_ref


class Pin(Section):
    """A file in one source that says which commit of another to take."""

    source: str = Field(description="The git source that holds the pin.")
    file: str = Field(description="The file in it that names a commit, tag or branch.")


class Patch(Section):
    """One change to a source. A bare string stands for a file."""

    file: str | None = Field(None, description="A patch file, as `git diff` or `git format-patch` writes it.")
    pick: GitRef | None = Field(None, description="A ref's commits since it left the source's branch, or one commit.")
    revert: GitRef | None = Field(None, description="A commit to undo.")

    @model_validator(mode="before")
    @classmethod
    def _bare_file(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if "${{" in (self.file or ""):
            raise ValueError("a patch cannot use ${{ }}; write its path out")
        return self._exactly_one("file", "pick", "revert")


class Source(Section):
    """An upstream that moves: a git repository, or a project's sdist on a package index."""

    git: str | None = Field(None, description="The repository's URL or path.")
    ref: Text | None = Field(None, description="A branch, tag or commit; a template. Default: the remote's HEAD.")
    version_file: str | None = Field(None, description="A file in the repository that holds its version.")
    pinned_by: Pin | None = Field(None, description="Take the commit from a file in another source.")
    pypi: Name | None = Field(None, description="A project on the package index; its sdist is the context.")
    index: str | None = Field(None, description="The simple index's URL. Default: pip's.")
    version: Text | None = Field(None, description="A version, or a range such as >=1,<2. Default: the newest.")
    pre: bool = Field(False, description="Admit pre-releases.")
    patches: Many[Patch] = Field((), description="Changes to apply, in order.")
    keep_git: bool = Field(False, description="Give the build a shallow .git.")

    @field_validator("ref")
    @classmethod
    def _ref_or_template(cls, ref: str | None) -> str | None:
        return ref if ref is None or "${{" in ref else git_ref(ref)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self._exactly_one("git", "pypi")
        foreign = {"index", "version", "pre"} if self.git else {"ref", "version_file", "pinned_by", "keep_git"}
        if wrong := sorted(foreign & self.model_fields_set):
            raise ValueError(f"{wrong[0].replace('_', '-')} does not go with {'git' if self.git else 'pypi'}")
        if self.pypi and not all(patch.file for patch in self.patches):
            raise ValueError("an sdist has no commits to pick or revert; use a patch file")
        return self

    def definition(self) -> dict[str, Any]:
        """All that decides what this source gives. A patch file counts by its content, wherever it lies."""
        patches = [_file_hash(patch.file) if patch.file else patch.model_dump() for patch in self.patches]
        return self.model_dump() | {"patches": patches}


def _file_hash(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:  # reported when the source is resolved
        return None
