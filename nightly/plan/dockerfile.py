"""Reads from a Dockerfile what it takes from outside: images, named contexts and cache mounts."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from nightly.plan import instructions
from nightly.plan.instructions import Edit, Instruction, expand
from nightly.support.errors import unknown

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
    user: str = ""  # as its own or its parent's last USER has it


def read_stages(dockerfile: str, args: Mapping[str, str], platform: str, build_platform: str) -> list[Stage]:
    """Gives the stages as they are when a builder of `build_platform` builds for `platform`."""
    builtin = _platform_values("TARGET", platform) | _platform_values("BUILD", build_platform)
    top = {name: args.get(name, value) for name, value in builtin.items()}
    stages: list[Stage] = []
    for instruction in instructions.read(dockerfile):
        if instruction.keyword == "FROM" and instruction.words[len(instruction.flags) :]:
            stages.append(_start(instruction, stages, top))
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
    if architecture == "arm" and not variant:
        variant = "v7"
    whole = "/".join(filter(None, (system, architecture, variant)))
    parts = {"PLATFORM": whole, "OS": system, "ARCH": architecture, "VARIANT": variant}
    return {side + name: value for name, value in parts.items()}


def _start(instruction: Instruction, earlier: list[Stage], top: Mapping[str, str]) -> Stage:
    word = len(instruction.flags)
    base = Use(expand(instruction.words[word], top), instruction, word)
    name = instruction.words[word + 2].lower() if instruction.words[word + 2 :] else ""  # FROM base AS name
    for parent in reversed(earlier):
        if parent.name and parent.name == base.name.lower():
            stage = Stage(name, base, parent, dict(parent.values), set(parent.labels), user=parent.user)
            for trigger in parent.triggers:
                _read_flags(stage, trigger, start=1)
            return stage
    return Stage(name, base, None, {}, set())


def _apply(stage: Stage, instruction: Instruction, outer: Mapping[str, str], args: Mapping[str, str]) -> None:
    stage.is_empty = False
    match instruction.keyword:
        case "ARG":
            _declare(instruction, stage.values, outer, args)
        case "ENV":
            stage.values |= _pairs(instruction, stage.values)
        case "LABEL":
            stage.labels.update(_pairs(instruction, stage.values))
        case "USER":
            stage.user = " ".join(instruction.words)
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
        if flag == "--from" and value:
            stage.uses.append(Use(value, instruction, word))
        if flag != "--mount":
            continue
        options = instructions.options(value)
        if options.get("from"):
            stage.uses.append(Use(options["from"], instruction, word))
        if options.get("type", "").lower() == "cache":
            stage.mounts.append(Mount(options, instruction, word))


@dataclass(frozen=True)
class CacheMount:
    """How the stages that a build uses mount one cache."""

    base: str  # what its stage starts from, and so an image known to have a shell
    ownership: str  # uid, gid and mode: BuildKit keeps mounts apart that differ in these
    exclusive: bool = False  # some step mounts it with sharing=locked or sharing=private
    steps: int = 1  # the RUN steps that mount it


@dataclass(frozen=True)
class Analysis:
    """What a build takes from outside its Dockerfile, and the Dockerfile and target to hand to BuildKit."""

    outside: tuple[str, ...]  # context names and image references, of the stages that the target uses
    only_copied: frozenset[str]  # those of them that no FROM names
    base: str  # the one that the target starts from
    stage_names: frozenset[str]
    labels: frozenset[str]  # the keys that the Dockerfile sets in the image
    mounts: Mapping[str, CacheMount]
    all_mount_ids: frozenset[str]
    dockerfile: str
    target: str | None


def context_name(reference: str) -> str:
    """Gives the name under which BuildKit looks for a context that replaces this image."""
    short = re.sub(r"^(?:index\.)?docker\.io/", "", reference)
    return re.sub(r"^library/(?=[^/]+$)", "", short).removesuffix(":latest")


def analyse(
    text: str,
    args: Mapping[str, str],
    target: str | None,
    contexts: Collection[str],
    platform: str,
    build_platform: str | None = None,
    caches: Collection[str] = (),
) -> Analysis:
    """Follows the target through its stages as BuildKit does. A ValueError says why that cannot be done.

    Two things make it change the Dockerfile. Each base reaches BuildKit as a context, and a context replaces the stage
    of its name, so the stage in `FROM tools AS tools` gets another name. And a cache mount without an id gets the one
    among `caches` that its folder is named after.
    """
    walk = _Walk(read_stages(text, args, platform, build_platform or platform), contexts)
    if not walk.stages:
        raise ValueError("it has no FROM")
    if target and target.lower() not in walk.by_name:
        raise ValueError(unknown("target", target, walk.by_name))
    final = walk.by_name[target.lower()] if target else walk.stages[-1]
    base = walk.visit(final)
    every_mount = [mount for stage in walk.stages for mount in stage.mounts]
    unclaimed = set(caches) - {mount.options.get("id") for mount in every_mount}
    new_names = walk.new_names()
    edits = list(walk.renaming(new_names))
    mount_ids = set()
    for mount in every_mount:
        if name := _cache_id(mount, unclaimed):
            mount_ids.add(name)
            if "id" not in mount.options:
                edits.append(Edit(mount.instruction, mount.word, f"{mount.instruction.words[mount.word]},id={name}"))
    return Analysis(
        outside=tuple(walk.outside),
        only_copied=frozenset(walk.outside.keys() - walk.roots.values()),
        base=base,
        stage_names=frozenset(walk.by_name),
        labels=frozenset(() if walk.is_replaced(final) else final.labels),
        mounts=walk.cache_mounts(unclaimed),
        all_mount_ids=frozenset(mount_ids),
        dockerfile=instructions.edited(text, edits),
        target=new_names.get(final, target) if target else None,
    )


class _Walk:
    """Visits the stages that a target uses, and notes what they take from outside."""

    def __init__(self, found: list[Stage], contexts: Collection[str]) -> None:
        self.stages = found
        self.by_name = {stage.name: stage for stage in found if stage.name}
        self.outside: dict[str, None] = {}
        self.roots: dict[Stage, str] = {}  # each visited stage, and what it starts from in the end
        self._contexts = {context_name(name): name for name in contexts}

    def is_replaced(self, stage: Stage) -> bool:
        return stage.name in self._contexts and not _starts_from_its_name(stage)

    def visit(self, stage: Stage) -> str:
        """Gives the context or image that the stage starts from in the end."""
        if stage not in self.roots:
            if self.is_replaced(stage):
                self.roots[stage] = self._take(stage.name)
            else:
                self.roots[stage] = self.visit(stage.parent) if stage.parent else self._take(stage.base.name)
            # BuildKit looks these up even for a stage that a context replaces.
            for use in stage.uses:
                if use.name.isdecimal() and int(use.name) < len(self.stages):
                    self.visit(self.stages[int(use.name)])
                elif use.name.lower() in self.by_name:
                    self.visit(self.by_name[use.name.lower()])
                else:
                    self._take(use.name)
        return self.roots[stage]

    def _take(self, name: str) -> str:
        if not name:
            raise ValueError("a FROM is empty; give its ARG a value under `args`")
        if name != "scratch":
            name = self._contexts.get(context_name(name), name)
            self.outside[name] = None
        return name

    def cache_mounts(self, unclaimed: Collection[str]) -> dict[str, CacheMount]:
        mounts: dict[str, CacheMount] = {}
        for stage, root in self.roots.items():
            if self.is_replaced(stage):
                continue
            for mount in stage.mounts:
                name, options = _cache_id(mount, unclaimed), mount.options
                if not name:
                    continue
                owner = "".join(f",{key}={options[key]}" for key in ("uid", "gid", "mode") if key in options)
                exclusive = options.get("sharing", "shared").lower() != "shared"
                earlier = mounts.get(name, CacheMount(root, owner, steps=0))
                mounts[name] = CacheMount(root, owner, exclusive or earlier.exclusive, earlier.steps + 1)
        return mounts

    def new_names(self) -> dict[Stage, str]:
        """Gives another name to each stage that a context would replace against the user's wish."""
        handed_over = {context_name(name) for name in self.outside}
        names = {}
        for stage in self.roots:
            is_mere_alias = stage.is_empty and _starts_from_its_name(stage) and not stage.base.instruction.flags
            if stage.name in handed_over and not self.is_replaced(stage) and not is_mere_alias:
                names[stage] = f"{stage.name}-stage"
                while names[stage] in {*self.by_name, *self._contexts, *handed_over}:
                    names[stage] += "-2"
        return names

    def renaming(self, new_names: Mapping[Stage, str]) -> Iterator[Edit]:
        for stage in self.stages:
            if stage in new_names:
                yield Edit(stage.base.instruction, stage.base.word + 2, new_names[stage])
            if stage.parent and stage.parent in new_names:
                yield Edit(stage.base.instruction, stage.base.word, new_names[stage.parent])
            for name, instruction, word in stage.uses:
                used = self.by_name.get(name.lower())
                if used and used in new_names:
                    old = rf"""(?i)(?<=from=)(["']?){re.escape(name)}(?=["',]|$)"""
                    yield Edit(instruction, word, re.sub(old, rf"\g<1>{new_names[used]}", instruction.words[word]))


def _starts_from_its_name(stage: Stage) -> bool:
    return not stage.parent and context_name(stage.base.name) == stage.name


def _cache_id(mount: Mount, unclaimed: Collection[str]) -> str | None:
    if "id" in mount.options or "from" in mount.options:
        return mount.options.get("id")
    target = next((mount.options[key] for key in ("target", "dst", "destination") if key in mount.options), "")
    folder = PurePosixPath(target).name.lstrip(".")
    return folder if folder in unclaimed else None
