"""Splits a Dockerfile into instructions and words, and expands variables, as BuildKit does."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_WORD = re.compile(rf"(?:{_QUOTED}|\S)+")
_OPERAND = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"
_VARIABLE = rf"\$(?:(\w+)|\{{(\w+)(?:(:?[-+?]|##?|%%?|//?)({_OPERAND}))?\}})"
_UNQUOTED_PART = re.compile(rf"{_VARIABLE}|{_QUOTED}")
_QUOTED_PART = re.compile(rf'{_VARIABLE}|\\["$\\]')
_HEREDOC = re.compile(r"\d*<<(-?)([^<]*)")
_ESCAPE = re.compile(r"(?:[ \t]*#[ \t]*\w+[ \t]*=.*\n)*?[ \t]*#[ \t]*escape[ \t]*=[ \t]*([\\`])", re.IGNORECASE)


class Instruction(NamedTuple):
    """One instruction, without the bodies of its heredocs. Its words keep their quotes."""

    keyword: str
    words: tuple[str, ...]
    text: str  # its lines, joined
    lines: range  # where it is in the file, counted from 0

    @property
    def flags(self) -> tuple[str, ...]:
        """The words at the start that look like `--from=build`."""
        return tuple(itertools.takewhile(lambda word: word.startswith("--"), self.words))


class Edit(NamedTuple):
    """A new text for one of an instruction's words."""

    instruction: Instruction
    word: int
    text: str


@functools.cache
def read(dockerfile: str) -> tuple[Instruction, ...]:
    """Gives a Dockerfile's instructions, in order."""
    directive = _ESCAPE.match(dockerfile)
    escape = re.escape(directive[1] if directive else "\\")
    continuation = re.compile(rf"(?<!{escape}){escape}[ \t]*$")
    lines = [line.rstrip("\r") for line in dockerfile.split("\n")]
    found = []
    number = first = 0
    text = ""
    while number < len(lines):
        line, number = lines[number], number + 1
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if not text:
            first = number - 1
        line, goes_on = continuation.subn("", line)
        text += line
        if not goes_on:
            found.append(_instruction(text, range(first, number)))
            number, text = _after_heredocs(found[-1], lines, number), ""
    if text.strip():  # the file ends in a continuation
        found.append(_instruction(text, range(first, number)))
    return tuple(found)


def _instruction(text: str, lines: range) -> Instruction:
    keyword, *words = _WORD.findall(text)
    return Instruction(keyword.upper(), tuple(words), text, lines)


def _after_heredocs(instruction: Instruction, lines: list[str], number: int) -> int:
    """Gives the number of the line that follows the bodies of the instruction's heredocs."""
    if instruction.keyword not in ("RUN", "COPY", "ADD", "ONBUILD"):
        return number
    for word, following in zip(instruction.words, (*instruction.words[1:], ""), strict=False):
        if opening := _HEREDOC.fullmatch(word):
            end = re.sub(r"""["'\\]""", "", opening[2] or following)
            indent = "\t" if opening[1] else ""
            # With no line that ends it, this is no heredoc but a shift, as in $(( 1 << 2 )).
            ends = (later + 1 for later in range(number, len(lines)) if lines[later].lstrip(indent) == end)
            number = next(ends, number) if end else number
    return number


def edited(dockerfile: str, edits: Iterable[Edit]) -> str:
    """Gives the Dockerfile with some words replaced. Every instruction still ends on the line where it did."""
    lines = dockerfile.split("\n")
    changes: dict[Instruction, dict[int, str]] = {}
    for instruction, word, text in edits:
        changes.setdefault(instruction, {})[word] = text
    for instruction, words in changes.items():
        text = instruction.text
        # From the end, so that the earlier positions hold. The keyword is number -1.
        for index, found in reversed(list(enumerate(_WORD.finditer(text), start=-1))):
            text = text[: found.start()] + words.get(index, found[0]) + text[found.end() :]
        lines[instruction.lines.start : instruction.lines.stop] = [""] * (len(instruction.lines) - 1) + [text]
    return "\n".join(lines)


def options(value: str) -> dict[str, str]:
    """Reads a flag's value such as `type=cache,id=ccache`."""
    found = {}
    for option in value.split(","):
        key, _, text = option.partition("=")
        found[key.lower()] = text
    return found


def expand(word: str, values: Mapping[str, str]) -> str:
    """Fills in a word's variables and takes away its quotes."""

    def replace(found: re.Match[str]) -> str:
        if found[0].startswith("$"):
            return _variable(found[1] or found[2], found[3] or "", found[4] or "", values)
        if found[0].startswith('"'):
            return _QUOTED_PART.sub(replace, found[0][1:-1])
        return found[0][1:-1] if found[0].startswith("'") else found[0][1]

    return _UNQUOTED_PART.sub(replace, word)


def _variable(name: str, operator: str, operand: str, values: Mapping[str, str]) -> str:
    value = values.get(name, "")
    is_set = bool(value) if operator.startswith(":") else name in values
    if operator.endswith("-"):
        return value if is_set else expand(operand, values)
    if operator.endswith("+"):
        return expand(operand, values) if is_set else ""
    if operator.startswith("/"):
        glob, replacement = [*re.split(r"(?<!\\)/", operand, maxsplit=1), ""][:2]
        return re.sub(_pattern(glob, values), lambda _: expand(replacement, values), value, count=2 - len(operator))
    if operator.startswith(("#", "%")):
        # `#` cuts from the start and `%` from the end: the shortest match, or if it is doubled the longest.
        pattern, lengths = _pattern(operand, values), range(len(value) + 1)
        for length in lengths if len(operator) == 1 else reversed(lengths):
            if operator[0] == "#" and re.fullmatch(pattern, value[:length]):
                return value[length:]
            if operator[0] == "%" and re.fullmatch(pattern, value[len(value) - length :]):
                return value[: len(value) - length]
    return value


def _pattern(glob: str, values: Mapping[str, str]) -> str:
    return re.escape(expand(glob, values)).replace(r"\*", ".*").replace(r"\?", ".")
