"""Repeats a part of a Dockerfile for each source of its image, so that each compiles in a stage of its own."""

import re
from collections.abc import Sequence

from nightly.plan import instructions
from nightly.plan.instructions import Instruction

NAME, VARIABLE = "each-source", "EACH_SOURCE"


def is_used(dockerfile: str) -> bool:
    """Whether a stage has the placeholder in its name."""
    return any(map(_starts_repeated_stage, instructions.read(dockerfile)))


def variable(source: str) -> str:
    """A source's name as it starts those of its build arguments."""
    return re.sub(r"\W", "_", source).upper()


def expanded(dockerfile: str, sources: Sequence[str]) -> str:
    """Repeats each stage that has the placeholder in its name, and each other instruction that has it anywhere."""
    if not is_used(dockerfile):
        return dockerfile
    lines = dockerfile.removesuffix("\n").split("\n")
    starts: dict[int, bool] = {0: False}  # each part's first line, and whether it is repeated
    in_repeated_stage = False
    for instruction in instructions.read(dockerfile):
        if instruction.keyword == "FROM" or not in_repeated_stage:
            in_repeated_stage = _starts_repeated_stage(instruction)
            starts[instruction.lines.start] = NAME in instruction.text or VARIABLE in instruction.text
    parts = []
    for (start, is_repeated), end in zip(starts.items(), [*starts, len(lines)][1:], strict=True):
        text = "".join(f"{line}\n" for line in lines[start:end])
        # Sorted, since the order of `sources` is in no key.
        parts += [_filled(text, source) for source in sorted(sources)] if is_repeated else [text]
    return "".join(parts)


def _starts_repeated_stage(instruction: Instruction) -> bool:
    words = instruction.words[len(instruction.flags) :]  # as in: base AS name
    return instruction.keyword == "FROM" and NAME in "".join(words[2:3])


def _filled(text: str, source: str) -> str:
    return text.replace(VARIABLE, variable(source)).replace(NAME, source)
