"""Finds a failed step in its Dockerfile, and writes a Dockerfile of the image in which that step began.

Only a RUN step can have BuildKit's mounts, so that image has copies of them. Nothing done in it reaches a cache.
"""

import difflib
import json
import re
import shlex
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nightly.plan import instructions
from nightly.plan.dockerfile import Stage, read_stages
from nightly.plan.instructions import Edit, Instruction, expand
from nightly.plan.model import Build
from nightly.support.errors import UsageError

TARGET = "nightly-shell"
_COPIES = "/.nightly-mounts"
# As in `[linux/arm64 build 2/5] RUN make`. A Dockerfile's only stage may go unnamed.
_STEP = re.compile(r"\[(?:\S+/\S+ )?(?P<stage>[^\s/]+ )? *(?P<number>\d+)/\d+\] (?:LINK )?(?P<text>.*)")
_NUMBERED = ("RUN", "COPY", "ADD", "WORKDIR")
_FOR_NUMBER = 0.3  # of likeness, which is at most 1; the arguments that BuildKit fills in make a text less alike
_HEREDOC = re.compile(r"""<<-?["']?(\w+)["']?""")


class StepMount(NamedTuple):
    """One `--mount` of a step."""

    flag: str  # as it is written
    options: dict[str, str]  # with the Dockerfile's own variables filled in

    @property
    def kind(self) -> str:
        """`bind`, `cache`, `tmpfs`, `secret` or `ssh`."""
        return self.options.get("type", "bind").lower()

    @property
    def target(self) -> str:
        """Where it is mounted."""
        return _target(self.options)

    @property
    def written_target(self) -> str:
        """The same before variables are filled in, of which only BuildKit knows those of the base."""
        return _target(instructions.options(re.sub("[\"']", "", self.flag.partition("=")[2])))


def _target(options: dict[str, str]) -> str:
    return options.get("target") or options.get("dst") or options.get("destination") or ""


