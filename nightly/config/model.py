"""What a configuration may say. The descriptions reach editors through the JSON Schema."""

import os
import re
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from nightly.config.values import (
    Command,
    Count,
    Days,
    Duration,
    GitRef,
    LongDuration,
    Many,
    Name,
    Refresh,
    Section,
    Share,
    Size,
    Text,
    git_ref,
)
from nightly.support.errors import UsageError
from nightly.support.secrets import register, without_credentials

DEFAULT_LANE, DEFAULT_NAME = "default", "nightly"
Network = Literal["default", "host", "none"]
_WHEEL_TAGS = {
    "python": (r"3\.\d\d?t?", "3.12"),
    "platform": (r"((many|musl)linux_\d_\d\d?|linux)_[a-z]\w+", "manylinux_2_28_x86_64"),
}
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|\\.|(?<!\S)#.*""")
_WITH_PIPEFAIL = (
    'for shell in sh bash; do "$shell" -o pipefail -c : 2>/dev/null && exec "$shell" -o pipefail -ec "$1"; done; '
)
_REFUSAL = (
    'echo "nightly: no shell in this image has pipefail, so a failure inside a pipeline would pass unseen;" '
    '"install bash, or write the script without |" >&2; exit 126'
)


class Pin(Section):
    """A file in one source that says which commit of another to take."""

    source: str = Field(description="The git source that holds the pin.")
    file: str = Field(description="The file in it that names a commit, tag or branch.")


