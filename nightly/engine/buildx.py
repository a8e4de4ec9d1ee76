"""Asks about buildx builders, and runs one `docker buildx build`."""

import csv
import io
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightly.engine import pods
from nightly.engine.limits import UNLIMITED, Limits, of_container
from nightly.engine.pods import Pod
from nightly.engine.progress import Diagnosis, Progress, Watcher
from nightly.support import process, stop
from nightly.support.errors import NightlyError
from nightly.support.secrets import Lines
from nightly.support.text import duration

MIN_BUILDX = (0, 12)
MIN_BUILDKIT = (0, 12)
_START_TIMEOUT = 180
_POD_POLL_SECONDS = 15


@dataclass(frozen=True)
class Builder:
    """A buildx builder that answers."""

    name: str
    driver: str
    version: str
    platforms: tuple[str, ...]  # its own first
    exports_cache: bool
    limits: Limits = UNLIMITED
    pod: Pod | None = None  # if it is one of a Kubernetes builder's
    settings: str = ""  # the folder in which buildx knows of it, if that is not the user's

    @property
    def option(self) -> str:
        """Chooses it on buildx's command line, in its environment."""
        return f"--builder={_handle(self.pod) if self.pod else self.name}"

    @property
    def environment(self) -> dict[str, str]:
        """For a call of buildx."""
        return _environment(self.pod, self.settings) if self.pod else dict(os.environ)


def _handle(pod: Pod) -> str:
    return f"pod-{pod.name}"


def _environment(pod: Pod, settings: str) -> dict[str, str]:
    return {**os.environ, **pod.kubectl.variables, "BUILDX_CONFIG": settings}


class BuildFailed(NightlyError):
    """A build ended without an image."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis.summary)
        self.diagnosis = diagnosis


def _too_old(text: str, minimum: tuple[int, int]) -> bool:
    found = re.search(r"\bv?(\d+)\.(\d+)", text)
    # Distributions' builds call themselves v0.0.0+unknown, which says nothing.
    return bool(found and (0, 0) < (int(found[1]), int(found[2])) < minimum)


def version() -> str:
    """The version of buildx. One that is missing or too old is an error."""
    code, output = process.capture(["docker", "buildx", "version"])
    if code:
        raise NightlyError("docker has no buildx; install the docker-buildx-plugin (or docker-buildx) package")
    if _too_old(output, MIN_BUILDX):
        raise NightlyError(f"buildx is too old ({output}); nightly needs {MIN_BUILDX[0]}.{MIN_BUILDX[1]} or newer")
    return output.split()[1]


def engine_builder() -> str:
    """The builder inside the engine, the only kind that sees and keeps local images."""
    code, output = process.capture(["docker", "context", "show"])
    return "default" if code else output.splitlines()[-1]


def reach(name: str | None, settings: str) -> list[Builder]:
    """Starts a builder, or else the current one. On Kubernetes it gives each pod, noted in the folder `settings`."""
    answer = _inspect(name, _START_TIMEOUT)
    deployments = pods.deployments(answer[1])
    if not deployments:
        return [_described(name, *answer)]
    name = re.findall(r"^Name: +(\S+)", answer[1], re.MULTILINE)[0]
    refusal = re.search(
        r"^(?:ERROR|Error): +(.*(?:forbidden|connection refused|error while calling).*)", answer[1], re.M
    )

    def as_builder(pod: Pod) -> Builder:
        env = _environment(pod, settings)
        # It fails if the pod is known already.
        process.capture(
            ["docker", "buildx", "create", f"--name={_handle(pod)}", "--driver=remote", pod.address], env=env
        )
        found = _described(f"{name}/{pod.name}", *_inspect(_handle(pod), 60, env))
        return replace(found, name=f"{name}/{pod.name}", limits=pod.limits, pod=pod, settings=settings)

    try:
        if refusal:
            raise NightlyError(refusal[1])
        ready = [pod for deployment in deployments for pod in deployment.ready_pods()]
    except NightlyError as error:
        raise NightlyError(f"the builder {name} cannot be reached: {error}") from None
    return stop.in_parallel(as_builder, ready, len(ready))


def is_dead(builder: Builder) -> bool:
    """Whether a builder no longer answers."""
    if builder.pod:
        return builder.pod.is_gone() or not _is_running(*_inspect(_handle(builder.pod), 30, builder.environment))
    return not _is_running(*_inspect(builder.name, 30))


def _inspect(name: str | None, timeout: float, env: Mapping[str, str] | None = None) -> tuple[int, str]:
    return process.capture(["docker", "buildx", "inspect", "--bootstrap", *([name] if name else [])], timeout, env)


def _is_running(code: int, output: str) -> bool:
    return not code and re.findall(r"^Status: +(.*)$", output, re.MULTILINE)[:1] == ["running"]


def _described(name: str | None, code: int, output: str) -> Builder:
    fields: dict[str, str] = {}
    for key, value in re.findall(r"^(\w[\w ]*): +(.*)$", output, re.MULTILINE):
        fields.setdefault(key.lower(), value)  # the nodes follow the builder, and repeat its keys
    if not _is_running(code, output):
        why = fields.get("error") or output.rpartition("\n")[2]
        raise NightlyError(
            f"the builder {name or 'in use'} cannot be reached: {why}\n"
            "Start Docker, or see DOCKER_HOST and `docker buildx ls`"
        )
    buildkit = fields.get("buildkit version") or fields.get("buildkit", "")
    if _too_old(buildkit, MIN_BUILDKIT):
        raise NightlyError(
            f"the builder {fields['name']} has BuildKit {buildkit}; nightly needs 0.12 (Docker 25) or newer"
        )
    platforms = []
    for row in re.findall(r"^Platforms: +(.*)$", output, re.MULTILINE):
        platforms += re.findall(r"[^ ,*]+", row)
    exports_cache = fields["driver"] != "docker" or _has_containerd_store()
    limits = of_container(fields.get("driver options", ""))
    return Builder(fields["name"], fields["driver"], buildkit, tuple(platforms), exports_cache, limits)


def _has_containerd_store() -> bool:
    _, status = process.capture(["docker", "info", "--format", "{{.DriverStatus}}"])
    return "containerd.snapshotter" in status


def options(**values: str) -> str:
    """Joins options into one of the lists that buildx reads as CSV."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(f"{key.replace('_', '-')}={value}" for key, value in values.items())
    return row.getvalue()


