"""Lists, fills and packs a BuildKit cache mount, by way of tiny builds. Only a RUN step can reach one."""

import itertools
import json
import re
import stat
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.cache.catalog import CCACHE_ENTRY, CacheFile, new_folders
from nightly.engine import buildx
from nightly.plan.dockerfile import CacheMount
from nightly.records.record import CacheCounts
from nightly.support import process, stop
from nightly.support.errors import logger

_TIMEOUT = 3600
# Is in the name of every step and context of these builds, so that what they leave on the builder can be found.
_MARK = "nightly-cache-transfer"
_LISTS = f"{_MARK}-lists"
_OUT = "/nightly-out"
_FLAGS_OF_STEPS = ("--secret=", "--ssh=", "--network=", "--allow=", "--add-host=")
_SCRIPT = Path(__file__).with_name("mount.sh")

# ccache keeps its counters in files named `stats`, one number a line. These are the lines that matter here.
_MISSES, _HITS, _PRECOMPILED, _ZEROED_AT = 5, (9, 23), 28, 32

# The same names as in mount.sh.
_CCACHE_ENTRY = re.compile(rb"/[0-9a-f]/[0-9a-f]/(.*[0-9a-v]{8}[RMW]|[0-9a-f]{38})$")
_CCACHE_SCRAP = re.compile(rb"(tmp|lock)(/|$)|[0-9a-f](/|$)")


class Listing:
    """A mount's id, files and ccache counters at one moment."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.mount_id = (folder / "id").read_text().strip()
        self.clock = int((folder / "clock").read_text())  # the builder's
        self.counters = (folder / "counters").read_text(errors="replace")

    def files(self) -> Iterator[CacheFile]:
        """Yields the mount's files, less ccache's counters, locks and temporary files."""
        checksums = self._checksums()
        roots = {root.encode() for root in re.findall(r"^(.*?/)(?:[0-9a-f]/)+stats:1:", self.counters, re.M)}
        with (self._folder / "files").open("rb") as lines:
            for line in lines:
                mode, size, mtime, inode, links, path = line[:-1].split(b" ", 5)
                kind = stat.S_IFMT(int(mode, 16))
                if kind == stat.S_IFREG and _CCACHE_ENTRY.search(path):
                    checksum = CCACHE_ENTRY
                elif any(path.startswith(root) and _is_scrap(path[len(root) :], kind) for root in roots):
                    continue
                elif kind == stat.S_IFDIR:
                    size, checksum = b"0", "folder"
                else:
                    checksum = f"{checksums[hash(path)]:x}" if hash(path) in checksums else f"time{int(mtime)}"
                linked = kind == stat.S_IFREG and links != b"1"
                if path != b".":
                    yield CacheFile(path[2:], int(size), int(mtime), checksum, hash(inode) if linked else 0)

    def _checksums(self) -> dict[int, int]:
        """Numbers take a third of the memory that the texts would."""
        with (self._folder / "checksums").open("rb") as lines:
            return {hash(line[34:-1]): int(line[:15], 16) for line in lines if not line.startswith(b"\\")}


def _is_scrap(path: bytes, kind: int) -> bool:
    in_ccaches_folders = _CCACHE_SCRAP.match(path)
    own = kind == stat.S_IFDIR or re.search(rb"^(tmp|lock)/|/stats|\.tmp\b|\.lock$|\.alive$|/CACHEDIR", path)
    return bool(in_ccaches_folders and own)


def ccache_counts(before: str, after: str) -> CacheCounts | None:
    """Returns the hits and misses between two listings' counters, or None if this is not a ccache folder."""

    def parse(dump: str) -> dict[tuple[str, int], int]:
        return {(file, int(line)): int(count) for file, line, count in re.findall(r"^(.*):(\d+):(\d+)$", dump, re.M)}

    old, new = parse(before), parse(after)
    growth: Counter[int] = Counter()
    for (file, line), count in new.items():
        was_zeroed = old.get((file, _ZEROED_AT)) != new.get((file, _ZEROED_AT))
        growth[line] += count if was_zeroed else count - old.get((file, line), 0)
    if growth[_PRECOMPILED] > 0:
        logger.warning(
            "ccache cannot cache a file that uses a precompiled header, so every build compiles "
            "those again; give CMake -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON"
        )
    hits = sum(growth[line] for line in _HITS)
    return CacheCounts(hits=max(0, hits), misses=max(0, growth[_MISSES])) if new else None


def layer_file(layer_id: str) -> str:
    """Returns the name of the tar file that holds a layer's files."""
    return f"{_MARK}-{layer_id}.tar"


