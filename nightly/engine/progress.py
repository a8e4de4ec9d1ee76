"""Follows buildx's plain progress, and works out what failed and why."""

import re
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nightly.support.errors import Cause
from nightly.support.text import printable

_CONTEXT_LINES = 8
_TAIL_LINES = 25
_WIDTH = 400
_STEP_LINE = re.compile(r"#(\d+) (\d+\.\d+ )?")
# ninja's `[4127/7310]` and make's `[ 56%]`
_COUNT = re.compile(r"\[ *(\d+)(?:/([1-9]\d*)|%)\]")
_COMPILER_ERROR = re.compile(
    r"[\d)]: (?:fatal |internal compiler |catastrophic )?error[: ]|(?:cc1\w*|\+\+|gcc|cc|lld?): (?:fatal )?error:"
    r"|undefined reference to|^CMake Error|^error\[E\d+\]|(?:nvcc|ptxas|nvlink) (?:fatal|error)|ld: cannot find"
)
# Compilers quote the source, and that can hold any words: "CUDA out of memory", say.
_QUOTED_CODE = re.compile(r"\s*\d+ \| ")
_MEMORY = re.compile(
    r"killed signal terminated|exit code: 137|cannot allocate memory|out of memory|memory exhausted|signal 9 \(kill",
    re.IGNORECASE,
)
_DISK = re.compile(r"no space left on device|disk quota exceeded", re.IGNORECASE)
_LOGIN = re.compile(
    r"401 unauthorized|403 forbidden|insufficient_scope|authorization failed|(?<!permission )denied:|unauthorized:",
    re.IGNORECASE,
)
_NETWORK = re.compile(
    r"temporary failure (?:in name resolution|resolving)|could not resolve|no such host|network is unreachable"
    r"|connection (?:refused|reset|timed out|broken|failed|aborted)|(?:failed|unable|can't|could not) (?:to )?connect"
    r"|i/o timeout|read timed out|handshake timeout|hash sum mismatch|too ?many ?requests|bad gateway|rpc failed"
    r"|service unavailable|gateway time-?out|500 internal server error|returned error: (?:429|5\d\d)|incompleteread",
    re.IGNORECASE,
)
# Only of BuildKit's own transfers: in a step's output these words mean other things.
_TRANSFER = re.compile(
    r"\bEOF\b|broken pipe|blob upload|closed network|closed idle|\b(?:429|50[0234]) |short read|deadline exceeded"
    r"|no active session"
    # A registry hides a blob while another client uploads it again, and then refuses a manifest that names it.
    r"|/manifests/\S+: 400 Bad Request"
)
# After one of these, whatever went wrong before was overcome: the step went on, and failed by its own fault.
_OWN_ERROR = re.compile(
    r"^\s*(?:E +)?(?:Syntax|Indentation|Tab|Name|Type|Attribute|Key|Index|Assertion|NotImplemented)Error\b"
    r"|^Successfully installed |syntax error|^FAILED \S+::"
)
# Says that a download will be tried again. pip counts its tries down, and says nothing more after the last.
_WILL_RETRY = re.compile(r"retrying(?! \(Retry\(total=0)|will retry|trying again", re.IGNORECASE)


class Diagnosis(NamedTuple):
    """Why a build failed, at which step, in a line and in the step's own words."""

    cause: Cause
    step: str
    summary: str
    excerpt: str


@dataclass(frozen=True)
class Watcher:
    """Hears how a build is getting on."""

    # A step has begun, or has counted further: `[2/5] RUN make`, then `[4127/7310] [2/5] RUN make`.
    on_step: Callable[[str], None] = lambda _: None
    # A step has ended well. It gets the whole instruction, and False if the step came from the layer cache.
    on_end: Callable[[str, bool], None] = lambda _step, _ran: None


def may_pass(error: str) -> bool:
    """Says whether one of BuildKit's own errors lies with the network or the registry, and is worth another try."""
    return bool(_NETWORK.search(error) or _TRANSFER.search(error))


def is_refusal(error: str) -> bool:
    """Says whether the registry has said no. If that passes at all it does so soon, so it deserves no long wait."""
    return "400 Bad Request" in error or bool(_LOGIN.search(error))


@dataclass
class _Step:
    name: str
    instruction: str = ""
    percent: int = -1
    counted_at: float = -1
    first_error: list[str] = field(default_factory=list)
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=_TAIL_LINES))
    error: str = ""