@dataclass(frozen=True)
class BuildRequest:
    """All that one `docker buildx build` is told."""

    builder: Builder
    platform: str
    context: Path
    dockerfile: Path
    output: str
    timeout: float
    contexts: Mapping[str, str] = field(default_factory=dict)
    args: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ("--provenance=false",)

    def values_of(self, name: str) -> list[str]:
        """The values that `flags` give a flag such as --secret."""
        return [flag.partition("=")[2] for flag in self.flags if flag.startswith(f"{name}=")]

    def without(self, *names: str) -> "BuildRequest":
        """The same request, less these of its `flags`."""
        return replace(self, flags=[flag for flag in self.flags if flag.partition("=")[0] not in names])

    def with_flags(self, *flags: str) -> "BuildRequest":
        """The same request with more flags."""
        return replace(self, flags=[*self.flags, *flags])

    def command(self) -> list[str]:
        """The command line."""
        command = ["docker", "buildx", "build", "--progress=plain", self.builder.option]
        command += [f"--platform={self.platform}", f"--file={self.dockerfile}", f"--output={self.output}"]
        for flag, values in (("build-context", self.contexts), ("build-arg", self.args), ("label", self.labels)):
            command += [f"--{flag}={name}={value}" for name, value in values.items()]
        return [*command, *self.flags, str(self.context)]


def write_dockerfile(scratch: Path, lines: Sequence[str]) -> Path:
    """Writes the Dockerfile of one of nightly's own small builds. Its folder is that build's context."""
    # A builder keeps a copy of each context by its folder's name, so copies of scratch folders would pile up.
    dockerfile = scratch / "nightly-context" / "Dockerfile"
    dockerfile.parent.mkdir(exist_ok=True)
    dockerfile.write_text("\n".join(lines) + "\n")
    return dockerfile


def push_output(builder: Builder, name: str) -> str:
    """Returns the value of --output that pushes an image under this name."""
    # On the containerd store, `true` makes buildx push a second time, through the engine, which points the tag
    # at each part of an index in turn. BuildKit takes an empty value for true, and buildx does not.
    push = "" if builder.driver == "docker" and builder.exports_cache else "true"
    return f"type=image,name={name},push={push},unpack=false"


def forget_pushed(builder: Builder, name: str) -> None:
    """Removes the copy that the classic image store keeps of a pushed image, whatever --output says."""
    if not builder.exports_cache:
        process.capture(["docker", "image", "rm", name])


def build(
    request: BuildRequest, log: Callable[[str], object] = lambda _: None, watcher: Watcher | None = None
) -> Progress:
    """Runs a build to its end, and raises BuildFailed if it fails."""
    watcher = watcher or Watcher()
    progress, pod, polled = Progress(watcher), request.builder.pod, time.monotonic()

    def watch() -> None:
        nonlocal polled
        if watcher.is_unwanted():
            raise BuildFailed(progress.stopped("timeout", "it took too long, and the build went on without it"))
        if pod and time.monotonic() - polled > _POD_POLL_SECONDS:
            if pod.is_gone():
                raise BuildFailed(progress.stopped("builder", f"the pod {pod.name} is gone"))
            polled = time.monotonic()

    def take(text: str) -> None:
        log(text)
        progress.feed(text)

    # Through these, the caller's environment and checkout would change the image behind the key's back.
    env = request.builder.environment
    env.pop("SOURCE_DATE_EPOCH", None)
    env |= {"BUILDX_GIT_INFO": "0", "BUILDX_GIT_LABELS": "0", "DOCKER_CLI_HINTS": "false"}
    lines = Lines(take)
    try:
        code = process.stream(request.command(), lines.feed, request.timeout, env, watch)
    except TimeoutError:
        summary = f"stopped after {duration(request.timeout)}; raise the image's `timeout` if it needs longer"
        raise BuildFailed(progress.stopped("timeout", summary)) from None
    finally:
        lines.close()
        watcher.on_times(progress.times())
    if code:
        raise BuildFailed(progress.diagnose())
    return progress


def docker_endpoints(builder: str) -> list[str]:
    """Lists an address or a context's name for each node. The drivers `remote` and `kubernetes` have no engine."""
    _, said = process.capture(["docker", "buildx", "inspect", builder])
    if not re.search(r"^Driver: +docker(-container)?$", said, re.MULTILINE):
        return []
    return re.findall(r"^Endpoint: +(\S+)$", said, re.MULTILINE)
