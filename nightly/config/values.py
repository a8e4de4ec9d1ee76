"""The kinds of value in a configuration, and how each is read from the text that was typed."""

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
    WithJsonSchema,
)
from pydantic_core import ErrorDetails


class Section(BaseModel):
    """A mapping whose keys are fixed, and are written with dashes where the field has underscores."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=lambda name: name.replace("_", "-"), defer_build=True
    )

    def _exactly_one(self, *names: str) -> Self:
        if sum(getattr(self, name.replace("-", "_")) is not None for name in names) != 1:
            raise ValueError(f"give either {' or '.join(names)}")
        return self


_HEREDOC = re.compile(r"""<<-?\s*['"]?(\w+)['"]?([^\n]*)\n.*?^\t*\1$""", re.DOTALL | re.MULTILINE)
_ENDS_IN_SUCCESS = re.compile(r"[^\n]*;[ \t]*(?:true|:|exit 0);?")
_INERT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*""", re.DOTALL)


def shell_command(script: str) -> list[str]:
    """Gives the command that runs a script.

    A pass is remembered under its command. So `-e` is left out where it cannot change the verdict, and the passes
    that were stored for such a script without it still count. It is also left out of a single line that ends in
    `; true`, which says outright that the commands before may fail.
    """
    if _ENDS_IN_SUCCESS.fullmatch(script.strip()):
        return ["sh", "-c", script]
    return ["sh", "-ec" if _could_pass_over_a_failure(script) else "-c", script]


def _could_pass_over_a_failure(script: str) -> bool:
    """In doubt, the answer is yes."""
    code = _HEREDOC.sub(r"\2", script)
    if "$(" not in code and "`" not in code:  # these can hold commands inside double quotes
        code = _INERT.sub(lambda found: "" if found[0].startswith("#") else "_", code)
    code = re.sub(r"(&&|\|)\s+", r"\1", code).strip("; \t\n")
    if re.match(r"set +-[a-z]*e", code):
        return False
    last = re.split(r"&&|\|\|", code)[-1]
    return bool(re.search(r"[;\n]", code) or re.search(r"(?:^|[|(`])\s*(?:eval|source|\.)\s", last))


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
    text += "s" if re.fullmatch(_NUMBER, text) else ""
    if re.fullmatch(rf"(?:{_NUMBER}[smhd])+", text) and (
        seconds := sum(float(count) * _SECONDS[unit] for count, unit in re.findall(rf"({_NUMBER})(\w)", text))
    ):
        return seconds
    raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m, 1h30m or 2d")


def _with_unit(value: object) -> object:
    if re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError(f"{value!r} needs a unit; write {value}d for days, or {value}h for hours")
    return value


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


def _command(value: Any) -> Any:
    return shell_command(value) if isinstance(value, str) else value


def explain(error: ErrorDetails) -> str:
    """Words one of pydantic's errors for someone who wrote YAML."""
    return _EXPECTED.get(error["type"], error["msg"].removeprefix("Value error, "))


Text = Annotated[str, _SCALAR]
Name = Annotated[str, AfterValidator(_name)]
GitRef = Annotated[str, AfterValidator(git_ref), _SCALAR]
Count = Annotated[int, Field(ge=1)]
Duration = Annotated[float, BeforeValidator(parse_duration), _SCALAR]
LongDuration = Annotated[Duration, BeforeValidator(_with_unit)]  # nobody means seconds here
Size = Annotated[int, GetPydanticSchema(lambda _, schema_of: schema_of(ByteSize)), BeforeValidator(_size), _SCALAR]
Share = Annotated[float, BeforeValidator(_share), _SCALAR]
Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Command = Annotated[tuple[Text, ...], BeforeValidator(_command), Field(min_length=1)]
