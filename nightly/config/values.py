"""The kinds of value in a configuration, and how each is read from the text that was typed."""

import math
import re
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    WithJsonSchema,
)
from pydantic_core import ErrorDetails


class Section(BaseModel):
    """A mapping whose keys are fixed, and are written with dashes where the field has underscores."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=lambda name: name.replace("_", "-"), defer_build=True
    )

    @classmethod
    def written_keys(cls) -> set[str]:
        """Its keys as a file has them."""
        return {name.replace("_", "-") for name in cls.model_fields}

    def _exactly_one(self, *names: str) -> Self:
        if sum(getattr(self, name.replace("-", "_")) is not None for name in names) != 1:
            raise ValueError(f"give either {' or '.join(names)}")
        return self


T = TypeVar("T")

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"\d+(?:\.\d+)?"
_EXPECTED = {
    "dict_type": "expected a mapping",
    "model_type": "expected a mapping",
    "string_type": "expected one value",
    "tuple_type": "expected a list",
    "int_parsing": "expected a whole number",
    "bool_parsing": "expected true or false",
}
_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})


def parse_duration(value: object) -> float:
    """Gives the seconds in a duration such as `90s` or `1h30m`."""
    text = str(value).replace(" ", "").lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    if re.fullmatch(rf"(?:{_NUMBER}[smhd])+", text):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(rf"({_NUMBER})(\w)", text))
        if seconds > 0:
            return seconds
    raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m, 1h30m or 2d")


def _with_unit(value: object) -> object:
    if re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError(f"{value!r} needs a unit; write {value}d for days, or {value}h for hours")
    return value


def _duration_or_never(value: object) -> float:
    try:
        return math.inf if str(value).lower() == "never" else parse_duration(_with_unit(value))
    except ValueError as error:
        raise ValueError(f"{error}, or write never") from None


def _size(value: object) -> object:
    """Readies a size for pydantic, which would read `1,5GB` as one byte and does not know `5Gi`."""
    text = str(value).lower()
    if not re.fullmatch(rf"{_NUMBER} ?(?:[kmgt]i?)?b?", text):
        raise ValueError(f"{value!r} is not a size; write it like 500MB or 5GiB")
    return text.removesuffix("b") + "b"


def _share(value: object) -> float:
    found = re.fullmatch(rf"({_NUMBER}) ?(%?)", str(value))
    if not found or (not found[2] and float(found[1]) >= 1):
        raise ValueError(f"{value!r} is not a share; write it like 10% or 0.1")
    return float(found[1]) / (100 if found[2] else 1)


def _name(value: str) -> str:
    if not NAME.fullmatch(value):
        raise ValueError(f"{value!r} is not a name; use letters, digits, '-', '_' and '.', starting with no sign")
    return value


def git_ref(value: str) -> str:
    """Admits a branch, tag or commit, and nothing that git would read as an option, a range or a refspec."""
    if not re.fullmatch(r"\w[\w./+@#=-]{0,254}", value) or ".." in value:
        raise ValueError(f"{value[:80]!r} is not a branch, tag or commit")
    return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _command(value: object) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return str(value)
    if value and isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
        return tuple(map(str, value))
    raise ValueError("expected a script, or a list of a program and its arguments")


def explain(error: ErrorDetails) -> str:
    """Words one of pydantic's errors for someone who wrote YAML."""
    return _EXPECTED.get(error["type"], error["msg"].removeprefix("Value error, "))


Text = Annotated[str, _SCALAR]
Name = Annotated[str, AfterValidator(_name)]
GitRef = Annotated[str, AfterValidator(git_ref), _SCALAR]
Count = Annotated[int, Field(ge=1)]
MOST_DAYS = 36500
Days = Annotated[int, Field(ge=1, le=MOST_DAYS)]
Duration = Annotated[float, BeforeValidator(parse_duration), _SCALAR]
LongDuration = Annotated[Duration, BeforeValidator(_with_unit)]  # nobody means seconds here
Refresh = Annotated[float, BeforeValidator(_duration_or_never), _SCALAR]
Size = Annotated[int, GetPydanticSchema(lambda _, schema_of: schema_of(ByteSize)), BeforeValidator(_size), _SCALAR]
Share = Annotated[float, BeforeValidator(_share), _SCALAR]
Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Command = Annotated[
    str | tuple[str, ...],
    PlainValidator(_command),  # pydantic would report a wrong value once for each side of the union
    WithJsonSchema({"type": "array", "items": _SCALAR.json_schema, "minItems": 1}),
]