class Progress:
    """Reads one build's output."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._steps: dict[str, _Step] = {}
        self._rest: deque[str] = deque(maxlen=_TAIL_LINES)
        self._final = ""

    def feed(self, text: str) -> None:
        """Takes whole lines."""
        begun: dict[str, str] = {}
        ended: list[tuple[str, bool]] = []
        for line in text.split("\n")[:-1]:
            if not (found := _STEP_LINE.match(line)):
                if line:
                    self._rest.append(line[:_WIDTH])
                if line.startswith(("ERROR: ", "error: ")):
                    self._final = line[7:]
            elif not (step := self._steps.get(found[1])):
                step = self._steps[found[1]] = _Step(printable(line[found.end() :])[:_WIDTH], line[found.end() :])
                if re.match(r"\[.*\d+/\d+\]|exporting", step.name):
                    begun[found[1]] = _short(step.instruction)
            elif found[2]:
                self._output(step, line[found.end() :])
                if (count := _COUNT.match(line, found.end())) and _is_news(step, count):
                    begun[f"{found[1]} count"] = f"{count[0]} {_short(step.instruction)}"
            elif line.startswith("ERROR: ", found.end()):
                step.error = line[found.end() + 7 :]
            elif line.startswith("CACHED", found.end()):
                begun.pop(found[1], None)
                ended.append((step.instruction, False))
            elif line.startswith("DONE ", found.end()):
                ended.append((step.instruction, True))
        for instruction, ran in ended:
            self._watcher.on_end(instruction, ran)
        for name in begun.values():
            self._watcher.on_step(name)

    def _output(self, step: _Step, line: str) -> None:
        step.tail.append(line[:_WIDTH])
        if step.first_error:
            if len(step.first_error) < _CONTEXT_LINES:
                step.first_error.append(line[:_WIDTH])
        elif "rror" in line or "fatal" in line or "undefined" in line or "cannot find" in line:
            line = printable(line)
            if found := _COMPILER_ERROR.search(line):
                step.first_error.append(line[max(0, found.start() - _WIDTH // 2) :][:_WIDTH])

    def cache_export_error(self) -> str | None:
        """Returns why the layer cache was not exported, which does not fail a build."""
        return next((s.error for s in self._steps.values() if s.error and s.name.startswith("exporting cache")), None)

    def timed_out(self, summary: str) -> Diagnosis:
        """Returns the diagnosis of a build that was stopped at its deadline."""
        step = next(reversed(self._steps.values()), _Step(""))
        return Diagnosis("timeout", step.name, summary, printable("\n".join(step.tail)))

    def diagnose(self) -> Diagnosis:
        """Works out why the build failed."""
        failed = [s for s in self._steps.values() if s.error and not re.match(r"(im|ex)porting cache", s.name)]
        step = next((s for s in failed if s.error in self._final), failed[0] if failed else _Step(""))
        message = step.error or self._final or " ".join(self._rest) or "docker buildx ended without a word"
        tail = list(step.tail)
        shown = (
            [*step.first_error, "...", *tail[-10:]] if step.first_error and step.first_error[0] not in tail else tail
        )
        excerpt = printable("\n".join(shown) or message[-2000:])
        said = [line for line in (*step.first_error, *_not_overcome(tail)) if not _QUOTED_CODE.match(line)]
        evidence = "\n".join([*said, re.sub(r'process ".*" did', "", message)])
        exit_code = re.search(r"did not complete successfully: (.*)", message)
        summary = f"{exit_code[1]}" if exit_code else message[-_WIDTH:]
        cause: Cause = "step" if exit_code else "other"
        if _DISK.search(evidence):
            cause, summary = "disk", "the builder's disk is full; free it (`docker buildx prune`) or lower --jobs"
        elif _MEMORY.search(evidence):
            cause, summary = (
                "memory",
                "killed for lack of memory; lower --jobs, or the recipe's compile jobs (MAX_JOBS)",
            )
        elif step.first_error:
            summary = step.first_error[0].strip()
        elif not exit_code and _LOGIN.search(message):
            cause = "login"
        elif _NETWORK.search(evidence) or (not exit_code and may_pass(message)):
            cause, summary = "network", f"network error: {summary}"
        elif last := next((line.strip() for line in reversed(tail) if line.strip()), None):
            summary = f"{last} ({summary})"
        return Diagnosis(cause, step.name, printable(summary), excerpt)


def _short(instruction: str) -> str:
    return re.sub(r" +--(?:mount|network)=\S+| (?= )", "", instruction)


def _is_news(step: _Step, count: re.Match[str]) -> bool:
    """A count is passed on once for each percent and at most once a second, which a CI log can bear."""
    percent = 100 * int(count[1]) // int(count[2] or 100)
    if percent == step.percent or time.monotonic() - step.counted_at < 1:
        return False
    step.percent, step.counted_at = percent, time.monotonic()
    return True


def _not_overcome(lines: list[str]) -> list[str]:
    """Drops the lines up to the last sign that the step got past their troubles."""
    lines = [line for line in lines if line.strip()]
    for number in reversed(range(len(lines))):
        # A retry that is the step's last word has not helped.
        if _OWN_ERROR.search(lines[number]) or (_WILL_RETRY.search(lines[number]) and number + 1 < len(lines)):
            return lines[number + 1 :]
    return lines
