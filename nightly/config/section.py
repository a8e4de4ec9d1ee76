"""The base of every mapping in a configuration."""

from typing import Self

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A mapping whose keys are fixed, and are written with dashes where the field has underscores."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=lambda name: name.replace("_", "-"), defer_build=True
    )

    def _exactly_one(self, *names: str) -> Self:
        if sum(getattr(self, name.replace("-", "_")) is not None for name in names) != 1:
            raise ValueError(f"give either {' or '.join(names)}")
        return self