@dataclass(frozen=True)
class Mount:
    """One cache mount on one builder."""

    request: buildx.BuildRequest  # of the build that uses it
    namespace: str
    id: str
    written: CacheMount  # as the Dockerfile has it

    @property
    def tools(self) -> str:
        """The build context in which the copying runs. The builder needs it for the build in any case."""
        return self.request.contexts.get(self.written.base, "")

    def list(self, folder: Path) -> Listing:
        """Lists the mount. Here and below, the folder is scratch space."""
        return self._listing_after(folder, ["list"], {})

    def restore(self, folder: Path, source: str, skipped: Mapping[str, Iterable[bytes]]) -> Listing:
        """Unpacks layers from a build context, given each one's id and unwanted paths, and lists the mount."""
        # With its folders after it, so that one which only held unwanted files goes too.
        lists = {layer_file(layer_id): _with_folders(paths)[::-1] for layer_id, paths in skipped.items()}
        contexts = {_MARK: source, _LISTS: _write_lists(folder, lists, b"\0")}
        return self._listing_after(folder, ["restore", f"/{_LISTS}", f"/{_MARK}"], contexts)

    def set_times(self, folder: Path, times: Mapping[bytes, int]) -> Listing:
        """Gives files these times of modification, and lists the mount."""
        by_time = defaultdict(list)
        for path, mtime in times.items():
            by_time[str(mtime)].append(path)
        return self._listing_after(folder, ["set-times", f"/{_LISTS}"], {_LISTS: _write_lists(folder, by_time, b"\0")})

    def pack(self, folder: Path, mount_id: str, layers: Mapping[str, Iterable[bytes]], output: str) -> None:
        """Sends an image to buildx's `output` with a layer for each id, which holds those paths as a tar file."""
        lists = {layer_file(layer_id): _with_folders(paths) for layer_id, paths in layers.items()}
        copies = [f"COPY --link --from=nightly-work {_OUT}/{name} /" for name in lists]
        self._run(
            folder, ["pack", mount_id, f"/{_LISTS}"], {_LISTS: _write_lists(folder, lists, b"\n")}, copies, output
        )

    def _listing_after(self, folder: Path, arguments: Sequence[str], contexts: Mapping[str, str]) -> Listing:
        output = buildx.options(type="local", dest=str(folder / "listing"))
        self._run(folder, arguments, contexts, [f"COPY --from=nightly-work {_OUT} /{_MARK}"], output)
        return Listing(folder / "listing" / _MARK)

    def _run(
        self, folder: Path, arguments: Sequence[str], contexts: Mapping[str, str], copies: Sequence[str], output: str
    ) -> None:
        """Runs mount.sh, which sees each context as a top folder, and sends what is copied from it to `output`."""
        # A new token makes the step run. --no-cache would too, but hands it an empty mount.
        command = ["/bin/sh", f"/{_MARK}-script/mount.sh", uuid.uuid4().hex, *arguments]
        sharing = ",sharing=locked" if self.written.exclusive else ""
        mounts = [
            f"--mount=type=cache,id={self.id},target=/nightly-cache{self.written.ownership}{sharing}",
            # Not a secret: for a step with one, Docker 26's BuildKit first hashes every file of the base.
            f"--mount=from=nightly-script,target=/{_MARK}-script",
            *(f"--mount=from={name},target=/{name}" for name in contexts),
        ]
        lines = [
            "FROM scratch AS nightly-script",
            f"COPY <<'END' /mount.sh\n{_SCRIPT.read_text()}END",
            "FROM nightly-tools AS nightly-work",
            "USER 0:0",  # with the group named too, no /etc/passwd is needed
            f"RUN --network=none {' '.join(mounts)} {json.dumps(command)}",
            "FROM scratch",
            *copies,
        ]
        dockerfile = buildx.write_dockerfile(folder, lines)
        # The base's ONBUILD steps run here too. Given all that the build gives them, they run once for both.
        args = {name: value for name, value in self.request.args.items() if not name.startswith("BUILDKIT_")}
        flags = [flag for flag in self.request.flags if flag.startswith(_FLAGS_OF_STEPS)]
        request = buildx.BuildRequest(
            builder=self.request.builder,
            platform=self.request.platform,
            context=self.request.context,
            dockerfile=dockerfile,
            output=output,
            timeout=_TIMEOUT,
            contexts={**self.request.contexts, "nightly-tools": self.tools, **contexts},
            args={**args, "BUILDKIT_CACHE_MOUNT_NS": self.namespace},
            flags=[*flags, "--provenance=false"],
        )
        buildx.build(request)


def remove_leftovers(builder: buildx.Builder, repository: str | None) -> None:
    """Frees the copies that these builds left on a builder, and the layers pulled from the caches' repository."""
    ours = _MARK + (f"|pulled from {re.escape(repository)}@" if repository else "")

    def records(kind: str) -> list[str]:
        command = ["docker", "buildx", "du", builder.option, "--verbose", f"--filter=type={kind}"]
        return process.capture(command, env=builder.environment)[1].split("\n\n")

    ids = []
    for record in itertools.chain(*stop.in_parallel(records, ("regular", "source.local"))):
        fields = dict(re.findall(r"^(\w+):\s+(.*)$", record, re.M))
        if re.search(ours, fields.get("Description", "")) and fields.get("Type") != "exec.cachemount":
            ids.append(fields["ID"])
    if ids:
        only_these = f"--filter=id={'|'.join(ids)}"
        process.capture(["docker", "buildx", "prune", builder.option, "--force", only_these], env=builder.environment)


def _write_lists(folder: Path, paths: Mapping[str, Iterable[bytes]], end: bytes) -> str:
    """Writes each list of paths to a file of that name, and returns the build context that holds them."""
    (folder / "lists").mkdir()
    for name, some in paths.items():
        with (folder / "lists" / name).open("wb") as file:
            file.writelines(b"./" + path + end for path in some)
    return str(folder / "lists")


def _with_folders(paths: Iterable[bytes]) -> list[bytes]:
    """Adds each path's folders before it, so that they keep their owner and mode."""
    seen: set[bytes] = set()
    found = []
    for path in paths:
        found += [*new_folders(path, seen), path]
    return found
