"""Copies a BuildKit cache mount out of a builder and into one, by way of tiny builds."""

import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from nightly.engine import buildx
from nightly.support import process

TIMEOUT = 3600
ARCHIVE = "cache.tar.gz"
# ccache keeps its counters in files named `stats`, one number a line. These are the lines that matter here.
_MISSES, _HITS, _ZEROED_AT = 5, (9, 23), 32
_DUMP_COUNTERS = "{ grep -Hns '' ?/stats */?/stats */?/?/stats || true; }"


def held_by(builder: buildx.Builder) -> set[str] | None:
    """Each cache mount that the builder has, as NAMESPACE/ID; None if it does not say."""
    command = ["docker", "buildx", "du", f"--builder={builder.name}", "--verbose", "--filter=type=exec.cachemount"]
    code, output = process.capture(command)
    return None if code else set(re.findall(r' with id "(.+)"$', output, re.MULTILINE))


@dataclass(frozen=True)
class Mount:
    builder: buildx.Builder
    platform: str
    namespace: str
    id: str
    ownership: str
    shell_image: str  # as a build context; one that the build pulls anyway

    def stamp(self, folder: Path) -> int:
        """Which archive the mount last held; 0 for a cold one."""
        output = self._run(folder, "echo stamp=$(cat .nightly-stamp 2>/dev/null)")
        found = re.search(r"^stamp=(\d+)$", "\n".join(output), re.MULTILINE)
        return int(found[1]) if found else 0

    def restore(self, folder: Path, stamp: int) -> None:
        """Unpacks the folder's archive over whatever the mount holds."""
        script = (
            f"tar -xzf /in/{ARCHIVE} --strip-components=1 && {_DUMP_COUNTERS} > .nightly-counters"
            f" && echo {stamp} > .nightly-stamp"
        )
        self._run(folder, script, "--mount=target=/in")

    def export(self, folder: Path, stamp: int) -> tuple[Path, tuple[int, int] | None]:
        """Gives a tar file of the mount, and ccache's hits and misses since the last export or restore."""
        script = (
            "mkdir /nightly-out && touch .nightly-counters && cp .nightly-counters /nightly-out/before"
            f" && {_DUMP_COUNTERS} > .nightly-counters && cp .nightly-counters /nightly-out/after"
            f" && echo {stamp} > .nightly-stamp"
            " && tar -cf /nightly-out/cache.tar -C / nightly-cache"
        )
        out = folder / "out"
        tail = "FROM scratch\nCOPY --from=work /nightly-out /\n"
        self._run(folder, script, tail=tail, output=buildx.options(type="local", dest=str(out)))
        return out / "cache.tar", ccache_counts((out / "before").read_text(), (out / "after").read_text())

    def _run(
        self, folder: Path, script: str, flags: str = "", tail: str = "", output: str = "type=cacheonly"
    ) -> list[str]:
        # A new comment makes the step run. --no-cache would too, but hands it an empty mount.
        mount = f"--mount=type=cache,id={self.id},target=/nightly-cache{self.ownership}"
        dockerfile = folder / "Dockerfile"
        dockerfile.write_text(
            'FROM shell AS work\nUSER 0\nSHELL ["/bin/sh", "-c"]\n'
            f"RUN --network=none {mount} {flags} cd /nightly-cache && {script} # {uuid.uuid4().hex}\n{tail}"
        )
        contexts, args = {"shell": self.shell_image}, {"BUILDKIT_CACHE_MOUNT_NS": self.namespace}
        request = buildx.Request(self.builder, self.platform, folder, dockerfile, output, TIMEOUT, contexts, args)
        return buildx.build(request).output()


def ccache_counts(before: str, after: str) -> tuple[int, int] | None:
    """Hits and misses between two dumps of the counters; None if this is not a ccache folder."""

    def parse(dump: str) -> dict[tuple[str, int], int]:
        return {(file, int(line)): int(count) for file, line, count in re.findall(r"^(.*):(\d+):(\d+)$", dump, re.M)}

    old, new = parse(before), parse(after)

    def growth(*lines: int) -> int:
        return sum(
            count - (old.get((file, line), 0) if old.get((file, _ZEROED_AT)) == new.get((file, _ZEROED_AT)) else 0)
            for (file, line), count in new.items()
            if line in lines
        )

    return (max(0, growth(*_HITS)), max(0, growth(_MISSES))) if new else None
