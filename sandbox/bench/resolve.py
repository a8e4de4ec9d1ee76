"""`nightly resolve` over a slow link, beside three blobless clones in a row."""

import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from sandbox import Sandbox
from sandbox.bench import cli, delay
from sandbox.bench.report import verdict
from sandbox.host.process import run

_HEADS = {"torch": ["version.txt", "triton.txt"], "vision": ["version.txt"], "audio": ["version.txt"]}


def measure(box: Sandbox, scale: float, rounds: int) -> list[str]:
    count = round(20_000 * scale)
    repos = {name: box.repo(f"far/{name}") for name in (*_HEADS, "triton")}
    pin = repos["triton"].commit({"README": "triton\n"})
    # nightly's clones take along files under 80 bytes, so a real repository's share of those matters.
    files = {f"src/{i // 25}/{i}.cpp": f"// {i}\n" * (50 if i % 20 else 1) for i in range(count)}
    repos["torch"].commit({**files, "triton.txt": f"{pin}\n"})
    for name in _HEADS:
        repos[name].commit({"version.txt": "1.0\n"})
        repos[name].git("repack", "-adq")  # as on a forge

    with delay.proxy(urlsplit(repos["torch"].url).port or 0, round_trip=0.1) as port:
        url = f"git://127.0.0.1:{port}/far"
        sources: dict[str, object] = {name: {"git": f"{url}/{name}", "version-file": "version.txt"} for name in _HEADS}
        sources["triton"] = {"git": f"{url}/triton", "pinned-by": {"source": "torch", "file": "triton.txt"}}

        def nightly() -> float:
            with tempfile.TemporaryDirectory(dir=box.folder) as folder:
                (Path(folder) / "Dockerfile").write_text("FROM scratch\n")
                config = {
                    "sources": sources,
                    "variants": {"all": {"matrix": {"n": [1]}}},
                    "images": {"app": {"context": ".", "sources": list(sources), "tags": ["${{ date }}"]}},
                }
                command = cli.command("resolve", Path(folder), config, "--no-bases")
                return cli.timed(lambda: run(*command, env=box.env))

        def clones(read: bool) -> None:
            with tempfile.TemporaryDirectory(dir=box.folder) as folder:
                for name, files in _HEADS.items():
                    clone = Path(folder) / name
                    run("git", "clone", "--bare", "--depth=1", "--filter=blob:none", f"{url}/{name}", clone)
                    for file in files if read else ():
                        run("git", "show", f"HEAD:{file}", cwd=clone)

        ours, bare, reading = cli.medians(
            nightly, lambda: cli.timed(lambda: clones(False)), lambda: cli.timed(lambda: clones(True)), rounds=rounds
        )
    return [
        f"`resolve`, {count:,} files, 100 ms round trip",
        f"{ours:.2f} s; three clones {bare:.2f} s, or {reading:.2f} s with reading the versions and the pin",
        f"no slower than the clones alone: {verdict(ours <= bare)}<br>"
        f"no slower than the clones and the reading: {verdict(ours <= reading)}",
    ]
