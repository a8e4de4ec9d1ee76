"""Reads a Dockerfile's stages, with the values that its ARG and ENV instructions have in each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nightly.plan import instructions
from nightly.plan.instructions import Instruction, expand

_ARCHITECTURES = {"aarch64": "arm64", "x86_64": "amd64", "i386": "386"}


class Use(NamedTuple):
    """A stage, context or image that is named in a FROM, a `--from` or a mount's `from`."""

    name: str
    instruction: Instruction
    word: int


class Mount(NamedTuple):
    """One `RUN --mount=type=cache`."""

    options: Mapping[str, str]
    instruction: Instruction
    word: int


@dataclass(eq=False)
class Stage:
    """A FROM and the instructions that follow it."""

    name: str
    base: Use
    parent: "Stage | None"  # the earlier stage that `base` names
    values: dict[str, str]  # of its ARG and ENV instructions, and its parent's
    labels: set[str]  # the keys that it and its parent set
    uses: list[Use] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    triggers: list[Instruction] = field(default_factory=list)  # its ONBUILD instructions
    is_empty: bool = True


def read(dockerfile: str, args: Mapping[str, str], platform: str, build_platform: str) -> list[Stage]:
    """Gives the stages as they are when a builder of `build_platform` builds for `platform`."""
    builtin = _platform_values("TARGET", platform) | _platform_values("BUILD", build_platform)
    top = {name: args.get(name, value) for name, value in builtin.items()}
    stages: list[Stage] = []
    for instruction in instructions.read(dockerfile):
        if instruction.keyword == "FROM" and instruction.words[len(instruction.flags) :]:
            stages.append(_start(instruction, stages, top))
            for trigger in stages[-1].parent.triggers if stages[-1].parent else ():
                _read_flags(stages[-1], trigger, start=1)
        elif stages:
            _apply(stages[-1], instruction, {**top, **args}, args)
        elif instruction.keyword == "ARG":
            _declare(instruction, top, args, args)
    return stages


def _platform_values(side: str, platform: str) -> dict[str, str]:
    system, architecture, variant = [*platform.lower().split("/"), "", ""][:3]
    architecture = _ARCHITECTURES.get(architecture, architecture)
    if (architecture, variant) in (("arm64", "v8"), ("amd64", "v1")):
        variant = ""
    variant = variant or ("v7" if architecture == "arm" else "")
    whole = "/".join(filter(None, (system, architecture, variant)))
    parts = {"PLATFORM": whole, "OS": system, "ARCH": architecture, "VARIANT": variant}
    return {side + name: value for name, value in parts.items()}


def _start(instruction: Instruction, earlier: list[Stage], top: Mapping[str, str]) -> Stage:
    word = len(instruction.flags)
    base = Use(expand(instruction.words[word], top), instruction, word)
    parent = next((stage for stage in reversed(earlier) if stage.name and stage.name == base.name.lower()), None)
    name = instruction.words[word + 2].lower() if instruction.words[word + 2 :] else ""
    return Stage(name, base, parent, dict(parent.values) if parent else {}, set(parent.labels) if parent else set())


def _apply(stage: Stage, instruction: Instruction, outer: Mapping[str, str], args: Mapping[str, str]) -> None:
    stage.is_empty = False
    match instruction.keyword:
        case "ARG":
            _declare(instruction, stage.values, outer, args)
        case "ENV":
            stage.values |= _pairs(instruction, stage.values)
        case "LABEL":
            stage.labels.update(_pairs(instruction, stage.values))
        case "ONBUILD":
            stage.triggers.append(instruction)
        case _:
            _read_flags(stage, instruction, start=0)


def _declare(arg: Instruction, values: dict[str, str], outer: Mapping[str, str], args: Mapping[str, str]) -> None:
    """A build argument beats the default, and with no default a stage takes the value from before the first FROM."""
    for name, has_default, default in (word.partition("=") for word in arg.words):
        if has_default and name not in args:
            values[name] = expand(default, values)
        elif name in outer:
            values[name] = outer[name]


def _pairs(instruction: Instruction, values: Mapping[str, str]) -> dict[str, str]:
    words = instruction.words
    if words and "=" not in words[0]:  # the older form, `ENV NAME value`
        return {expand(words[0], values): expand(" ".join(words[1:]), values)}
    return dict(expand(word, values).partition("=")[::2] for word in words)


def _read_flags(stage: Stage, instruction: Instruction, start: int) -> None:
    for word in range(start, len(instruction.words)):
        if not instruction.words[word].startswith("--"):
            return
        flag, _, value = expand(instruction.words[word], stage.values).partition("=")
        options = {key.lower(): text for key, _, text in (option.partition("=") for option in value.split(","))}
        if name := value if flag == "--from" else options.get("from") if flag == "--mount" else None:
            stage.uses.append(Use(name, instruction, word))
        if flag == "--mount" and options.get("type", "").lower() == "cache":
            stage.mounts.append(Mount(options, instruction, word))