@dataclass(frozen=True)
class FailedStep:
    """An instruction of a build's Dockerfile."""

    build: Build
    platform: str
    stage: int
    instruction: Instruction

    @classmethod
    def find(cls, build: Build, platform: str, step: str, *, is_edited: bool) -> "FailedStep":
        """Takes the step as BuildKit named it. In a Dockerfile that was edited since, its number says nothing."""
        named = _STEP.match(step)
        if not named or named["text"].startswith("FROM"):
            raise UsageError(f"the build failed outside its Dockerfile's steps{f', at {step}' if step else ''}")
        stages = _by_stage(instructions.read(build.dockerfile.decode()))
        names = [_name(stage[0]) or f"stage-{number}" for number, stage in enumerate(stages)]
        name = (named["stage"] or names[0]).strip()
        numbered = [one for one in stages[names.index(name)] if one.keyword in _NUMBERED] if name in names else []
        alike = [one for one in numbered if named["text"].upper().startswith(one.keyword)]
        if not alike:
            raise UsageError(f"the Dockerfile no longer has the step {step}")
        # A base is a named context, whose FROM has no number. Its ONBUILD steps do, so the text has the last word.
        at_number = [] if is_edited else numbered[int(named["number"]) - 1 :][:1]
        found = max(alike, key=lambda one: _likeness(build, one, named["text"]) + _FOR_NUMBER * (one in at_number))
        return cls(build, platform, names.index(name), found)

    @property
    def _lines(self) -> list[str]:
        return self.build.dockerfile.decode().split("\n")

    @property
    def _stage_so_far(self) -> Stage:
        before = "\n".join(self._lines[: self.instruction.lines.start])
        return read_stages(before, self.build.image.args, self.platform, self.platform)[-1]

    def _flag_values(self, name: str) -> Iterator[tuple[str, str]]:
        for flag in self.instruction.flags:
            if flag.startswith(f"{name}="):
                yield flag, expand(flag, self._stage_so_far.values).partition("=")[2]

    @property
    def mounts(self) -> list[StepMount]:
        """The step's mounts, in their order."""
        return [StepMount(flag, instructions.options(value)) for flag, value in self._flag_values("--mount")]

    @property
    def network(self) -> str | None:
        """The step's own network, if it has one."""
        return next((value for _, value in self._flag_values("--network") if value != "default"), None)

    def command(self, shell: Sequence[str]) -> str:
        """A line for sh that does what the step does, given the stage's SHELL. A COPY has none."""
        if self.instruction.keyword != "RUN":
            return ""
        text = self.instruction.text.strip()[len("RUN") :]
        for flag in self.instruction.flags:
            text = text.replace(flag, "", 1)
        text = text.strip()
        if re.fullmatch(r'\[\s*".*"\s*\]', text):
            return shlex.join(json.loads(text))
        later = [one.lines.start for one in instructions.read(self.build.dockerfile.decode())]
        end = min((start for start in later if start > self.instruction.lines.start), default=None)
        below = self._lines[self.instruction.lines.stop : end] if _HEREDOC.search(text) else []
        if not (alone := _HEREDOC.fullmatch(text)):
            return shlex.join([*shell, "\n".join([text, *below])])
        script = below[: [line.strip() for line in below].index(alone[1])]
        if script and script[0].startswith("#!"):
            return "\n".join([f"{script[0][2:]} <<'{alone[1]}'", *script, alone[1]])
        return shlex.join([*shell, "\n".join(script)])

    def dockerfile(self) -> bytes:
        """The Dockerfile with this stage cut short before the step, and a stage TARGET on top of it."""
        text = self.build.dockerfile.decode()
        starts = [stage[0] for stage in _by_stage(instructions.read(text))]
        start = starts[self.stage]
        name = _name(start) or f"{TARGET}-base"
        if not _name(start):
            text = instructions.edited(text, [Edit(start, len(start.words) - 1, f"{start.words[-1]} AS {name}")])
        lines = text.split("\n")
        # A build argument is a variable only while the image is built.
        kept = [f'ENV {variable}="${{{variable}}}"' for variable in filter(str.isidentifier, self._stage_so_far.values)]
        later_stages = lines[starts[self.stage + 1].lines.start :] if starts[self.stage + 1 :] else []
        cut = [*lines[: self.instruction.lines.start], *kept, *later_stages]
        return "\n".join([*cut, *self._copying(name), ""]).encode()

    def _copying(self, stage: str) -> list[str]:
        mounts = [mount for mount in self.mounts if mount.kind in ("bind", "cache")]
        if not mounts:
            return [f"FROM {stage} AS {TARGET}"]
        script = [f": {uuid.uuid4().hex}"]  # so that the copies are never those of an earlier shell
        placing = []
        for number, mount in enumerate(mounts):
            target, copy = mount.written_target, f"{_COPIES}/{number}/"
            script.append(f'mkdir -p {copy} && cp -a "$(cd "{target}" 2>/dev/null && pwd || echo "{target}")" {copy}')
            # A mount hides what the image has there. The copy goes into the folder above, and so keeps its owner.
            placing.append("RUN " + json.dumps(["sh", "-c", f'rm -rf "{target}" 2>/dev/null || :']))
            placing.append(f"COPY --from={TARGET}-mounts " + json.dumps([copy, f"{target}/../"]))
        if user := self._stage_so_far.user:  # a base's own user is not known here, and hides what it may
            placing = ["USER 0", *placing, f"USER {user}"]
        copying = " ".join(["RUN", *(mount.flag for mount in mounts), json.dumps(["sh", "-c", " && ".join(script)])])
        return [f"FROM {stage} AS {TARGET}-mounts", "USER 0", copying, f"FROM {stage} AS {TARGET}", *placing]


def _likeness(build: Build, instruction: Instruction, name: str) -> float:
    """BuildKit names a step with a heredoc by that heredoc's first line too."""
    text = instruction.text
    if _HEREDOC.search(text):
        text += f" ({''.join(build.dockerfile.decode().splitlines()[instruction.lines.stop :][:1])}...)"
    return difflib.SequenceMatcher(None, text[: len(name) * 2].split(), name.split(), autojunk=False).ratio()


def _by_stage(every: Sequence[Instruction]) -> list[list[Instruction]]:
    stages: list[list[Instruction]] = []
    for instruction in every:
        if instruction.keyword == "FROM":
            stages.append([])
        if stages:
            stages[-1].append(instruction)
    return stages


def _name(start: Instruction) -> str:
    return "".join(start.words[len(start.flags) + 2 :]).lower()  # FROM base AS name
