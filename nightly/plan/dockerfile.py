"""Reads from a Dockerfile what it takes from outside: images, named contexts and cache mounts."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from nightly.support.errors import unknown

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+?]|##?|%%?|//?)((?:[^{}]|\{[^{}]*\})*))?\})")
_HEREDOC = re.compile(r"""(?:^|\s)\d*<<(-?)(["']?)([\w.-]+)\2""")
_QUOTED = re.compile(r"""(?<!<<)(?<!<<-)(?:"(?:\\.|[^"\\])*"|'[^']*')|<<-?(["'])[\w.-]+\1""")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")


@dataclass(frozen=True)
class CacheMount:
    base: str  # what its stage starts from, and so an image known to have a shell
    ownership: str  # uid, gid and mode: BuildKit keeps mounts apart that differ in these


@dataclass(frozen=True)
class Needs:
    outside: tuple[str, ...]  # context names and image references, of the stages that the target uses
    base: str
    mounts: Mapping[str, CacheMount]
    all_mount_ids: frozenset[str]


@dataclass
class _Stage:
    name: str
    base: str
    uses: list[str] = field(default_factory=list)
    mounts: dict[str, str] = field(default_factory=dict)


@functools.cache
def _instructions(text: str) -> list[tuple[str, list[str]]]:
    directive = re.match(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*(\S)", text, re.IGNORECASE)
    escape = directive[1] if directive else "\\"
    lines = iter(text.splitlines())
    found = []
    pending = ""
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if line.rstrip().endswith(escape):
            pending += line.rstrip()[:-1]
            continue
        whole, pending = pending + line, ""
        keyword, *words = _WORD.findall(whole)
        found.append((keyword.upper(), words))
        if keyword.upper() in ("RUN", "COPY", "ADD", "ONBUILD"):
            unquoted = _QUOTED.sub(lambda quoted: quoted[0] if quoted[1] else "", whole)
            for dash, _, end in _HEREDOC.findall(unquoted):
                _skip_until(lines, end, "\t" if dash else "")
    return found


def _skip_until(lines: Iterator[str], end: str, indent: str) -> None:
    for line in lines:
        if line.lstrip(indent) == end:
            return


def _expand(word: str, values: Mapping[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        name, operator, operand = found[1] or found[2], found[3] or "", _expand(found[4] or "", values)
        value = values.get(name, "")
        is_set = bool(value) if operator.startswith(":") else name in values
        if operator.endswith("-"):
            return value if is_set else operand
        if operator.endswith("+"):
            return operand if is_set else ""
        return _edit(value, operator, operand) if operator[:1] in ("#", "%", "/") else value

    return re.sub(r"[\"']", "", _VARIABLE.sub(replace, word))


def _edit(value: str, operator: str, operand: str) -> str:
    glob, _, replacement = operand.partition("/") if operator[0] == "/" else (operand, "", "")
    pattern = re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".")
    if operator[0] == "/":
        return re.sub(pattern, lambda _: replacement, value, count=2 - len(operator))
    lengths = range(len(value) + 1)
    for length in lengths if len(operator) == 1 else reversed(lengths):
        cut = length if operator[0] == "#" else len(value) - length
        removed, rest = (value[:cut], value[cut:]) if operator[0] == "#" else (value[cut:], value[:cut])
        if re.fullmatch(pattern, removed):
            return rest
    return value


def _stages(text: str, args: Mapping[str, str], platform: str) -> list[_Stage]:
    system, architecture, variant = [*platform.split("/"), "", ""][:3]
    parts = {"PLATFORM": platform, "OS": system, "ARCH": architecture, "VARIANT": variant}
    top = {f"{side}{name}": value for side in ("TARGET", "BUILD") for name, value in parts.items()}
    values = top
    stages: list[_Stage] = []
    for keyword, words in _instructions(text):
        flags = words[: next((index for index, word in enumerate(words) if not word.startswith("--")), None)]
        rest = words[len(flags) :]
        if keyword == "ARG":
            for name, has_default, default in (word.partition("=") for word in words):
                if name in args or has_default:
                    values[name] = args[name] if name in args else _expand(default, values)
        elif keyword == "FROM" and rest:
            stages.append(_Stage(rest[2].lower() if len(rest) > 2 else "", _expand(rest[0], top)))
            values = dict(top)
        elif stages:
            for name, _, value in (_expand(flag, values).partition("=") for flag in flags):
                if name == "--from":
                    stages[-1].uses.append(value)
                elif name == "--mount":
                    _add_mount(stages[-1], dict(option.partition("=")[::2] for option in value.split(",")))
    return stages


def _add_mount(stage: _Stage, options: dict[str, str]) -> None:
    if options.get("from"):
        stage.uses.append(options["from"])
    if options.get("type") == "cache" and "id" in options:
        stage.mounts[options["id"]] = "".join(
            f",{key}={options[key]}" for key in ("uid", "gid", "mode") if key in options
        )


def analyse(text: str, args: Mapping[str, str], target: str | None, contexts: Collection[str], platform: str) -> Needs:
    """Follows the target through its stages as BuildKit does: a named context replaces the stage of that name."""
    stages = _stages(text, args, platform)
    by_name = {stage.name: index for index, stage in enumerate(stages) if stage.name}
    if not stages:
        raise ValueError("it has no FROM")
    if target and target.lower() not in by_name:
        raise ValueError(unknown("target", target, by_name))
    outside: dict[str, None] = {}
    mounts: dict[str, CacheMount] = {}
    roots: dict[int, str] = {}

    def follow(name: str, before: int) -> str:
        index = int(name) if name.isdigit() else by_name.get(name.lower(), before)
        if index < before:
            return visit(index)
        if not name:
            raise ValueError("a FROM is empty; give its ARG a value under `args`")
        if name != "scratch":
            name = name.removesuffix(":latest") if name.removesuffix(":latest") in contexts else name
            outside[name] = None
        return name

    def visit(index: int) -> str:
        stage = stages[index]
        if index not in roots:
            if stage.name in contexts:
                roots[index] = follow(stage.name, 0)
            else:
                roots[index] = follow(stage.base, index)
                mounts.update({name: CacheMount(roots[index], owner) for name, owner in stage.mounts.items()})
            # BuildKit looks these up even for a stage that a context replaces.
            for name in stage.uses:
                follow(name, len(stages))
        return roots[index]

    base = visit(by_name[target.lower()] if target else len(stages) - 1)
    return Needs(tuple(outside), base, mounts, frozenset(name for stage in stages for name in stage.mounts))
