"""Follows buildx's plain progress, and works out what failed and why."""

import itertools
import re
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nightly.support.errors import Cause
from nightly.support.text import printable

EXPORTING_CACHE = "exporting cache"  # how the name of that step starts
_CONTEXT_LINES = 8
_TAIL_LINES = 25
_WIDTH = 400
_LISTED_WIDTH = 120  # every record has the name of every step
# A line of a step starts with the step's number. What its command prints also has a time, and BuildKit's news has none.
_STEP_LINE = re.compile(r"#(?P<number>\d+) (?P<time>\d+\.\d+ )?(?P<text>.*)")
_DONE = re.compile(r"DONE (\d+(?:\.\d+)?)s")
# ninja's `[4127/7310]` and make's `[ 56%]`
_COUNT = re.compile(r"\[ *(\d+)(?:/([1-9]\d*)|%)\]")
_COMPILER_ERROR = re.compile(
    r"[\d)]: (?:fatal |internal compiler |catastrophic )?error[: ]|(?:cc1\w*|\+\+|gcc|cc|lld?): (?:fatal )?error:"
    r"|undefined reference to|^\s*CMake Error|^error\[E\d+\]|(?:nvcc|ptxas|nvlink) (?:fatal|error)|ld: cannot find"
)
# Compilers quote the source, and that can hold any words: "CUDA out of memory", say.
_QUOTED_CODE = re.compile(r"\s*\d+ \| ")
_MEMORY = re.compile(
    r"killed signal terminated|exit code: 137|cannot allocate memory|out of memory|memory exhausted|signal 9 \(kill",
    re.IGNORECASE,
)
_DISK = re.compile(r"no space left on device|disk quota exceeded|no usable temporary directory", re.IGNORECASE)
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


class StepNews(NamedTuple):
    """A step such as `[2/5] RUN make` has begun, or its command has counted further, as to `[4127/7310]`."""

    name: str
    count_so_far: str = ""

    def __str__(self) -> str:
        return f"{self.count_so_far} {self.name}".strip()


class StepTime(NamedTuple):
    """How long a step has run, whether or not it ended well."""

    name: str
    seconds: float
    cached: bool


@dataclass(frozen=True)
class Watcher:
    """Hears how a build is getting on."""

    on_step: Callable[[StepNews], None] = lambda _: None
    # A step has ended well. It gets the whole instruction, and False if the step came from the layer cache.
    on_end: Callable[[str, bool], None] = lambda _step, _ran: None
    # A step has begun. It gets the whole instruction.
    on_begin: Callable[[str], None] = lambda _: None
    is_unwanted: Callable[[], bool] = lambda: False  # which stops the build
    on_times: Callable[[list[StepTime]], None] = lambda _: None  # the build has ended, well or not


def without_mounts(step: str) -> str:
    """A step's name as a headline has it. Its mounts can fill a screen, and say little."""
    return re.sub(r" +--(?:mount|network)=\S+| (?= )", "", step)


def may_pass(error: str) -> bool:
    """Says whether one of BuildKit's own errors lies with the network or the registry, and is worth another try."""
    return bool(_NETWORK.search(error) or _TRANSFER.search(error))


def is_refusal(error: str) -> bool:
    """Says whether the registry has said no. If that passes at all it does so soon, so it deserves no long wait."""
    return "400 Bad Request" in error or bool(_LOGIN.search(error))