class Patch(Section):
    """One change to a source. A bare string stands for a file."""

    file: str | None = Field(None, description="A patch file, as `git diff` or `git format-patch` writes it.")
    pick: GitRef | None = Field(None, description="A ref's commits since it left the source's branch, or one commit.")
    revert: GitRef | None = Field(None, description="A commit to undo.")

    @model_validator(mode="before")
    @classmethod
    def _bare_file(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if "${{" in str(self.file):
            raise ValueError("a patch cannot use ${{ }}; write its path out")
        return self._exactly_one("file", "pick", "revert")


class Wheel(Section):
    """What a wheel must run on."""

    python: Text = Field(description="The image's Python, such as 3.12; a template.")
    platform: Text = Field(description="The image's platform tag, such as manylinux_2_28_x86_64; a template.")

    @field_validator("python", "platform")
    @classmethod
    def _tag_or_template(cls, text: str, info: ValidationInfo) -> str:
        pattern, example = _WHEEL_TAGS[info.field_name or ""]
        if "${{" not in text and not re.fullmatch(pattern, text):
            raise ValueError(f"expected one such as {example}, not {text!r}")
        return text


class Source(Section):
    """An upstream that moves: a git repository, or a project on a package index."""

    git: str | None = Field(None, description="The repository's URL or path.")
    ref: Text | None = Field(None, description="A branch, tag or commit; a template. Default: the remote's HEAD.")
    version_file: str | None = Field(None, description="A file in the repository that holds its version.")
    pinned_by: Pin | None = Field(None, description="Take the commit from a file in another source.")
    pypi: Name | None = Field(None, description="A project on the package index; its sdist is the context.")
    wheel: Wheel | None = Field(None, description="Take a wheel in place of the sdist. The context holds its file.")
    index: str | None = Field(None, description="The simple index's URL; a template. Default: pip's.")
    version: Text | None = Field(None, description="A version, or a range such as >=1,<2. Default: the newest.")
    pre: bool = Field(False, description="Admit pre-releases.")
    patches: Many[Patch] = Field((), description="Changes to apply, in order.")
    keep_git: bool = Field(False, description="Give the build a shallow .git.")

    @property
    def has_index_template(self) -> bool:
        """Whether its index may differ from cell to cell."""
        return "${{" in str(self.index)

    @property
    def wheel_group(self) -> tuple[str, Wheel | None]:
        """Equal for the sources whose wheels are chosen together."""
        return without_credentials(self.index or "").rstrip("/"), self.wheel

    @field_validator("ref")
    @classmethod
    def _ref_or_template(cls, ref: str | None) -> str | None:
        return ref if ref is None or "${{" in ref else git_ref(ref)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self._exactly_one("git", "pypi")
        foreign = {"index", "version", "pre", "wheel"} if self.git else {"ref", "version_file", "pinned_by", "keep_git"}
        if wrong := sorted(foreign & self.model_fields_set):
            raise ValueError(f"{wrong[0].replace('_', '-')} does not go with {'git' if self.git else 'pypi'}")
        if self.wheel and self.patches:
            raise ValueError("a wheel cannot be patched; drop `wheel` to patch the sdist")
        if self.pypi and not all(patch.file for patch in self.patches):
            raise ValueError("an sdist has no commits to pick or revert; use a patch file")
        return self


class Variant(Section):
    """A matrix of cells, and the vars that those cells use."""

    matrix: dict[str, Any] | None = Field(None, description="A file, or the mapping itself; GitHub Actions' rules.")
    drop: Many[str] = Field((), description="Keys of the matrix, or of its includes, to ignore.")
    exclude: Many[dict[str, Any]] = Field((), description="Added to the matrix's own `exclude`.")
    include: Many[dict[str, Any]] = Field((), description="Added to the matrix's own `include`.")
    cell: Text | None = Field(None, description="Each cell's name. Default: the variant and its axis values.")
    vars: dict[Name, Text] = Field({}, description="Add to, or replace, the top-level vars.")
    after: Many[str] = Field((), description="Variants that must pass before this one starts.")


class Check(Section):
    """A command that runs in a built image and must pass before the image is tagged."""

    run: Command = Field(description="A string runs in sh and fails at its first failing line. A list runs as it is.")
    files: str | None = Field(None, description="A folder or file that appears at /checks.")
    env: dict[str, Text] = Field({}, description="Environment variables.")
    secrets: Many[Name] = Field((), description="Those of build.secrets that it gets, as /run/secrets/ID.")
    lane: str = Field(DEFAULT_LANE, description="The lane to run in.")
    nodes: Count = Field(1, description="On how many nodes of a cluster the command runs at once.")
    gpus: int | None = Field(None, ge=0, description="On each node. Default: 1 in a lane that has GPUs.")
    after: Many[str] = Field((), description="Checks of this image that must pass first.")
    timeout: Duration = Field(1800, description="Default: 30m.")
    required: bool = Field(True, description="Whether a failure rejects the image.")
    allow_skip: bool = Field(False, description="Tag the image even when this cannot run, as with no GPU.")
    retries: int = Field(0, ge=0, description="Further tries after a failure. A later pass counts, as flaky.")
    ok_exit_codes: Many[int] = Field((), description="Exit codes that pass, besides 0.")
    caches: Many[Name] = Field((), description="Caches kept between checks and nights.")
    fail_on: Literal["any", "new-failures"] = Field(
        "any", description="With new-failures, tests that fail in the last good image too may fail. It needs JUnit."
    )
    always: bool = Field(False, description="Run every night, even in an image that has passed before.")

    @property
    def fails_on_new(self) -> bool:
        """Whether it is judged by its tests, and not by its exit code."""
        return self.fail_on == "new-failures"

    @property
    def command(self) -> tuple[str, ...]:
        """The program and arguments that carry out `run`."""
        if not isinstance(self.run, str):
            return self.run
        if not _PIPE.search(self.run):
            return "sh", "-ec", self.run
        # A `|` in quotes may be a pattern's, so a shell without pipefail is refused only for one outside them.
        last_resort = _REFUSAL if _PIPE.search(_QUOTED.sub("", self.run)) else 'exec sh -ec "$1"'
        return "sh", "-c", _WITH_PIPEFAIL + last_resort, "sh", self.run

    def as_required(self) -> Self:
        """The same check, but one that has to run and to pass."""
        return self.model_copy(update={"required": True, "allow_skip": False})


class Benchmark(Check):
    """A check that measures the image and compares it with the last good one."""

    required: bool = Field(False, description="Whether a failure or regression rejects the image.")
    rounds: Count = Field(10, description="Runs of each image; up to three times as many settle a doubt.")
    threshold: Share = Field(0.1, description="The smallest slowdown that counts. Default: 10%.")

    @model_validator(mode="after")
    def _has_no_tests(self) -> Self:
        if self.fails_on_new:
            raise ValueError("a benchmark is judged by its numbers; `fail-on` is for checks")
        return self


class Shards(Section):
    """A stage that compiles one part of a build into its caches. Many builders run it before the build."""

    target: str = Field(description="The stage, which gets the build arguments SHARD (from 0), SHARDS and SHARD_NIGHT.")
    count: int = Field(ge=1, le=256, description="Into how many parts the compiling is cut.")


class Image(Section):
    """How one image is built, checked and tagged."""

    context: str = Field(description="The build context's folder.")
    repository: str | None = Field(None, description="Where in the registry it is published. Default: its name.")
    secrets: Many[Name] | None = Field(None, description="Those of build.secrets that its build gets. Default: all.")
    network: Network | None = Field(None, description="For its build steps. Default: build.network.")
    dockerfile: str | None = Field(None, description="Default: Dockerfile in the context.")
    target: Text | None = Field(None, description="The stage to build.")
    platforms: Many[str] = Field((), description="Default: Linux on the processor type that runs nightly.")
    labels: dict[str, Text] = Field({}, description="Labels to add.")
    variants: Many[str] = Field((), description="The variants that make this image. Default: all.")
    timeout: Duration = Field(43200, description="For one build. Default: 12h.")
    bases: dict[str, Text] = Field({}, description="Context names, or images to redirect, and the images to use.")
    contexts: dict[Name, str] = Field({}, description="Context names and the folders behind them.")
    sources: Many[str] = Field((), description="Sources, each a context of its name.")
    needs: Many[str] = Field((), description="Other images of the cell, each a context of its name.")
    args: dict[str, Text] = Field({}, description="Build arguments.")
    caches: Many[Name] = Field((), description="Ids of the Dockerfile's cache mounts to carry between builders.")
    shards: Shards | None = Field(None, description="Spread the compiling over the builders.")
    tags: Many[Text] = Field((), description="Tags that name one image for good.")
    moving_tags: Many[Text] = Field((), description="Tags that follow the newest image that passed.")
    checks: dict[Name, Check] = Field({}, description="Commands that the image must pass.")
    benchmarks: dict[Name, Benchmark] = Field({}, description="Commands that write $NIGHTLY_OUT/benchmark.json.")

    @property
    def checks_and_benchmarks(self) -> dict[tuple[str, str], Check]:
        """Each by its place in the image, such as `("checks", "cpu")`."""
        checks = {("checks", name): check for name, check in self.checks.items()}
        return checks | {("benchmarks", name): benchmark for name, benchmark in self.benchmarks.items()}

    @property
    def all_caches(self) -> list[str]:
        """The ids of the caches that the build, the checks and the benchmarks use."""
        caches = list(self.caches)
        for check in self.checks_and_benchmarks.values():
            caches += check.caches
        return list(dict.fromkeys(caches))


class Secret(Section):
    """Where the value of a BuildKit secret comes from."""

    file: str | None = Field(None, description="A file that holds the value.")
    env: str | None = Field(None, description="An environment variable that holds the value.")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        return self._exactly_one("file", "env")


class PoolMember(Section):
    """One buildx builder of a pool."""

    name: Name = Field(description="The name that `docker buildx ls` shows.")
    slots: Count = Field(1, description="Builds that it runs at once.")
    platforms: Many[str] = Field((), description="What it builds natively. Default: its own platform.")

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class BuildSettings(Section):
    """The settings that apply to every build."""

    network: Network = Field("default", description="For build steps and checks.")
    secrets: dict[Name, Secret] = Field({}, description="BuildKit secrets, by id.")
    builders: Many[PoolMember] = Field((), description="A pool of buildx builders. Default: the current one.")
    jobs: Count | None = Field(None, description="Builds at once. Default: 2, or all of a pool's slots.")
    provenance: bool = Field(False, description="Have BuildKit attach provenance.")
    sbom: bool = Field(False, description="Have BuildKit attach an SBOM.")
    compression: Literal["gzip", "zstd"] = Field("gzip", description="How the layers that a build adds are packed.")
    pull_through: dict[str, str] = Field({}, description="Registry hosts, and where to take their images from instead.")
    refresh: Refresh = Field(7 * 86400, description="The age at which downloads are taken anew, or never. Default: 7d.")
    ssh: Many[str] = Field((), description="Agents or keys for RUN --mount=type=ssh, as buildx's --ssh takes them.")

    def read_secret(self, name: str) -> bytes:
        """A secret's value, which is masked from now on."""
        secret = self.secrets[name]
        try:
            value = Path(secret.file).read_bytes() if secret.file else os.fsencode(os.environ[secret.env or ""])
        except OSError as error:
            raise UsageError(f"the secret {name}: cannot read {secret.file}: {error.strerror}") from None
        except KeyError:
            raise UsageError(f"the secret {name}: set the environment variable {secret.env}") from None
        register(value.decode(errors="replace"))
        return value


class Kubernetes(Section):
    """Where a lane's Jobs go, and what they are made from."""

    context: str | None = Field(None, description="Of the kubeconfig. Default: the current one.")
    namespace: str | None = Field(None, description="Default: the template's, else the context's.")
    template: str | None = Field(None, description="A file with a Job, whose first container the check takes over.")


class Slurm(Section):
    """How a lane's batch jobs are submitted and run."""

    options: Many[str] = Field((), description="For sbatch, one word each, such as --partition=h100.")
    runtime: Literal["apptainer", "pyxis"] = Field("apptainer", description="What runs the image.")
    folder: str | None = Field(None, description="One that the nodes share with nightly. Default: in the state folder.")


class Lane(Section):
    """A queue in which checks run, and the CPUs and GPUs that they get."""

    slots: Count | None = Field(
        None, description="Checks at once. Default: one for each GPU, else 2; on a cluster, all."
    )
    gpus: Many[Text] = Field((), description="`all`, or GPU indexes or UUIDs. A check gets its GPUs to itself.")
    cpus: float | None = Field(None, gt=0, description="The most cores that a check may use.")
    low_priority: bool = Field(False, description="Give way to other containers when cores are short.")
    kubernetes: Kubernetes | None = Field(None, description="Run each check as a Job. `{}` takes the defaults.")
    slurm: Slurm | None = Field(None, description="Run each check as a batch job. `{}` takes the defaults.")
    queue_timeout: Duration = Field(7200, description="The longest wait for a place on a cluster. Default: 2h.")

    @property
    def is_cluster(self) -> bool:
        """Whether its checks run on Kubernetes or Slurm."""
        return bool(self.kubernetes or self.slurm)

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.kubernetes and self.slurm:
            raise ValueError("give either kubernetes or slurm")
        if self.is_cluster and (self.cpus or self.low_priority):
            raise ValueError("on a cluster, cores and priority go into the `template` or the `options`")
        if self.is_cluster and set(self.gpus) - {"all"}:
            raise ValueError("a cluster chooses the GPUs, so write `gpus: all` here, and their number in the check")
        if "queue_timeout" in self.model_fields_set and not self.is_cluster:
            raise ValueError("queue-timeout needs `kubernetes` or `slurm`; write `kubernetes: {}` for the defaults")
        return self


class Cache(Section):
    """The settings of a cache that builds or checks keep between nights."""

    key: Text = Field("${{ cell }}", description="An image's cells with equal keys share the cache.")
    max_size: Size = Field(5 * 10**9, description="The least recently used files go first. Default: 5GB.")
    path: str | None = Field(None, pattern="^/.", description="Where checks find it. Default: /cache/ID.")


class Retention(Section):
    """The rules by which `nightly prune` keeps or deletes a night."""

    keep_last: Count | None = Field(None, description="Good images to keep for each cell.")
    keep_days: Days | None = Field(None, description="Keep every night younger than this.")
    in_use: str | None = Field(None, description="A shell command that prints images, by tag or digest, to keep.")
    retired_days: Days | None = Field(None, description="Days until a removed cell's images go too. Default: never.")


class Recover(Section):
    """What a night does by itself when an upstream's new commit breaks an image."""

    hold: LongDuration | None = Field(None, description="How long a source may be held at its last good commit.")
    bisect: bool = Field(False, description="Find the commit to blame, once the night has published.")
    builds: Count | None = Field(None, description="The most builds for a night's recovery. Default: its own plus 12.")


class Sign(Section):
    """How cosign signs each image before it gets a public tag."""

    key: str | None = Field(
        None, min_length=1, description="A key file, or a URI such as env://COSIGN_KEY. Default: keyless."
    )


EventKind = Literal[
    "failing",
    "recovered",
    "held",
    "released",
    "culprit",
    "untested",
    "tests",
    "stalled",
    "rolled-back",
    "resumed",
    "published",
]


class Webhook(Section):
    """An address that is told when a cell starts failing or recovers."""

    url: str | None = Field(None, description="Where to post.")
    url_env: str | None = Field(None, description="An environment variable that holds the URL.")
    format: Literal["json", "slack"] = Field("json", description="The form of the message.")
    events: tuple[EventKind, ...] = Field(
        tuple(kind for kind in get_args(EventKind) if kind != "published"),
        description="What it is told of. Default: all but `published`.",
    )

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        return self._exactly_one("url", "url-env")


class Config(Section):
    """A whole configuration, after its files are merged."""

    extends: Many[str] = Field((), description="Shipped recipes by name, or files by path, to read before this file.")
    name: str = Field(
        DEFAULT_NAME,
        pattern="^[a-z0-9]+(-[a-z0-9]+)*$",
        description="Starts the names of the record and cache repositories.",
    )
    registry: str | None = Field(None, description="Host and namespace. With none, images go to the local engine.")
    storage: str | None = Field(None, description="Host and namespace of records and caches. Default: the registry.")
    allow_public_storage: bool = Field(False, description="Run although anyone can read the records and caches.")
    sources: dict[Name, Source] = Field({}, description="Upstreams that move.")
    vars: dict[Name, Text] = Field({}, description="Named templates.")
    variants: dict[Name, Variant] = Field({}, description="Matrices. With none, there is one cell, `default`.")
    images: dict[str, Image] = Field({}, description="What each cell makes, published as REGISTRY/NAME.")
    build: BuildSettings = Field(default_factory=lambda: BuildSettings(), description="How BuildKit is driven.")
    lanes: dict[Name, Lane] = Field({}, description="Where checks and benchmarks run.")
    caches: dict[Name, Cache] = Field({}, description="Settings of the caches that images and checks list.")
    retention: Retention = Field(default_factory=lambda: Retention(), description="What `nightly prune` keeps.")
    recover: Recover = Field(default_factory=lambda: Recover(), description="Holds and bisection after a failure.")
    mirrors: Many[str] = Field((), description="Registries that get a copy of each image that passed, with its tags.")
    sign: Sign | None = Field(None, description="Sign each image with cosign.")
    notify: Many[Webhook] = Field((), description="Told when a cell starts failing or recovers.")

    def cache(self, name: str) -> Cache:
        """Gives the settings of a cache, or the defaults if it has none."""
        return self.caches.get(name) or Cache()

    @property
    def secret_variables(self) -> set[str | None]:
        """The environment variables that it takes secrets from."""
        names = {secret.env for secret in self.build.secrets.values()} | {hook.url_env for hook in self.notify}
        if self.sign and self.sign.key:
            names.add(self.sign.key.partition("env://")[2])
        return names

    @property
    def repositories(self) -> dict[str, str]:
        """The repository of each image."""
        return {name: image.repository or name for name, image in self.images.items()}

    def lane(self, name: str) -> Lane:
        """Gives the settings of a lane, or the defaults if it has none."""
        return self.lanes.get(name) or Lane()

    def gpus_of(self, check: Check) -> int:
        """Gives the number of GPUs that a check gets on each node."""
        return int(bool(self.lane(check.lane).gpus)) if check.gpus is None else check.gpus