@dataclass
class _Step:
    instruction: str = ""
    percent: int = -1
    counted_at: float = -1
    first_error: list[str] = field(default_factory=list)
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=_TAIL_LINES))
    error: str = ""
    began: float = field(default_factory=time.monotonic)
    seconds: float | None = None  # once it has ended
    cached: bool = False

    @property
    def name(self) -> str:
        return printable(self.instruction)[:_WIDTH]

    @property
    def short_name(self) -> str:
        return without_mounts(self.instruction)

    @property
    def is_housekeeping(self) -> bool:
        """Whether it is one of BuildKit's own, and neither an instruction nor the push."""
        return not re.match(r"\[.*\d+/\d+\]|exporting", self.name)

    @property
    def seconds_so_far(self) -> float:
        return time.monotonic() - self.began if self.seconds is None else self.seconds

    def take_output(self, line: str) -> None:
        """Keeps the last lines, and the first compiler error, which a parallel build soon buries."""
        self.tail.append(line[:_WIDTH])
        if self.first_error:
            if len(self.first_error) < _CONTEXT_LINES:
                self.first_error.append(line[:_WIDTH])
        elif "rror" in line or "fatal" in line or "undefined" in line or "cannot find" in line:  # the pattern is slow
            line = printable(line)
            if found := _COMPILER_ERROR.search(line):
                start = max(0, found.start() - _WIDTH // 2)
                self.first_error.append(line[start : start + _WIDTH])

    def new_count(self, line: str) -> str | None:
        """The count that starts the line: once for each percent and at most once a second, which a CI log can bear."""
        count = _COUNT.match(line)
        if not count:
            return None
        percent = 100 * int(count[1]) // int(count[2] or 100)
        if percent == self.percent or time.monotonic() - self.counted_at < 1:
            return None
        self.percent, self.counted_at = percent, time.monotonic()
        return count[0]


class Progress:
    """Reads one build's output."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._steps: dict[str, _Step] = {}
        self._outside_steps: deque[str] = deque(maxlen=_TAIL_LINES)
        self._final_error = ""

    def feed(self, text: str) -> None:
        """Takes whole lines."""
        news: dict[str, StepNews] = {}  # held back to the end, so that a step from the layer cache is not announced
        for line in filter(None, text.split("\n")):
            found = _STEP_LINE.match(line)
            if not found:
                self._outside_steps.append(line[:_WIDTH])
                if line.startswith(("ERROR: ", "error: ")):
                    self._final_error = line.partition(": ")[2]
                continue
            number, said = found["number"], found["text"]
            step = self._steps.get(number)
            if not step:
                step = self._steps[number] = _Step(said)
                if not step.is_housekeeping:
                    news[number] = StepNews(step.short_name)
                    self._watcher.on_begin(step.instruction)
            elif found["time"]:
                step.take_output(said)
                if count := step.new_count(said):
                    news[f"{number} count"] = StepNews(step.short_name, count)
            elif said.startswith("ERROR: "):
                step.error = said.removeprefix("ERROR: ")
                step.seconds = step.seconds_so_far
            elif said.startswith("CACHED"):
                news.pop(number, None)
                step.seconds, step.cached = 0, True
                self._watcher.on_end(step.instruction, False)
            elif done := _DONE.match(said):
                step.seconds = float(done[1])
                self._watcher.on_end(step.instruction, True)
        for one in news.values():
            self._watcher.on_step(one)

    def times(self) -> list[StepTime]:
        """The steps in their order. Housekeeping, such as the pull of a base, is listed if it took a second."""
        times = []
        for step in self._steps.values():
            if not step.is_housekeeping or (step.seconds or 0) >= 1:  # its greeting is a step that never ends
                name = printable(step.short_name)[:_LISTED_WIDTH]
                times.append(StepTime(name, round(step.seconds_so_far, 1), step.cached))
        return times

    def cache_export_error(self) -> str | None:
        """Returns why the layer cache was not exported, which does not fail a build."""
        for step in self._steps.values():
            if step.error and step.name.startswith(EXPORTING_CACHE):
                return step.error
        return None

    def stopped(self, cause: Cause, summary: str) -> Diagnosis:
        """Returns the diagnosis of a build that we have stopped."""
        step = next(reversed(self._steps.values()), _Step())
        return Diagnosis(cause, step.name, summary, printable("\n".join(step.tail)))

    def diagnose(self) -> Diagnosis:
        """Works out why the build failed."""
        step = self._failed_step()
        message = step.error or self._final_error or " ".join(self._outside_steps)
        message = message or "docker buildx ended without a word"
        shown = list(step.tail)
        if step.first_error and step.first_error[0] not in shown:
            shown = [*step.first_error, "...", *shown[-10:]]
        cause, summary = _explain(step, message)
        return Diagnosis(cause, step.name, printable(summary), printable("\n".join(shown) or message[-2000:]))

    def _failed_step(self) -> _Step:
        """The step that the final error quotes. The others that failed were cancelled for its sake."""
        failed = [s for s in self._steps.values() if s.error and not re.match(r"(im|ex)porting cache", s.name)]
        for step in failed:
            if step.error in self._final_error:
                return step
        return failed[0] if failed else _Step()


def _explain(step: _Step, message: str) -> tuple[Cause, str]:
    """The cause of a failure and its summary, from the step's output and BuildKit's message."""
    output = [line for line in step.tail if line.strip()]
    said = [line for line in step.first_error + _not_overcome(output) if not _QUOTED_CODE.match(line)]
    # The message quotes the step's command, which can hold any words too.
    evidence = "\n".join([*said, re.sub(r'process ".*" did', "", message)])
    if _DISK.search(evidence):
        return "disk", "the builder's disk is full; free it (`docker buildx prune`) or lower --jobs"
    if _MEMORY.search(evidence):
        return "memory", "killed for lack of memory; lower --jobs, or the recipe's compile jobs (MAX_JOBS)"
    command_failed = re.search(r"did not complete successfully: (.*)", message)
    if not command_failed:
        return _explain_buildkit(message, evidence)
    if step.first_error:
        return "step", _error_line(step.first_error)
    ending = command_failed[1]
    if _NETWORK.search(evidence):
        return "network", f"network error: {ending}"
    return "step", f"{output[-1].strip()} ({ending})" if output else ending


def _explain_buildkit(message: str, evidence: str) -> tuple[Cause, str]:
    """The same where no command has failed, but a pull, a push or BuildKit itself."""
    summary = message[-_WIDTH:]
    if _LOGIN.search(message):
        return "login", summary
    if _NETWORK.search(evidence) or may_pass(message):
        return "network", f"network error: {summary}"
    return "other", summary


def _error_line(lines: list[str]) -> str:
    """A compiler's error in one line. CMake ends its line with a colon, and indents the cause below it."""
    headline = lines[0].strip()
    if not (headline.startswith("CMake Error") and headline.endswith(":")):
        return headline
    below = " " * (lines[0].index(headline) + 1)  # pip indents all that a build prints
    cause = itertools.takewhile(lambda line: line.startswith(below) or not line.strip(), lines[1:])
    return " ".join([headline, *" ".join(cause).split()])[:_WIDTH]


def _not_overcome(lines: list[str]) -> list[str]:
    """Drops the lines up to the last sign that the step got past their troubles."""
    for number in reversed(range(len(lines))):
        # A retry that is the step's last word has not helped.
        if _OWN_ERROR.search(lines[number]) or (_WILL_RETRY.search(lines[number]) and number + 1 < len(lines)):
            return lines[number + 1 :]
    return lines
